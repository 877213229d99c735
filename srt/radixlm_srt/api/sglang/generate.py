"""POST /generate: continues one prompt or several, each with its own parameters."""

import uuid
from collections.abc import Sequence
from typing import Any

import orjson

from ...common.errors import RequestError
from ...common.outputs import Output
from ...common.params import SamplingParams
from ...frontend.choice import Choice
from ..json_pieces import JsonList, json_list
from ..service import Json, Prepared, Service, check_batch_size, prompt_batch, wire_names
from .bodies import RENAMED, GenerateBody
from .images import encode_with_images
from .params import native_params, read_sampling
from .result import Result

# The fields that may hold a value for each prompt, and are arguments of `native_params`.
PER_PROMPT = ("return_logprob", "logprob_start_len", "top_logprobs_num", "lora_path", "cache_salt")
SCORING_NAMES = {"logprobs": "top_logprobs_num", "prompt_logprobs_start": "logprob_start_len"}


def generate_call(service: Service, fields: Json) -> Prepared:
    body = service.read(fields, GenerateBody)
    prompt_field = "text" if body.input_ids is None else "input_ids"
    if (body.text is None) == (body.input_ids is None):
        raise RequestError("Give either text or input_ids", prompt_field)
    prompts, single = prompt_batch(getattr(body, prompt_field), prompt_field)
    check_batch_size(len(prompts), prompt_field)

    with wire_names({**RENAMED, "prompt": prompt_field, "lora": "lora_path", **SCORING_NAMES}):
        params = _params_of_each(service, body, len(prompts))
        check_batch_size(sum(own.n for own in params), prompt_field)
        if body.image_data:
            prompt_ids = encode_with_images(service, prompts, single, body.image_data, params)
        else:
            prompt_ids = service.encode(prompts)
        choices = service.prepare(prompt_ids, params, repeated_bytes=_id_bytes(body, params))

    results = _results(service, body, prompt_ids, params)
    writer = GenerateWriter(results, single=single and len(results) == 1)
    ids: dict[str, list[Choice]] = {}
    for result, choice in zip(results, choices, strict=True):
        ids.setdefault(result.id, []).append(choice)
    return Prepared(choices, writer, body.stream, ids)


def _for_each_prompt(body: GenerateBody, name: str, prompt_count: int) -> list[Any]:
    """Read a field that holds one value for all the prompts, or a list with one for each."""
    value = getattr(body, name)
    if not isinstance(value, list):
        return [value] * prompt_count
    if len(value) != prompt_count:
        raise RequestError(f"{name} has {len(value)} entries for {prompt_count} prompts", name)
    return value


def _params_of_each(
    service: Service, body: GenerateBody, prompt_count: int
) -> list[SamplingParams]:
    columns = {name: _for_each_prompt(body, name, prompt_count) for name in PER_PROMPT}
    params = []
    for index, sampling in enumerate(_sampling_of_each(service, body, prompt_count)):
        own = {name: column[index] for name, column in columns.items()}
        params.append(native_params(sampling, **own, priority=body.priority))
    return params


def _sampling_of_each(
    service: Service, body: GenerateBody, prompt_count: int
) -> list[SamplingParams]:
    """Equal `sampling_params` are read once, so that their constraint is built once."""
    if isinstance(body.sampling_params, dict):
        return [read_sampling(service, body.sampling_params)] * prompt_count
    by_text: dict[bytes, SamplingParams] = {}
    each = []
    for given in _for_each_prompt(body, "sampling_params", prompt_count):
        text = orjson.dumps(given)
        if text not in by_text:
            by_text[text] = read_sampling(service, given)
        each.append(by_text[text])
    return each


def _id_bytes(body: GenerateBody, params: Sequence[SamplingParams]) -> int:
    """The size of the `rid`s in the reply, where each choice has its prompt's."""
    given_ids = _for_each_prompt(body, "rid", len(params))
    return sum(own.n * len(rid or "") for rid, own in zip(given_ids, params, strict=True))


def _results(
    service: Service,
    body: GenerateBody,
    prompts: Sequence[Sequence[int]],
    params: Sequence[SamplingParams],
) -> list[Result]:
    """An empty result for each choice."""
    tokenizer = service.frontend.tokenizer if body.return_text_in_logprobs else None
    given_ids = _for_each_prompt(body, "rid", len(prompts))
    results = []
    for given_id, prompt, own in zip(given_ids, prompts, params, strict=True):
        for _ in range(own.n):
            request_id = given_id or uuid.uuid4().hex
            results.append(Result(request_id, prompt, own, tokenizer, new_list=JsonList))
    return results


class GenerateWriter:
    """Writes a ``single`` choice as an object. Several are a list, or events with an index."""

    def __init__(self, results: list[Result], single: bool) -> None:
        self._results = results
        self._single = single

    def whole(self, outputs: list[Output]) -> Json | list[Json] | JsonList:
        if self._single:
            return self._add(outputs[0])
        return json_list(self._add, outputs, at_once=1)

    def events(self, output: Output) -> list[Json]:
        event = self._add(output)
        if not self._single:
            event["index"] = output.index
        return [event]

    def last_events(self) -> list[Json]:
        return []

    def _add(self, output: Output) -> Json:
        return self._results[output.index].add(output)
