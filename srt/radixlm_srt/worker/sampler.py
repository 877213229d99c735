"""Turns logits into tokens on the device. Only the rows that ask for a feature pay for it.

The order is transformers': penalties, bias and grammar masks, temperature, top-k, top-p, min-p.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from radixlm_kernels.arrays import upload
from radixlm_kernels.choose import Kernels

from ..common.messages import Job
from ..scheduler.step import Masks, Span
from .logprobs import ROWS_AT_ONCE, Scores, score


def sample(
    spans: list[Span], logits: Tensor, tokens: Tensor, masks: Masks | None, kernels: Kernels
) -> tuple[Tensor, list[Scores]]:
    """Draw the next token of each span into ``tokens[row, end]``. Returns them, and the logprobs asked for."""
    draws = np.empty((len(spans), 5), np.int32)
    draws[:, 1] = [span.end for span in spans]
    draws[:, 0] = [span.row * tokens.shape[1] + span.end for span in spans]
    draws[:, 2:4] = np.array([span.job.seed for span in spans], np.uint64).view(np.int32).reshape(-1, 2)
    draws[:, 4] = np.array([span.job.temperature for span in spans], np.float32).view(np.int32)
    edited = _edit(spans, logits, tokens)
    if masks:
        edited = logits.clone() if edited is logits else edited
        index = {span.job.id: i for i, span in reversed(list(enumerate(spans)))}  # a job's first draw
        rows = np.array([index[job_id] for job_id in masks.job_ids], np.int32)
        kernels.mask(edited, upload(rows, logits.device), upload(masks.bits, logits.device))
    picked = kernels.pick(edited, upload(draws, logits.device), _floors(spans, edited), tokens)
    scores = [
        score(logits[at], picked[at], [(span.job.id, span.job.logprobs or 0) for span in chosen])
        for at, chosen in _select(spans, lambda job: job.logprobs is not None, logits.device)
    ]
    return picked, scores


def _select(
    spans: list[Span], wants: Callable[[Job], bool], device: torch.device
) -> Iterator[tuple[Tensor, list[Span]]]:
    """The spans that want something and their indices, a bounded number at a time."""
    indices = [i for i, span in enumerate(spans) if wants(span.job)]
    for first in range(0, len(indices), ROWS_AT_ONCE):
        part = indices[first : first + ROWS_AT_ONCE]
        yield upload(np.array(part), device), [spans[i] for i in part]


def _columns(rows: Sequence[tuple[float, ...]], dtype: type, device: torch.device) -> tuple[Tensor, ...]:
    return upload(np.array(rows, dtype), device).split(1, dim=1)  # type: ignore[no-any-return]


def _penalised(job: Job) -> bool:
    return job.repetition_penalty != 1 or job.frequency_penalty != 0 or job.presence_penalty != 0


def _edit(spans: list[Span], logits: Tensor, tokens: Tensor) -> Tensor:
    """Apply penalties, biases and min_tokens to a copy: logprobs are the model's own."""
    vocab, device = logits.shape[1], logits.device
    cells: list[int] = []
    biases: list[float] = []
    for i, span in enumerate(spans):
        job = span.job
        bias = job.logit_bias
        if job.min_tokens and span.end - job.prompt_length < job.min_tokens:
            bias = bias | dict.fromkeys(job.stop_ids, -math.inf)
        if bias:
            cells += [i * vocab + token for token in bias]
            biases += bias.values()
    penalised = list(_select(spans, _penalised, device))
    if not cells and not penalised:
        return logits
    logits = logits.to(torch.float32, copy=True)
    for at, chosen in penalised:
        logits[at] = _penalise(chosen, logits[at], tokens)
    if cells:
        logits.view(-1).index_add_(0, upload(np.array(cells), device), upload(np.array(biases, np.float32), device))
    return logits


def _penalise(spans: list[Span], logits: Tensor, tokens: Tensor) -> Tensor:
    """The repetition penalty counts the prompt too; the other two count the output alone."""
    device, longest = logits.device, max(span.end for span in spans)
    row, prompt_end, end = _columns([(s.row, s.job.prompt_length, s.end) for s in spans], np.int64, device)
    penalties = [(s.job.repetition_penalty, s.job.frequency_penalty, s.job.presence_penalty) for s in spans]
    repetition, frequency, presence = _columns(penalties, np.float32, device)
    history, position = tokens[row[:, 0], :longest].long(), torch.arange(longest, device=device)

    def count(positions: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter_add_(1, history, positions.float())

    damped = torch.where(logits > 0, logits / repetition, logits * repetition)
    logits = torch.where(count(position < end) > 0, damped, logits)
    generated = count((position >= prompt_end) & (position < end))
    return logits - frequency * generated - presence * (generated > 0)


def _floors(spans: list[Span], logits: Tensor) -> Tensor | None:
    """For each row, the lowest logit that top-k, top-p and min-p let through. Ties with it pass too."""
    if not any(span.job.truncates for span in spans):
        return None
    device = logits.device
    floors = torch.full((len(spans),), -torch.inf, device=device)
    for at, chosen in _select(spans, lambda job: job.top_k > 0, device):
        floors[at] = _nucleus_floor(chosen, logits[at].topk(max(span.job.top_k for span in chosen)).values)
    for at, chosen in _select(spans, lambda job: job.top_k == 0 and job.top_p < 1, device):
        floors[at] = _nucleus_floor(chosen, logits[at].sort(descending=True).values)
    for at, chosen in _select(spans, lambda job: job.min_p > 0, device):
        drops = np.array([span.job.temperature * math.log(span.job.min_p) for span in chosen], np.float32)
        floors[at] = torch.maximum(floors[at], logits[at].amax(1) + upload(drops, device))
    return floors


def _nucleus_floor(spans: list[Span], ranked: Tensor) -> Tensor:
    width, device = ranked.shape[1], ranked.device
    # A running sum can round up to 1 early, so a top_p of 1 is given a limit that it cannot reach.
    limits = [(s.job.temperature, s.job.top_k or width, s.job.top_p if s.job.top_p < 1 else 2) for s in spans]
    temperature, top_k, top_p = _columns(limits, np.float32, device)
    in_top_k = torch.arange(width, device=device) < top_k
    shares = torch.softmax(torch.where(in_top_k, ranked / temperature, -torch.inf), 1)
    kept = (in_top_k & (shares.cumsum(1) - shares < top_p)).sum(1, keepdim=True)
    return ranked.gather(1, (kept - 1).clamp(min=0))[:, 0].float()
