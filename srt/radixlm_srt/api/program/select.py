"""The language's `select`: scores each of some choices as the continuation of a program's text.

Each choice is tokenised together with the end of the text, since a token may span the two. All are
then scored from the first token where any differs.
"""

from array import array
from typing import Any, NamedTuple

from ...common.checks import check_text
from ...common.errors import RequestError
from ...common.outputs import Output
from ...common.params import MAX_CHOICES, SamplingParams
from ...frontend.images import PromptImages
from ...frontend.jobs import ProgramPart
from ...text.marks import unmarked
from ...text.tokenizer import Tokenizer
from ..request_size import MAX_TOKENS_PER_REQUEST
from ..service import Json, Prepared, Service
from .bodies import SelectBody
from .images import expand_images
from .settled import count_characters, find_fork, pack_ids, read_settled


class Scored(NamedTuple):
    """A prompt to be scored from the position ``start``."""

    prompt: "array[int]"
    start: int


class Selection(NamedTuple):
    """A call's text and choices, tokenised."""

    settled: "array[int]"  # the ids of the text, as far as no choice can change them
    new_ids: "array[int]"  # those of them that the program lacks
    unsettled: int  # how many characters of the text follow those
    conditional: list[Scored]  # each choice after the text
    unconditional: list[Scored]  # each choice alone, if the call asks for that

    @property
    def scored(self) -> list[Scored]:
        return self.conditional + self.unconditional


def select_call(service: Service, fields: Json) -> Prepared:
    body = service.read(fields, SelectBody)
    if not 0 < len(body.choices) <= MAX_CHOICES:
        raise RequestError(f"select takes 1 to {MAX_CHOICES} choices", "choices")
    text, images = expand_images(service, body)
    selection = _tokenize(service, body, text, images)
    prompts = [images.placed(scored.prompt) for scored in selection.conditional]

    starts = {scored.start for scored in selection.scored}
    params_by_start = {start: _scoring_params(body, start) for start in starts}
    first = selection.conditional[0]
    fork_point = find_fork(service, first.prompt[: first.start], body.fork_bytes)
    choices = service.prepare(
        prompts + [scored.prompt for scored in selection.unconditional],
        [params_by_start[scored.start] for scored in selection.scored],
        program=ProgramPart(body.lease, healing=None, fork_point=fork_point),
    )
    return Prepared(choices, SelectWriter(selection, service.frontend.tokenizer), stream=False)


def _tokenize(service: Service, body: SelectBody, text: str, images: PromptImages) -> Selection:
    continuations = service.frontend.continuations
    before = read_settled(service, body)
    choices = [unmarked(check_text(choice, "choices")) for choice in body.choices]
    service.frontend.check_lengths(choices)
    new_ids, rest, rest_start = continuations.split(text, before.text_start, body.cache_salt)
    settled = before.ids + new_ids
    if (len(settled) + len(rest)) * len(body.choices) > MAX_TOKENS_PER_REQUEST:
        message = f"The text's tokens times the number of choices is over {MAX_TOKENS_PER_REQUEST}"
        raise RequestError(message, "choices")

    texts = [rest + choice for choice in body.choices]
    rest_ids, *endings = continuations.encode_each([rest, *texts], rest_start)
    common = _common_length([rest_ids, *endings])
    first_scored = len(settled) + common
    if first_scored == 0:
        message = "select needs text before it: the first token of all has no probability"
        raise RequestError(message, "text")

    conditional = [Scored(settled + ending, first_scored) for ending in endings]
    unconditional = []
    if body.unconditional:
        unconditional = [Scored(ending[common:], start=0) for ending in endings]
    unsettled = images.unexpanded_length(unmarked(rest))
    return Selection(settled, new_ids, unsettled, conditional, unconditional)


def _common_length(sequences: "list[array[int]]") -> int:
    """How many tokens all the sequences begin with."""
    # What the first and the last in sorted order share, those between them share too.
    first = min(sequences)
    last = max(sequences)
    for position, token in enumerate(first):
        if token != last[position]:
            return position
    return len(first)


def _scoring_params(body: SelectBody, start: int) -> SamplingParams:
    return SamplingParams(
        max_tokens=0,
        prompt_logprobs=0,
        prompt_logprobs_start=start,
        lora=body.lora,
        cache_salt=body.cache_salt,
        priority=body.priority,
    )


class SelectWriter:
    """Writes the scores of every choice's tokens. The language picks the winner from them."""

    def __init__(self, selection: Selection, tokenizer: Tokenizer) -> None:
        self._selection = selection
        self._tokenizer = tokenizer

    def whole(self, outputs: list[Output]) -> Json:
        selection = self._selection
        pairs = zip(selection.scored, outputs, strict=True)
        scores = [self._scores(scored, output) for scored, output in pairs]
        count = len(selection.conditional)
        cached_tokens = min(output.cached_tokens for output in outputs[:count])

        meta = {
            "prompt_tokens": selection.conditional[0].start,
            "cached_tokens": cached_tokens,
            "input_token_logprobs": scores[:count],
        }
        if selection.unconditional:
            meta["unconditional_token_logprobs"] = scores[count:]
        uncached = count_characters(self._tokenizer, selection.settled[cached_tokens:])
        return {
            "meta_info": meta,
            "ids": pack_ids(selection.new_ids),
            "unsettled": selection.unsettled,
            "computed": uncached + selection.unsettled,
        }

    def events(self, output: Output) -> list[Json]:
        raise NotImplementedError("A selection is never streamed")

    def last_events(self) -> list[Json]:
        return []

    def _scores(self, scored: Scored, output: Output) -> list[list[Any]]:
        """The logprob, id and text of each scored token, as SGLang lists them."""
        ids = scored.prompt[scored.start :]
        scores = (output.prompt_logprobs or [])[scored.start :]
        entries = []
        for token, score in zip(ids, scores, strict=True):
            text = self._tokenizer.token_bytes(token).decode(errors="replace")
            entries.append([score.logprob if score else None, token, text])
        return entries
