"""The calls of the language, over HTTP and in process alike. They are private to it.

A program's text is settled ids, which its last reply held, and then text that has yet to be tokenised.
Each reply gives the new ids, and how many characters at the end of the text they leave out.
"""

import base64
from array import array
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

from ..common.errors import RequestError
from ..common.outputs import Logprob, Output
from ..common.params import CONSTRAINTS, MAX_CHOICES, SamplingParams, check_text
from ..frontend.choice import Choice
from ..frontend.jobs import Hints, check_ids
from ..text.continuation import TextStart
from ..text.pipeline import TextPipeline
from ..text.tokenizer import Tokenizer
from .body import Body
from .service import MAX_TOKENS_PER_REQUEST, Json, Prepared, Service
from .sglang import RENAMED, Result, native_params

MAX_LEASE_LENGTH = 64
QUICK_CHOICES = 16
QUICK_CHARACTERS = 2**16  # up to 30 ms of tokenising on two cores, if none of it has been seen
CONSTRAINT_NAMES = [RENAMED.get(name, name) for name in CONSTRAINTS]
PLAIN = SamplingParams()


class ProgramBody(Body, kw_only=True):
    ids: bytes = b""  # native int32, in base64
    text: str = ""
    chat: bool = False
    lease: str = ""
    cache_salt: str = ""
    priority: int = 0

    INERT = ("program",)  # which keeps a program's calls on one replica


class GenBody(ProgramBody, kw_only=True):
    sampling_params: dict[str, Any] = {}
    heal: bool = True
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: int = -1
    top_logprobs_num: int = 0
    return_text_in_logprobs: bool = False


class SelectBody(ProgramBody, kw_only=True):
    choices: list[str]
    unconditional: bool = False


class ReleaseBody(Body, kw_only=True):
    leases: list[str]


def _is_constrained(fields: Json) -> bool:
    """Such a call may have to wait for a compiler."""
    sampling = fields.get("sampling_params")
    return isinstance(sampling, dict) and not sampling.keys().isdisjoint(CONSTRAINT_NAMES)


def is_quick(fields: Json) -> bool:
    """Settled ids cost little however many they are, so only new text can make a call worth a thread.

    A thread would hardly get the GIL while a program's other forks arrive, and they all wait for its text.
    """
    texts = [fields.get("text", ""), *(choices if isinstance(choices := fields.get("choices"), list | tuple) else ())]
    characters = len(texts) * len(str(texts[0])) + sum(len(str(text)) for text in texts[1:])
    return not _is_constrained(fields) and len(texts) <= QUICK_CHOICES + 1 and characters <= QUICK_CHARACTERS


def template(service: Service, fields: Json) -> Json:
    return {"source": service.frontend.template.source, "tokens": service.frontend.tokenizer.named}


def release(service: Service, fields: Json) -> Json:
    leases = service.read(fields, ReleaseBody).leases
    service.frontend.core.release([lease for lease in leases if len(lease) <= MAX_LEASE_LENGTH])
    return {}


def gen_call(service: Service, fields: Json) -> Prepared:
    body, frontend = service.read(fields, GenBody), service.frontend
    ids, start = _settled(service, body)
    scoring = body.return_logprob, body.logprob_start_len, body.top_logprobs_num
    params = native_params(service, body.priority, body.sampling_params | {"n": 1}, *scoring, body.cache_salt)
    prompt = ids + frontend.continuations.encode(body.text, start, body.cache_salt)
    heals = body.heal and len(prompt) > max(len(ids), 1) and params.max_tokens != 0 and params.prompt_logprobs is None
    healing = frontend.healer.healing(prompt[-1]) if heals else None
    if healing and not body.text.endswith(healing.text):  # The tokenizer has normalised it.
        healing = None
    (choice,) = service.prepare([prompt], [params], hints=Hints(body.lease, healing))
    texts = frontend.tokenizer if body.return_text_in_logprobs else None
    result = Result(body.lease, prompt, params.prompt_logprobs_start, bool(params.logprobs), texts)
    return Prepared([choice], GenWriter(choice, prompt, result, frontend.tokenizer), body.stream)


def select_call(service: Service, fields: Json) -> Prepared:
    """Each choice is tokenised with the text before it, and all are scored from the first token where any differs."""
    body, continuations = service.read(fields, SelectBody), service.frontend.continuations
    if not 0 < len(body.choices) <= MAX_CHOICES:
        raise RequestError(f"select takes 1 to {MAX_CHOICES} choices", "choices")
    ids, start = _settled(service, body)
    service.frontend.check_lengths([check_text(choice, "choices") for choice in body.choices])
    head, rest, start = continuations.split(body.text, start, body.cache_salt)
    if (len(ids) + len(head) + len(rest)) * len(body.choices) > MAX_TOKENS_PER_REQUEST:
        raise RequestError(f"The text's tokens times the number of choices is over {MAX_TOKENS_PER_REQUEST}", "choices")
    endings = continuations.encode_each([rest + choice for choice in ["", *body.choices]], start)
    head, common = ids + head, len(commonprefix([ending.tolist() for ending in endings]))  # type: ignore[arg-type]
    if not len(head) + common:
        raise RequestError("select needs text before it: the first token of all has no probability", "text")
    prompts, starts = [head + ending for ending in endings[1:]], [len(head) + common] * len(body.choices)
    if body.unconditional:
        prompts += [ending[common:] for ending in endings[1:]]
        starts += [0] * len(body.choices)
    shared = {"max_tokens": 0, "prompt_logprobs": 0, "cache_salt": body.cache_salt, "priority": body.priority}
    params = {start: SamplingParams(prompt_logprobs_start=start, **shared) for start in set(starts)}  # type: ignore[arg-type]
    choices = service.prepare(prompts, [params[start] for start in starts], hints=Hints(body.lease, None))
    writer = SelectWriter(head, len(rest), prompts, starts, len(body.choices), service.frontend.tokenizer)
    return Prepared(choices, writer, False)


