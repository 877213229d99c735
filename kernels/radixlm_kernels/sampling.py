"""`reference.pick`, `reference.pick_in_nucleus` and `reference.mask` in Triton.

Greedy and sampled draws share one pass over the logits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from . import draws as layout
from .arrays import ceil_div
from .nucleus import floors_in_doubt

BLOCK = 4096  # tokens of the vocabulary

# A kernel can read a global only if it is a constexpr.
CELL = tl.constexpr(layout.CELL)
POSITION = tl.constexpr(layout.POSITION)
SEED_LOW = tl.constexpr(layout.SEED_LOW)
SEED_HIGH = tl.constexpr(layout.SEED_HIGH)
TEMPERATURE = tl.constexpr(layout.TEMPERATURE)
FIELDS = tl.constexpr(layout.FIELDS)


class _Blocks(NamedTuple):
    """The winner of each block of the vocabulary, by [draw, block]."""

    best: Tensor  # its score
    winners: Tensor

    @classmethod
    def empty(cls, logits: Tensor) -> "_Blocks":
        count, vocab = logits.shape
        best = logits.new_empty(count, ceil_div(vocab, BLOCK), dtype=torch.float32)
        return cls(best, torch.empty_like(best, dtype=torch.int32))


def pick(logits: Tensor, draws: Tensor, floors: Tensor | None, tokens: Tensor) -> Tensor:
    return _pick(logits, draws, floors, tokens, _Blocks.empty(logits), again=False)


def pick_in_nucleus(
    logits: Tensor, draws: Tensor, floors: Tensor | None, limits: Tensor, tokens: Tensor
) -> Tensor:
    """Draw without top_p first. A winner that lies in the nucleus would have won there too.

    A share top_p of the draws end there, and only the rest need the search for a floor.
    """
    blocks = _Blocks.empty(logits)
    picked = _pick(logits, draws, floors, tokens, blocks, again=False)
    own_floors = floors_in_doubt(logits, limits, picked)
    if floors is not None:
        own_floors = own_floors.maximum(floors)
    return _pick(logits, draws, own_floors, tokens, blocks, again=True)


def _pick(
    logits: Tensor,
    draws: Tensor,
    floors: Tensor | None,
    tokens: Tensor,
    by_block: _Blocks,
    again: bool,
) -> Tensor:
    """Find each block's winner, then the best of those. ``again`` keeps those that pass a floor."""
    best, winners = by_block
    count, blocks = best.shape
    vocab = logits.shape[1]
    picked = draws.new_empty(count)
    _block_winners[(count, blocks)](
        logits, draws, floors, best, winners, vocab, BLOCK, again, logits.is_cuda, num_warps=8
    )
    padded = triton.next_power_of_2(blocks)
    _draw_winner[(count,)](best, winners, draws, tokens, picked, blocks, padded, num_warps=1)
    return picked


@triton.jit
def _block_winners(
    logits: tl.tensor,
    draws: tl.tensor,
    floors: tl.tensor,
    best: tl.tensor,
    winners: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    AGAIN: tl.constexpr,
    ON_GPU: tl.constexpr,
) -> None:
    """Write one block's highest score to ``best``, and the token that has it to ``winners``."""
    draw = tl.program_id(0)
    block = tl.program_id(1)
    place = draw * tl.num_programs(1) + block
    row = logits + draw.to(tl.int64) * VOCAB
    if AGAIN:
        winners_logit = tl.load(row + tl.load(winners + place)).to(tl.float32)
        if winners_logit >= tl.load(floors + draw):
            return

    ids = block * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(row + ids, ids < VOCAB, float("-inf")).to(tl.float32)
    # As +inf, a NaN wins the draw, and the second kernel sees it.
    scores = tl.where(scores != scores, float("inf"), scores)
    if floors is not None:
        scores = tl.where(scores < tl.load(floors + draw), float("-inf"), scores)

    fields = draws + draw * FIELDS
    temperature = tl.load(fields + TEMPERATURE).to(tl.float32, bitcast=True)
    if temperature > 0:
        scores += temperature * _gumbel(fields, ids, ON_GPU)

    score, at = tl.max(scores, 0, return_indices=True)
    tl.store(best + place, score)
    tl.store(winners + place, block * BLOCK + at)


@triton.jit
def _draw_winner(
    best: tl.tensor,
    winners: tl.tensor,
    draws: tl.tensor,
    tokens: tl.tensor,
    picked: tl.tensor,
    BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    """Pick the best of one draw's block winners, or -1 if its score is not finite."""
    draw = tl.program_id(0)
    blocks = tl.arange(0, PADDED_BLOCKS)
    scores = tl.load(best + draw * BLOCKS + blocks, blocks < BLOCKS, float("-inf"))
    score, block = tl.max(scores, 0, return_indices=True)
    is_finite = tl.abs(score) < float("inf")
    token = tl.where(is_finite, tl.load(winners + draw * BLOCKS + block), -1)
    tl.store(picked + draw, token)
    cell = tl.load(draws + draw * FIELDS + CELL)
    tl.store(tokens + cell, tl.maximum(token, 0))


@triton.jit
def _gumbel(fields: tl.tensor, ids: tl.tensor, ON_GPU: tl.constexpr) -> tl.tensor:
    """Gumbel noise for each token id, from a hash of it and of a draw's seed and position."""
    position = tl.load(fields + POSITION).to(tl.uint32, bitcast=True)
    seed_low = tl.load(fields + SEED_LOW).to(tl.uint32, bitcast=True)
    first_key = _mix(seed_low ^ _mix(position))
    seed_high = tl.load(fields + SEED_HIGH).to(tl.uint32, bitcast=True)
    second_key = _mix(seed_high + first_key)
    bits = _mix(_mix(ids.to(tl.uint32) ^ first_key) + second_key)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)  # uniform in (0, 1)
    # -log(1 - u), by its series where 1 - u would round away the digits that decide the winner.
    exponential = tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -_log(1 - u, ON_GPU))
    return -_log(exponential, ON_GPU)


@triton.jit
def _log(x: tl.tensor, ON_GPU: tl.constexpr) -> tl.tensor:
    """A GPU's own instruction is some 25 times shorter, and moves the noise by under 1e-4."""
    return libdevice.fast_logf(x) if ON_GPU else tl.log(x)  # The interpreter lacks the first.


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


def mask(logits: Tensor, indices: Tensor, bits: Tensor) -> None:
    vocab = logits.shape[1]
    _mask[(len(indices), ceil_div(vocab, BLOCK))](logits, indices, bits, vocab, BLOCK)


@triton.jit
def _mask(
    logits: tl.tensor,
    indices: tl.tensor,
    bits: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Apply one mask to one block of the vocabulary."""
    words_per_mask: tl.constexpr = (VOCAB + 31) // 32
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    # Past the vocabulary every bit reads as set, so nothing is stored there.
    words = tl.load(bits + tl.program_id(0) * words_per_mask + ids // 32, ids < VOCAB, -1)
    draw = tl.load(indices + tl.program_id(0)).to(tl.int64)
    cells = logits + draw * VOCAB + ids
    is_forbidden = ((words >> (ids % 32)) & 1) == 0
    tl.store(cells, float("-inf"), is_forbidden)
