"""POST /v1/completions"""

import codecs
from collections.abc import Sequence

from ...common.errors import RequestError
from ...common.outputs import Logprob, Output
from ...frontend.frontend import Prompt
from ..service import Json, Prepared, Service, check_batch_size, prompt_batch, wire_names
from .bodies import CompletionBody
from .common import OpenAIWriter, sampling_params, token_text
from .constraint_fields import constraint_fields


def completion_call(service: Service, fields: Json) -> Prepared:
    body = service.read(fields, CompletionBody)
    service.check_model(body.model)
    if body.best_of not in (None, body.n):
        raise RequestError("best_of is not supported unless it equals n", "best_of", "unsupported_parameter")
    with wire_names(constraint_fields(body)[1]):
        params = sampling_params(body, logprobs=body.logprobs, prompt_logprobs=body.logprobs if body.echo else None)
        prompts, _ = prompt_batch(body.prompt, "prompt")
        check_batch_size(len(prompts) * body.n, "prompt")
        ids = service.frontend.encode(prompts, body.add_special_tokens)
        choices = service.prepare(ids, [params] * len(ids))
    return Prepared(choices, CompletionWriter(service, body, prompts, ids, params.skip_special_tokens), body.stream)


class TextOffsets:
    """Where each token starts in the prompt and the completion joined, in characters."""

    def __init__(self, at: int) -> None:
        self.at = at
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, data: bytes, known_text: str | None = None) -> int:
        start, piece = self.at, self._utf8.decode(data)
        # A prompt's tokens may hold what its text does not: BOS, and SentencePiece's first space.
        if known_text is not None and start == 0 and not known_text.startswith(piece):
            piece = piece[1:] if piece[0] == " " else ""
        self.at += len(piece)
        return start


class CompletionWriter(OpenAIWriter):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(
        self,
        service: Service,
        body: CompletionBody,
        prompts: Sequence[Prompt],
        ids: Sequence[Sequence[int]],
        skip_special_tokens: bool,
    ) -> None:
        super().__init__(service, body)
        self._tokenizer, self._echo, self._ids = service.frontend.tokenizer, body.echo, ids
        self._skipped = self._tokenizer.skipped_ids(skip_special_tokens)
        self._texts = []
        if body.echo or body.logprobs is not None:
            self._texts = [p if isinstance(p, str) else self._whole_characters(p) for p in prompts]
        self._offsets: dict[int, TextOffsets] = {}
        self._begun: set[int] = set()

    def _whole_characters(self, ids: Sequence[int]) -> str:
        """A character that the prompt only begins belongs to the completion."""
        utf8, text = codecs.getincrementaldecoder("utf-8")("replace"), self._tokenizer.decode(ids)
        utf8.decode(b"".join(map(self._tokenizer.token_bytes, ids[-3:])))
        return text[:-1] if utf8.getstate()[0] else text

    def choice(self, output: Output) -> Json:
        text = output.text
        if self._echo and output.index not in self._begun:
            self._begun.add(output.index)
            text = self._texts[output.index // self._n] + text
        logprobs = None if output.logprobs is None else self._logprobs(output, output.logprobs)
        return {"index": output.index, "text": text, "logprobs": logprobs, "finish_reason": output.finish_reason}

    def chunk_choices(self, output: Output) -> list[Json]:
        choice = self.choice(output)
        return [choice] if choice["text"] or output.finish_reason or output.logprobs else []

    def _logprobs(self, output: Output, generated: list[Logprob]) -> Json:
        token_bytes, prompt = self._tokenizer.token_bytes, output.index // self._n
        ids: list[int] = []
        starts: list[int] = []
        scores: list[Logprob | None] = []
        if output.prompt_logprobs:
            ids, scores, walk = list(self._ids[prompt]), list(output.prompt_logprobs), TextOffsets(0)
            starts = [walk.advance(token_bytes(token), self._texts[prompt]) for token in ids]
        walk = self._offsets.setdefault(output.index, TextOffsets(len(self._texts[prompt])))
        starts += [walk.advance(b"" if token in self._skipped else token_bytes(token)) for token in output.token_ids]
        scores += generated
        return {
            "tokens": [token_text(token_bytes(token)) for token in ids + output.token_ids],
            "token_logprobs": [score and score.logprob for score in scores],
            "top_logprobs": [score and self._alternatives(score) for score in scores],
            "text_offset": starts,
        }

    def _alternatives(self, score: Logprob) -> dict[str, float]:
        """The chosen token is always listed. Where two ids have one spelling, the likelier keeps it."""
        listed: dict[str, float] = {}
        for token, logprob in (*score.top, score[:2]):
            listed.setdefault(token_text(self._tokenizer.token_bytes(token)), logprob)
        return listed
