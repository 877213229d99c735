"""Makes `SamplingParams` from SGLang's fields."""

from ...common.fields import with_fields
from ...common.params import SamplingParams
from ..sampling import shared_values
from ..service import Json, Service
from .bodies import RENAMED, SamplingBody

NO_PROMPT_LOGPROBS = -1  # as a logprob_start_len


def read_sampling(service: Service, sampling_params: Json) -> SamplingParams:
    """Read one `sampling_params`."""
    body = service.read(sampling_params, SamplingBody, prefix="sampling_params.")
    values = shared_values(body)
    values |= {ours: getattr(body, theirs) for ours, theirs in RENAMED.items()}
    if "max_new_tokens" in sampling_params and sampling_params["max_new_tokens"] is None:
        values["max_tokens"] = None  # In SGLang, this one null means no limit.
    return SamplingParams(**values, n=body.n)


def native_params(
    sampling: SamplingParams,
    *,
    return_logprob: bool,
    logprob_start_len: int | None,
    top_logprobs_num: int,
    lora_path: str | None,
    cache_salt: str | None,
    priority: int | None,
) -> SamplingParams:
    """Add the fields that stand beside one prompt's `sampling_params`."""
    values: Json = {"lora": lora_path, "cache_salt": cache_salt, "priority": priority}
    if return_logprob:
        values["logprobs"] = top_logprobs_num
        if logprob_start_len is None:
            # A request for no new tokens can only mean the prompt's logprobs.
            logprob_start_len = 0 if sampling.max_tokens == 0 else NO_PROMPT_LOGPROBS
        if logprob_start_len != NO_PROMPT_LOGPROBS:
            values["prompt_logprobs"] = top_logprobs_num
            values["prompt_logprobs_start"] = logprob_start_len
    return with_fields(sampling, **values)
