"""One job's progress in the frontend: the core's updates go in, and outputs come out.

`Choice.feed` runs for every token, and so does `Choice.take` when the reader streams.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..common.errors import GRAMMAR_FAILED
from ..common.messages import Job, Update
from ..common.outputs import FIRST_VERSION, FinishReason, Logprob, Output
from ..common.params import SamplingParams
from ..grammar.constraints import Constraint
from ..grammar.python_types import Parser
from ..text.pipeline import TextPipeline
from ..text.stop_regex.scanner import PatternScanner
from ..text.stop_regex.steps import TooSlow
from ..text.tokenizer import Tokenizer


class PromptScores:
    """A prompt's logprobs, which its first choice computes and all its choices report."""

    def __init__(self, length: int, start: int) -> None:
        self.length = length
        first_scored = max(start, 1)  # Nothing predicts the first token.
        self.values: list[Logprob | None] = [None] * min(first_scored, length)

    @property
    def complete(self) -> bool:
        return len(self.values) == self.length

    def padded(self) -> list[Logprob | None]:
        """One entry for each prompt token, even if the job ended before it had scored them all."""
        missing = self.length - len(self.values)
        return self.values + [None] * missing


class Choice:
    """Turns a job's tokens into text, finds its stop, and keeps the news until it is taken.

    It has no lock of its own: its `Mailbox` guards it.
    """

    def __init__(
        self,
        index: int,
        job: Job,
        prompt: Sequence[int],
        params: SamplingParams,
        tokenizer: Tokenizer,
        scores: PromptScores | None,
        constraint: Constraint | None,
        stops: PatternScanner | None,
    ) -> None:
        self.index = index
        self.job = job
        self.constraint = constraint
        self.complete: Callable[[Output], Output] | None = None  # adds to each output
        self._include_stop = params.include_stop
        self._pipeline = TextPipeline(
            tokenizer,
            prompt,
            params,
            healed=job.healed is not None,
            stops=stops,
            leading_space=constraint is not None and constraint.leading_space,
        )

        # How far it has come.
        self.forced: list[bool] = []  # for each token so far, whether a grammar dictated it
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self.is_at_fault = False  # whether the error comes of what the request asked for
        self.weight_version = FIRST_VERSION
        # For a server's metrics.
        self.arrival = 0.0
        self.waiting_since = 0.0  # for its next token
        self._matched_stop: str | int | None = None
        self._cached_tokens = 0
        self._taken_text: list[str] = []  # kept only to be parsed

        # What has not been taken yet.
        self.scores = scores  # None once reported
        self._text: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[Logprob] = []

    @property
    def token_count(self) -> int:
        return len(self.forced)

    def feed(self, update: Update) -> None:
        """Take in one update. A stop string ends the choice here, before the core knows of it."""
        self._cached_tokens = update.cached_tokens
        if update.prompt_logprobs and self.scores:
            self.scores.values += update.prompt_logprobs

        token = update.token
        if token is not None:
            self.forced.append(update.forced)
            self._token_ids.append(token)
            if update.logprob:
                self._logprobs.append(update.logprob)
            if token in self.job.stop_ids:
                self._matched_stop = token
            if self._matched_stop is None or self._include_stop:
                may_stop = self.token_count > self.job.min_tokens
                try:
                    self._text.append(self._pipeline.push(token, may_stop=may_stop))
                except TooSlow as error:
                    self._fail(error)
                    return
            if self._pipeline.stops.matched is not None:
                self._stop_at_match()
                return

        if update.finish:
            self._finish(update)

    def _finish(self, update: Update) -> None:
        self.finish_reason = update.finish
        self.error = update.error
        self.is_at_fault = (update.error or "").startswith(GRAMMAR_FAILED)
        try:
            self._text.append(self._pipeline.flush())
        except TooSlow as error:
            self._fail(error)
        # A pattern may match at the very end.
        if self._pipeline.stops.matched is not None and self.finish_reason in ("stop", "length"):
            self._stop_at_match()

    def _stop_at_match(self) -> None:
        self.finish_reason = "stop"
        self._matched_stop = self._pipeline.stops.matched

    def _fail(self, error: TooSlow) -> None:
        self.finish_reason = "error"
        self.error = str(error)
        self.is_at_fault = True

    def take(self) -> Output:
        """Return what is new since the last call, and forget it."""
        text = "".join(self._text)
        parse = None
        if self.constraint and self.constraint.parse:
            self._taken_text.append(text)
            if self.finish_reason:
                parse = self._deferred_parse(self.constraint.parse)

        first_new_token = len(self.forced) - len(self._token_ids)
        output = Output(
            index=self.index,
            text=text,
            token_ids=self._token_ids,
            finish_reason=self.finish_reason,
            matched_stop=self._matched_stop,
            prompt_tokens=self.job.prompt_length,
            cached_tokens=self._cached_tokens,
            logprobs=None if self.job.logprobs is None else self._logprobs,
            prompt_logprobs=self.scores.padded() if self.scores else None,
            forced_tokens=self.forced[first_new_token:].count(True),
            weight_version=self.weight_version,
            _parse=parse,
        )
        self.scores = None
        self._text = []
        self._token_ids = []
        self._logprobs = []
        return self.complete(output) if self.complete else output

    def _deferred_parse(self, parser: Parser) -> Callable[[], Any]:
        """What `Output.parsed` calls to get the value that the whole text spells."""
        closed = self.finish_reason == "length" and self.job.close_within_budget
        ended = self.finish_reason == "stop" and not isinstance(self._matched_stop, str)
        return partial(_parse, parser, "".join(self._taken_text), whole=closed or ended)


def _parse(parser: Parser, text: str, whole: bool) -> Any:
    if not whole:
        raise ValueError(
            "The output was cut short, by a stop string or by max_tokens (see close_within_budget)"
        )
    return parser(text)
