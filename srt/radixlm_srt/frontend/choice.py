"""One job's progress in the caller's process: updates go in, outputs come out."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..common.messages import Job, Update
from ..common.outputs import FinishReason, Logprob, Output
from ..common.params import SamplingParams
from ..grammar.constraints import Constraint
from ..grammar.python_types import Parser
from ..text.pipeline import TextPipeline
from ..text.tokenizer import Tokenizer


class PromptScores:
    """A prompt's logprobs, which its first choice computes and all its choices report."""

    def __init__(self, length: int, start: int) -> None:
        self.length = length
        self.values: list[Logprob | None] = [None] * min(max(start, 1), length)

    @property
    def complete(self) -> bool:
        return len(self.values) == self.length


class Choice:
    def __init__(
        self,
        index: int,
        job: Job,
        prompt: Sequence[int],
        params: SamplingParams,
        tokenizer: Tokenizer,
        scores: PromptScores | None,
        constraint: Constraint | None,
    ) -> None:
        self.index, self.job, self.constraint = index, job, constraint
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self.forced: list[bool] = []  # for each token so far, whether a grammar dictated it
        self.waiting_since = 0.0  # for its next token; kept by a server's metrics
        self.scores = scores  # None once reported
        self._include_stop = params.include_stop
        self._pipeline = TextPipeline(tokenizer, prompt, params, healed=job.healed is not None)
        self._matched_stop: str | int | None = None
        self._cached_tokens = 0
        # What has not been taken yet.
        self._text: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[Logprob] = []
        self._taken: list[str] = []  # kept only to be parsed

    @property
    def token_count(self) -> int:
        return len(self.forced)

    def feed(self, update: Update) -> None:
        self._cached_tokens = update.cached_tokens
        if update.prompt_logprobs and self.scores:
            self.scores.values += update.prompt_logprobs
        if (token := update.token) is not None:
            self.forced.append(update.forced)
            self._token_ids.append(token)
            if update.logprob:
                self._logprobs.append(update.logprob)
            if token in self.job.stop_ids:
                self._matched_stop = token
            if self._matched_stop is None or self._include_stop:
                self._text.append(self._pipeline.push(token, may_stop=self.token_count > self.job.min_tokens))
            if stop := self._pipeline.stops.matched:
                self.finish_reason, self._matched_stop = "stop", stop
                return
        if update.finish:
            self.end(update.finish, update.error)

    def end(self, reason: FinishReason, error: str | None = None) -> None:
        self._text.append(self._pipeline.flush())
        self.finish_reason, self.error = reason, error

    def take(self) -> Output:
        scores, text, parse = self.scores, "".join(self._text), None
        if self.constraint and self.constraint.parse:
            self._taken.append(text)
            if self.finish_reason:
                closed = self.finish_reason == "length" and self.job.close_within_budget
                whole = closed or (self.finish_reason == "stop" and not isinstance(self._matched_stop, str))
                parse = partial(_parse, self.constraint.parse, "".join(self._taken), whole)
        output = Output(
            index=self.index,
            text=text,
            token_ids=self._token_ids,
            finish_reason=self.finish_reason,
            matched_stop=self._matched_stop,
            prompt_tokens=self.job.prompt_length,
            cached_tokens=self._cached_tokens,
            logprobs=None if self.job.logprobs is None else self._logprobs,
            prompt_logprobs=scores.values + [None] * (scores.length - len(scores.values)) if scores else None,
            forced_tokens=sum(self.forced[len(self.forced) - len(self._token_ids) :]),
            _parse=parse,
        )
        self._text, self._token_ids, self._logprobs, self.scores = [], [], [], None
        return output


def _parse(parser: Parser, text: str, whole: bool) -> Any:
    if not whole:
        raise ValueError("The output was cut short, by a stop string or by max_tokens (see close_within_budget)")
    return parser(text)