def _settled(service: Service, body: ProgramBody) -> "tuple[array[int], TextStart]":
    if len(body.ids) % 4 or len(body.lease) > MAX_LEASE_LENGTH:
        raise RequestError("ids or lease is not one that this server gave", "ids")
    service.frontend.check_lengths([check_text(body.text, "text")])
    ids = check_ids(array("i", body.ids), service.frontend.model.vocab, "ids")
    return ids, "more" if ids else "chat" if body.chat else "plain"


def _packed(ids: "array[int]") -> str:
    return base64.b64encode(ids).decode()


def _characters(tokenizer: Tokenizer, ids: Sequence[int]) -> int:
    return len(b"".join(map(tokenizer.token_bytes, ids)).decode(errors="replace"))


class GenWriter:
    def __init__(self, choice: Choice, prompt: "array[int]", result: Result, tokenizer: Tokenizer) -> None:
        self._choice, self._prompt = choice, prompt
        self._result, self._tokenizer = result, tokenizer
        self._healed = choice.job.healed
        self._begun = False

    def whole(self, outputs: list[Output]) -> Json:
        return self.events(outputs[0])[0]

    def events(self, output: Output) -> list[Json]:
        """``text`` is what is new. Only the last event has the logprobs."""
        if not self._begun and output.token_ids[:1] == [self._healed]:
            # The model drew the token that was taken back, so it belongs to the prompt again.
            self._healed = None
            del output.token_ids[0], (output.logprobs or [])[:1]
        self._begun |= bool(output.token_ids) or self._healed is None
        whole = self._result.add(output)
        meta = whole["meta_info"] | {"prompt_tokens": len(self._prompt) - (self._healed is not None)}
        del meta["id"]
        meta["forced_tokens"] -= self._skipped and self._choice.forced[0]
        if not output.finish_reason:
            return [{"text": output.text, "meta_info": {k: v for k, v in meta.items() if "logprobs" not in k}}]
        computed = _characters(self._tokenizer, self._prompt[output.cached_tokens :])
        ending = self._ending(whole["output_ids"], whole["text"], isinstance(output.matched_stop, int))
        return [{"text": output.text, "meta_info": meta, "computed": computed, **ending}]

    def last_events(self) -> list[Json]:
        return []

    @property
    def _skipped(self) -> bool:
        """Whether the first token drawn has gone back to the prompt."""
        return self._healed is None and self._choice.job.healed is not None

    def _ending(self, ids: list[int], text: str, ends_in_stop_token: bool) -> Json:
        """The ids settle up to the last token that lies whole within the text: a stop string may cut one."""
        prompt = self._prompt if self._healed is None else self._prompt[:-1]
        taken_back = _characters(self._tokenizer, self._prompt[len(prompt) :])
        pipeline = TextPipeline(self._tokenizer, prompt, PLAIN)
        kept, settled, end, forced = 0, -taken_back, -taken_back, []
        for count, (token, is_forced) in enumerate(zip(ids, self._choice.forced[self._skipped :], strict=True), 1):
            start, end = end, end + len(pipeline.push(token, may_stop=False))
            if is_forced:
                forced.append((max(start, 0), max(end, 0)))
            # A last space is left as text, so that it can join the word that follows.
            whole = pipeline.between_characters and not self._tokenizer.token_bytes(token).endswith(b" ")
            if whole and end <= len(text) and count <= len(ids) - ends_in_stop_token:
                kept, settled = count, end
        return {"ids": _packed(prompt + array("i", ids[:kept])), "unsettled": len(text) - settled, "forced": forced}


class SelectWriter:
    def __init__(
        self,
        head: "array[int]",
        unsettled: int,
        prompts: "list[array[int]]",
        starts: list[int],
        count: int,
        tokenizer: Tokenizer,
    ) -> None:
        self._head, self._unsettled, self._prompts, self._starts = head, unsettled, prompts, starts
        self._count, self._tokenizer = count, tokenizer

    def whole(self, outputs: list[Output]) -> Json:
        scores = [
            self._entries(prompt[start:], (output.prompt_logprobs or [])[start:])
            for prompt, start, output in zip(self._prompts, self._starts, outputs, strict=True)
        ]
        cached, before = min(output.cached_tokens for output in outputs[: self._count]), self._starts[0]
        computed = _characters(self._tokenizer, self._head[cached:]) + self._unsettled
        meta = {"prompt_tokens": before, "cached_tokens": cached, "input_token_logprobs": scores[: self._count]}
        if unconditional := scores[self._count :]:
            meta["unconditional_token_logprobs"] = unconditional
        return {"meta_info": meta, "ids": _packed(self._head), "unsettled": self._unsettled, "computed": computed}

    def _entries(self, ids: Sequence[int], scores: Sequence[Logprob | None]) -> list[list[Any]]:
        return [
            [score and score.logprob, token, self._tokenizer.token_bytes(token).decode(errors="replace")]
            for token, score in zip(ids, scores, strict=True)
        ]

    def events(self, output: Output) -> list[Json]:
        raise NotImplementedError("A selection is never streamed")

    def last_events(self) -> list[Json]:
        return []


CALLS = {"gen": gen_call, "select": select_call}
ANSWERS = {"template": template, "release": release}
