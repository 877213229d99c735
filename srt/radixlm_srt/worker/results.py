"""A step's draws and scores: on their way from the device, and as the scheduler takes them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..common.outputs import Logprob
from ..scheduler.step import Draw, StepResult
from .logprobs import Scores


class Sampled(NamedTuple):
    """Host tensors that the device is still filling."""

    job_ids: list[int]  # one for each draw
    tokens: Tensor | None
    drawn_scores: list[Scores]
    known_scores: list[Scores]
    done: torch.cuda.Event | None  # None on a CPU, where they are filled already

    def wait(self) -> StepResult:
        """Block until they are filled, and sort them by job."""
        if self.done is not None:
            self.done.synchronize()
        tokens = [] if self.tokens is None else self.tokens.tolist()
        known: dict[int, list[Logprob]] = {}
        for job_id, logprob in _read(self.known_scores):
            known.setdefault(job_id, []).append(logprob)
        logprobs = _read(self.drawn_scores)

        tokens_by_job = dict(zip(self.job_ids, tokens, strict=True))
        if len(tokens_by_job) < len(tokens):
            return _with_drafts(self.job_ids, tokens, logprobs, known)
        return StepResult(tokens_by_job, dict(logprobs), known)


def _read(all_scores: list[Scores]) -> list[tuple[int, Logprob]]:
    return [row for scores in all_scores for row in scores.read()]


def _with_drafts(
    job_ids: list[int],
    tokens: list[int],
    logprobs: list[tuple[int, Logprob]],
    known: dict[int, list[Logprob]],
) -> StepResult:
    """The result of a step in which some jobs have several draws, in order."""
    result = StepResult(tokens={}, logprobs={}, scores=known, after_drafts={})
    scored_jobs = {job_id for job_id, _ in logprobs}
    unread = (logprob for _, logprob in logprobs)
    for job_id, token in zip(job_ids, tokens, strict=True):
        logprob = next(unread) if job_id in scored_jobs else None
        if job_id in result.tokens:
            result.after_drafts.setdefault(job_id, []).append(Draw(token, logprob))
            continue
        result.tokens[job_id] = token
        if logprob:
            result.logprobs[job_id] = logprob
    return result
