"""One job's progress in the caller's process: updates go in, outputs come out."""

from collections.abc import Sequence

from .messages import Job, Update
from .outputs import FinishReason, Logprob, Output
from .params import SamplingParams
from .text.pipeline import TextPipeline
from .text.tokenizer import Tokenizer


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
    ) -> None:
        self.index, self.job = index, job
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self.generated = 0
        self.scores = scores  # None once reported
        self._include_stop = params.include_stop
        self._pipeline = TextPipeline(tokenizer, prompt, params)
        self._matched_stop: str | int | None = None
        self._cached_tokens = 0
        # What has not been taken yet.
        self._text: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[Logprob] = []

    def feed(self, update: Update) -> None:
        self._cached_tokens = update.cached_tokens
        if update.prompt_logprobs and self.scores:
            self.scores.values += update.prompt_logprobs
        if (token := update.token) is not None:
            self.generated += 1
            self._token_ids.append(token)
            if update.logprob:
                self._logprobs.append(update.logprob)
            if update.finish == "stop":
                self._matched_stop = token
            if update.finish != "stop" or self._include_stop:
                self._text.append(self._pipeline.push(token, may_stop=self.generated > self.job.min_tokens))
            if stop := self._pipeline.stops.matched:
                self.finish_reason, self._matched_stop = "stop", stop
                return
        if update.finish:
            self.end(update.finish, update.error)

    def end(self, reason: FinishReason, error: str | None = None) -> None:
        self._text.append(self._pipeline.flush())
        self.finish_reason, self.error = reason, error

    def take(self) -> Output:
        scores = self.scores
        output = Output(
            index=self.index,
            text="".join(self._text),
            token_ids=self._token_ids,
            finish_reason=self.finish_reason,
            matched_stop=self._matched_stop,
            prompt_tokens=self.job.prompt_length,
            cached_tokens=self._cached_tokens,
            logprobs=None if self.job.logprobs is None else self._logprobs,
            prompt_logprobs=scores.values + [None] * (scores.length - len(scores.values)) if scores else None,
        )
        self._text, self._token_ids, self._logprobs, self.scores = [], [], [], None
        return output
