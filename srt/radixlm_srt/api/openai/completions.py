"""POST /v1/completions: continues prompts, and can echo and score them."""

import codecs
from collections.abc import Sequence

from ...common.errors import RequestError
from ...common.outputs import Logprob, Output
from ...frontend.frontend import Prompt
from ...frontend.jobs import check_ids
from ...frontend.usage import Usage
from ...text.pipeline import MAX_UNFINISHED_BYTES
from ..errors import UNSUPPORTED
from ..json_pieces import json_list
from ..request_size import TOKEN_BYTES
from ..service import Json, Prepared, Service, check_batch_size, prompt_batch, wire_names
from .bodies import CompletionBody
from .constraint_fields import constraint_fields
from .params import sampling_params
from .writer import OpenAIWriter, token_text

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def completion_call(service: Service, fields: Json) -> Prepared:
    body = service.read(fields, CompletionBody)
    lora = service.check_model(body.model)
    if body.best_of not in (None, body.n):
        raise RequestError("best_of is not supported unless it equals n", "best_of", UNSUPPORTED)
    constraint = constraint_fields(body)

    with wire_names(constraint.wire_names):
        params = sampling_params(
            body,
            constraint,
            lora=lora,
            max_tokens=body.max_tokens,
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
        )
        prompts = prompt_batch(body.prompt, "prompt").prompts
        check_batch_size(len(prompts) * body.n, "prompt")
        prompt_ids = service.encode(prompts, body.add_special_tokens)
        echoed = body.n * _text_bytes(service, prompts) if body.echo else 0
        if body.return_token_ids:
            echoed += body.n * TOKEN_BYTES * sum(map(len, prompt_ids))
        choices = service.prepare(prompt_ids, [params] * len(prompt_ids), repeated_bytes=echoed)

    writer = CompletionWriter(service, body, lora, prompts, prompt_ids, params.skip_special_tokens)
    return Prepared(choices, writer, body.stream, writer.ids(fields, choices))


def _text_bytes(service: Service, prompts: Sequence[Prompt]) -> int:
    frontend = service.frontend
    size = 0
    for prompt in prompts:
        if isinstance(prompt, str):
            size += len(prompt.encode())
        else:
            ids = check_ids(prompt, frontend.model.vocab, "prompt")
            size += frontend.tokenizer.count_bytes(ids)
    return size


class TextOffsets:
    """Finds where each token starts in the prompt and the completion joined, in characters."""

    def __init__(self, start: int) -> None:
        self._offset = start
        self._utf8 = Utf8Decoder("replace")

    def advance(self, data: bytes, prompt_text: str | None = None) -> int:
        """Pass one token's bytes, and return its offset. A prompt's token comes with that text."""
        start = self._offset
        piece = self._utf8.decode(data)
        # A prompt's tokens may hold what its text does not: BOS, and SentencePiece's first space.
        if prompt_text is not None and start == 0 and not prompt_text.startswith(piece):
            piece = piece[1:] if piece.startswith(" ") else ""
        self._offset += len(piece)
        return start


class CompletionWriter(OpenAIWriter):
    """Writes each choice as text, after its prompt if that is echoed."""

    ID_PREFIX = "cmpl"
    OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def __init__(
        self,
        service: Service,
        body: CompletionBody,
        lora: str | None,
        prompts: Sequence[Prompt],
        prompt_ids: Sequence[Sequence[int]],
        skip_special_tokens: bool,
    ) -> None:
        super().__init__(service, body, lora, Usage(body.n))
        self._tokenizer = service.frontend.tokenizer
        self._skipped = self._tokenizer.skipped_ids(skip_special_tokens)
        self._echo = body.echo
        self._choices_per_prompt = body.n
        self._prompt_ids = prompt_ids
        self._prompt_texts = []
        if body.echo or body.logprobs is not None:
            self._prompt_texts = [self._prompt_text(prompt) for prompt in prompts]
        self._offsets: dict[int, TextOffsets] = {}  # by choice
        self._begun: set[int] = set()  # the choices whose first part has been written

    def _prompt_text(self, prompt: Prompt) -> str:
        """A prompt's whole characters. One that its ids only begin belongs to the completion."""
        if isinstance(prompt, str):
            return prompt
        last_tokens = prompt[-MAX_UNFINISHED_BYTES:]
        utf8 = Utf8Decoder("replace")
        utf8.decode(b"".join(map(self._tokenizer.token_bytes, last_tokens)))
        unfinished, _ = utf8.getstate()
        text = self._tokenizer.decode(prompt)
        return text[:-1] if unfinished else text

    def choice(self, output: Output) -> Json:
        self._usage.add(output)
        text = output.text
        prompt_index = output.index // self._choices_per_prompt
        is_first = output.index not in self._begun
        self._begun.add(output.index)
        if self._echo and is_first:
            text = self._prompt_texts[prompt_index] + text
        logprobs = None
        if output.logprobs is not None:
            logprobs = self._logprobs(output, output.logprobs)
        choice: Json = {
            "index": output.index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": output.finish_reason,
        }
        if self._returns_ids:
            choice["token_ids"] = output.token_ids
            if is_first:
                choice["prompt_token_ids"] = list(self._prompt_ids[prompt_index])
        return choice

    def chunk_choices(self, output: Output) -> list[Json]:
        choice = self.choice(output)
        if choice["text"] or output.finish_reason or output.logprobs or self._returns_ids:
            return [choice]
        return []

    def _logprobs(self, output: Output, generated: list[Logprob]) -> Json:
        """The scores as parallel lists. The prompt's come first, if this output has them."""
        token_bytes = self._tokenizer.token_bytes
        prompt_index = output.index // self._choices_per_prompt
        prompt_text = self._prompt_texts[prompt_index]
        tokens: list[int] = []
        scores: list[Logprob | None] = []
        offsets: list[int] = []

        if output.prompt_logprobs:
            tokens += self._prompt_ids[prompt_index]
            scores += output.prompt_logprobs
            in_prompt = TextOffsets(start=0)
            offsets += [in_prompt.advance(token_bytes(token), prompt_text) for token in tokens]

        tokens += output.token_ids
        scores += generated
        if output.index not in self._offsets:
            self._offsets[output.index] = TextOffsets(start=len(prompt_text))
        in_completion = self._offsets[output.index]
        for token in output.token_ids:
            data = b"" if token in self._skipped else token_bytes(token)
            offsets.append(in_completion.advance(data))

        return {
            "tokens": [token_text(token_bytes(token)) for token in tokens],
            "token_logprobs": [score.logprob if score else None for score in scores],
            "top_logprobs": json_list(self._alternatives, scores),
            "text_offset": offsets,
        }

    def _alternatives(self, score: Logprob | None) -> dict[str, float] | None:
        """The likeliest tokens and the chosen one, by spelling.

        Where two ids have one spelling, the likelier keeps it.
        """
        if score is None:
            return None
        listed: dict[str, float] = {}
        chosen = (score.token_id, score.logprob)
        for token, logprob in (*score.top, chosen):
            listed.setdefault(token_text(self._tokenizer.token_bytes(token)), logprob)
        return listed
