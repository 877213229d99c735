"""POST /generate, in SGLang's native format."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from ..common.errors import RequestError
from ..common.outputs import Logprob, Output
from ..common.params import SamplingParams
from ..text.tokenizer import Tokenizer
from .body import Body
from .openai.constraint_fields import FLAT_FIELDS
from .service import Json, Prepared, Service, check_batch_size, prompt_batch, wire_names

RENAMED = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
    "include_stop": "no_stop_trim",
    "grammar": "ebnf",
}


class SamplingBody(Body, kw_only=True):
    max_new_tokens: int = 128
    min_new_tokens: int | None = None
    n: int = 1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    sampling_seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    no_stop_trim: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    choices: list[str] | None = None
    whitespace_pattern: str | None = None
    close_within_budget: bool | None = None

    INERT = ("spaces_between_special_tokens", "stream_interval")
    REFUSED = {
        **dict.fromkeys(("structural_tag", "watermark", "response_format", "structured_outputs"), ()),
        # The engine's names for what is called otherwise here, or stands beside sampling_params.
        **dict.fromkeys((*RENAMED, "cache_salt", "priority", "logprobs", "prompt_logprobs", "output_type"), ()),
        "stop_regex": ([],),
        "custom_params": ({},),
        "beam_width": (1,),
    }


class GenerateBody(Body, kw_only=True):
    """A list gives a value for each prompt."""

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: dict[str, Any] | list[dict[str, Any]] = {}
    return_logprob: bool | list[bool] = False
    logprob_start_len: int | list[int] | None = None
    top_logprobs_num: int | list[int] = 0
    return_text_in_logprobs: bool = False
    stream: bool = False
    rid: str | list[str] | None = None
    cache_salt: str | list[str] | None = None
    priority: int | None = None

    INERT = ("log_metrics", "no_logs", "custom_labels", "conversation_id", "routing_key")
    REFUSED = {
        **dict.fromkeys(("input_embeds", "image_data", "video_data", "audio_data", "token_ids_logprob"), ([],)),
        **dict.fromkeys(("lora_path", "custom_logit_processor", "session_params", "session_id", "extra_key"), ()),
        **dict.fromkeys(("watermark", "max_thinking_tokens"), ()),
        # These belong in sampling_params.
        **dict.fromkeys((*FLAT_FIELDS, *SamplingBody.__struct_fields__, "max_tokens", "response_format"), ()),
        **dict.fromkeys(("return_hidden_states", "return_routed_experts", "return_entropy"), (False,)),
    }


def generate_call(service: Service, fields: Json) -> Prepared:
    body = service.read(fields, GenerateBody)
    source = "text" if body.input_ids is None else "input_ids"
    if (body.text is None) == (body.input_ids is None):
        raise RequestError("Give either text or input_ids", source)
    prompts, single = prompt_batch(getattr(body, source), source)
    check_batch_size(len(prompts), source)

    def each(name: str) -> list[Any]:
        value = getattr(body, name)
        if isinstance(value, list) and len(value) != len(prompts):
            raise RequestError(f"{name} has {len(value)} entries for {len(prompts)} prompts", name)
        return value if isinstance(value, list) else [value] * len(prompts)

    per_prompt = ("sampling_params", "return_logprob", "logprob_start_len", "top_logprobs_num", "cache_salt")
    with wire_names(
        RENAMED | {"prompt": source, "logprobs": "top_logprobs_num", "prompt_logprobs_start": "logprob_start_len"}
    ):
        params = [native_params(service, body.priority, *values) for values in zip(*map(each, per_prompt), strict=True)]
        check_batch_size(sum(own.n for own in params), source)
        ids = service.frontend.encode(prompts)
        choices = service.prepare(ids, params)
    tokenizer = service.frontend.tokenizer if body.return_text_in_logprobs else None
    results = [
        Result(rid or uuid.uuid4().hex, prompt, own.prompt_logprobs_start, bool(own.logprobs), tokenizer)
        for rid, prompt, own in zip(each("rid"), ids, params, strict=True)
        for _ in range(own.n)
    ]
    return Prepared(choices, GenerateWriter(results, single and len(results) == 1), body.stream)


def native_params(
    service: Service, priority: int | None, fields: Json, logprobs: bool, start: int | None, top: int, salt: Any
) -> SamplingParams:
    body = service.read(fields, SamplingBody, prefix="sampling_params.")
    values: dict[str, Any] = {name: getattr(body, name) for name in body.__struct_fields__} | {
        "stop": body.stop or None
    }
    values |= {ours: values.pop(theirs) for ours, theirs in RENAMED.items()}
    if fields.get("max_new_tokens", 0) is None:  # In SGLang, this one null means no limit.
        values["max_tokens"] = None
    if start is None:  # A request for no new tokens can only mean the prompt's logprobs.
        start = -1 if body.max_new_tokens else 0
    if logprobs:
        values["logprobs"] = top
    if logprobs and start != -1:
        values |= {"prompt_logprobs": top, "prompt_logprobs_start": start}
    return SamplingParams(**values, cache_salt=salt, priority=priority or 0)


class Result:
    """One choice so far. A streamed event repeats everything that came before it."""

    def __init__(self, rid: str, prompt: Sequence[int], start: int, top: bool, tokenizer: Tokenizer | None) -> None:
        self._prompt, self._start, self._top, self._tokenizer = prompt, start, top, tokenizer
        self._began = time.perf_counter()
        self._text = ""
        self._ids: list[int] = []
        self._meta: Json = {"id": rid, "forced_tokens": 0}

    def add(self, output: Output) -> Json:
        text, self._text = self._text, ""  # With one reference to it, Python appends to a string without a copy.
        text += output.text
        self._text = text
        self._ids += output.token_ids
        self._meta["forced_tokens"] += output.forced_tokens
        if output.logprobs is not None:
            scored = (output.prompt_logprobs or [])[self._start :]
            self._add_scores("input", self._prompt[self._start :] if scored else [], scored)
            self._add_scores("output", output.token_ids, output.logprobs)
        meta = self._meta | {
            "finish_reason": None,
            "prompt_tokens": output.prompt_tokens,
            "completion_tokens": len(self._ids),
            "cached_tokens": output.cached_tokens,
        }
        if output.finish_reason:
            detail = {"matched": output.matched_stop} if output.finish_reason == "stop" else {"length": len(self._ids)}
            meta["finish_reason"] = {"type": output.finish_reason, **detail}
            meta["e2e_latency"] = time.perf_counter() - self._began
        return {"text": self._text, "output_ids": self._ids, "meta_info": meta}

    def _add_scores(self, side: str, ids: Sequence[int], scores: Sequence[Logprob | None]) -> None:
        entries = [
            self._entry(token, score.logprob if score else None) for token, score in zip(ids, scores, strict=True)
        ]
        self._meta.setdefault(f"{side}_token_logprobs", []).extend(entries)
        if self._top:
            tops = [score and [self._entry(*pair) for pair in score.top] for score in scores]
            self._meta.setdefault(f"{side}_top_logprobs", []).extend(tops)

    def _entry(self, token: int, logprob: float | None) -> tuple[float | None, int, str | None]:
        return logprob, token, self._tokenizer.token_bytes(token).decode(errors="replace") if self._tokenizer else None


class GenerateWriter:
    def __init__(self, results: list[Result], single: bool) -> None:
        self._results, self._single = results, single

    def whole(self, outputs: list[Output]) -> Json | list[Json]:
        results = [self._results[output.index].add(output) for output in outputs]
        return results[0] if self._single else results

    def events(self, output: Output) -> list[Json]:
        event = self._results[output.index].add(output)
        return [event if self._single else event | {"index": output.index}]

    def last_events(self) -> list[Json]:
        return []
