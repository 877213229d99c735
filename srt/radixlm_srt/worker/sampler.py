"""Turns logits into tokens on the device. Only the draws that ask for a feature pay for it.

The order is transformers': penalties, bias and grammar masks, temperature, top-k, top-p, min-p.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from radixlm_kernels.arrays import upload
from radixlm_kernels.choose import Kernels
from radixlm_kernels.draws import pack_draws

from ..common.messages import Job
from ..scheduler.step import Masks, Span
from .logprobs import ROWS_AT_ONCE, Scores, Wanted, score

# Stands for a top_p of 1, which a running sum can reach early by rounding up.
UNREACHABLE_TOP_P = 2


def sample(
    spans: list[Span], logits: Tensor, tokens: Tensor, masks: Masks | None, kernels: Kernels
) -> tuple[Tensor, list[Scores]]:
    """Draw the next token of each span into ``tokens[row, end]``.

    Returns those tokens, and the logprobs asked for. Most are the model's own, so ``logits``
    must not be edited in place.
    """
    width = tokens.shape[1]
    packed = pack_draws(
        cells=[span.row * width + span.end for span in spans],
        positions=[span.end for span in spans],
        seeds=[span.job.seed for span in spans],
        temperatures=[span.job.temperature for span in spans],
    )
    edited = _edit(spans, logits, tokens)
    if masks:
        if edited is logits:
            edited = logits.clone()
        _mask(spans, edited, masks, kernels)
    draws = upload(packed, logits.device)
    floors = _floors(spans, edited)
    limits = _nucleus_limits(spans, logits.device)
    if limits is None:
        picked = kernels.pick(edited, draws, floors, tokens)
    else:
        picked = kernels.pick_in_nucleus(edited, draws, floors, limits, tokens)
    return picked, _score_picked(spans, logits, edited, floors, picked, kernels)


def _edit(spans: list[Span], logits: Tensor, tokens: Tensor) -> Tensor:
    """Apply penalties, biases and min_tokens to a copy. With none, return ``logits`` itself."""
    device = logits.device
    cells, biases = _biases(spans, vocab=logits.shape[1])
    penalised = list(_select(spans, _is_penalised, device))
    if not cells and not penalised:
        return logits

    edited = logits.to(torch.float32, copy=True)
    for at, chosen in penalised:
        edited[at] = _penalise(chosen, edited[at], tokens)
    if cells:
        indices = upload(np.array(cells), device)
        amounts = upload(np.array(biases, np.float32), device)
        edited.view(-1).index_add_(0, indices, amounts)
    return edited


def _biases(spans: list[Span], vocab: int) -> tuple[list[int], list[float]]:
    """Flat indices into the logits, and what to add at each. min_tokens bans the stop tokens."""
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
    return cells, biases


def _is_penalised(job: Job) -> bool:
    return job.repetition_penalty != 1 or job.frequency_penalty != 0 or job.presence_penalty != 0


def _penalise(spans: list[Span], logits: Tensor, tokens: Tensor) -> Tensor:
    """Lower the logits of the tokens that each span's row already holds.

    The repetition penalty counts the prompt too. The other two count the output alone.
    """
    device = logits.device
    extents = [(span.row, span.job.prompt_length, span.end) for span in spans]
    row, prompt_end, end = _columns(extents, np.int64, device)
    penalties = [
        (span.job.repetition_penalty, span.job.frequency_penalty, span.job.presence_penalty)
        for span in spans
    ]
    repetition, frequency, presence = _columns(penalties, np.float32, device)
    longest = max(span.end for span in spans)
    history = tokens[row.squeeze(1), :longest].long()
    position = torch.arange(longest, device=device)

    def occurrences(is_counted: Tensor) -> Tensor:
        """How often each token id is at the positions that count."""
        return torch.zeros_like(logits).scatter_add_(1, history, is_counted.float())

    damped = torch.where(logits > 0, logits / repetition, logits * repetition)
    logits = torch.where(occurrences(position < end) > 0, damped, logits)
    generated = occurrences((position >= prompt_end) & (position < end))
    return logits - frequency * generated - torch.where(generated > 0, presence, 0)


def _mask(spans: list[Span], logits: Tensor, masks: Masks, kernels: Kernels) -> None:
    """Apply each job's mask to its first draw, in place. A job with guesses has several draws."""
    first_draw: dict[int, int] = {}
    for i, span in enumerate(spans):
        first_draw.setdefault(span.job.id, i)
    indices = np.array([first_draw[job_id] for job_id in masks.job_ids], np.int32)
    kernels.mask(logits, upload(indices, logits.device), upload(masks.bits, logits.device))


