"""Makes `SamplingParams` from the body of a completion or a chat."""

from ...common.params import SamplingParams
from ..sampling import shared_values
from .bodies import GenerationBody
from .constraint_fields import ConstraintFields


def sampling_params(
    body: GenerationBody,
    constraint: ConstraintFields,
    *,
    lora: str | None,
    max_tokens: int | None,
    logprobs: int | None,
    prompt_logprobs: int | None = None,
) -> SamplingParams:
    """But for ``lora``, the keywords are the fields that the two routes spell differently."""
    values = shared_values(body) | constraint.values
    values.update(
        max_tokens=max_tokens,
        min_tokens=body.min_tokens,
        n=body.n,
        seed=body.seed,
        include_stop=body.include_stop_str_in_output or body.no_stop_trim,
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        lora=lora,
        cache_salt=body.cache_salt,
        priority=body.priority,
    )
    return SamplingParams(**values)