def _floors(spans: list[Span], logits: Tensor) -> Tensor | None:
    """For each draw, the lowest logit that top-k, the top-p after it, and min-p let through.

    Ties pass too.
    """
    if not any(span.job.top_k or span.job.min_p for span in spans):
        return None
    device = logits.device
    floors = torch.full((len(spans),), -torch.inf, device=device)

    for at, chosen in _select(spans, lambda job: job.top_k > 0, device):
        largest_k = max(span.job.top_k for span in chosen)
        floors[at] = _top_k_floors(chosen, logits[at].topk(largest_k).values)

    # A share of the largest probability is a fixed drop from the largest logit.
    for at, chosen in _select(spans, lambda job: job.min_p > 0, device):
        drops = [span.job.temperature * math.log(span.job.min_p) for span in chosen]
        lowest = logits[at].amax(1) + upload(np.array(drops, np.float32), device)
        floors[at] = torch.maximum(floors[at], lowest)
    return floors


def _nucleus_limits(spans: list[Span], device: torch.device) -> Tensor | None:
    """Each draw's temperature and top-p, if any draw has a top-p that `_floors` leaves out."""
    limits = [(span.job.temperature, 1 if span.job.top_k else span.job.top_p) for span in spans]
    if all(top_p == 1 for _, top_p in limits):
        return None
    return upload(np.array(limits, np.float32), device)


def _top_k_floors(spans: list[Span], ranked: Tensor) -> Tensor:
    """The lowest logit that top-k and then top-p keep. ``ranked`` has the largest, in order."""
    width = ranked.shape[1]
    device = ranked.device
    limits = [
        (
            span.job.temperature,
            span.job.top_k,
            span.job.top_p if span.job.top_p < 1 else UNREACHABLE_TOP_P,
        )
        for span in spans
    ]
    temperature, top_k, top_p = _columns(limits, np.float32, device)
    in_top_k = torch.arange(width, device=device) < top_k
    shares = torch.softmax(torch.where(in_top_k, ranked / temperature, -torch.inf), 1)
    in_top_p = shares.cumsum(1) - shares < top_p  # The likelier tokens have not yet reached it.
    kept = (in_top_k & in_top_p).sum(1, keepdim=True)
    last_kept = (kept - 1).clamp(min=0)
    return ranked.gather(1, last_kept).squeeze(1).float()


def _score_picked(
    spans: list[Span],
    logits: Tensor,
    edited: Tensor,
    floors: Tensor | None,
    picked: Tensor,
    kernels: Kernels,
) -> list[Scores]:
    """The logprobs of the tokens drawn, for the jobs that ask for them."""
    scores = []
    for at, chosen in _select(spans, lambda job: job.logprobs is not None, logits.device):
        wanted = [Wanted(span.job.id, span.job.logprobs or 0) for span in chosen]
        rows = logits[at]
        if any(span.job.processed_logprobs for span in chosen):
            own_floors = None if floors is None else floors[at]
            rows = _as_drawn(chosen, rows, edited[at], own_floors, picked[at], kernels)
        scores.append(score(rows, picked[at], wanted))
    return scores


def _as_drawn(
    spans: list[Span],
    logits: Tensor,
    edited: Tensor,
    floors: Tensor | None,
    picked: Tensor,
    kernels: Kernels,
) -> Tensor:
    """For the jobs that ask, the logits that their draws were made from. Others keep ``logits``."""
    device = logits.device
    settings = [(span.job.temperature, span.job.processed_logprobs) for span in spans]
    temperature, asks = _columns(settings, np.float32, device)
    drawn_from = edited.float()
    limits = _nucleus_limits(spans, device)
    nucleus_floors = None if limits is None else kernels.nucleus_floors(edited, limits)
    for lowest in (floors, nucleus_floors):
        if lowest is not None:
            drawn_from = drawn_from.masked_fill(drawn_from < lowest[:, None], -torch.inf)
    # A greedy draw is certain of its token.
    is_picked = torch.arange(logits.shape[1], device=device) == picked[:, None]
    certain = torch.where(is_picked, 0.0, -torch.inf)
    drawn_from = torch.where(temperature > 0, drawn_from / temperature, certain)
    return torch.where(asks > 0, drawn_from, logits)


def _select(
    spans: list[Span], wants: Callable[[Job], bool], device: torch.device
) -> Iterator[tuple[Tensor, list[Span]]]:
    """Yield the indices of the spans that want something, and those spans, some at a time."""
    indices = [i for i, span in enumerate(spans) if wants(span.job)]
    for first in range(0, len(indices), ROWS_AT_ONCE):
        part = indices[first : first + ROWS_AT_ONCE]
        yield upload(np.array(part), device), [spans[i] for i in part]


def _columns(
    records: Sequence[tuple[float, ...]], dtype: type, device: torch.device
) -> tuple[Tensor, ...]:
    """Upload the records in one copy, and return each field as a tensor of ``[record, 1]``."""
    columns: tuple[Tensor, ...] = upload(np.array(records, dtype), device).split(1, dim=1)
    return columns
