"""`reference.mask` and `reference.pick` in Triton. Greedy and sampled rows share one pass over the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _gumbel(draw: tl.tensor, ids: tl.tensor) -> tl.tensor:
    position = tl.load(draw + 1).to(tl.uint32, bitcast=True)
    first = _mix(tl.load(draw + 2).to(tl.uint32, bitcast=True) ^ _mix(position))
    second = _mix(tl.load(draw + 3).to(tl.uint32, bitcast=True) + first)
    bits = _mix(_mix(ids.to(tl.uint32) ^ first) + second)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log(1 - u), by its series where 1 - u would round away the digits that decide the winner.
    return -tl.log(tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u)))


@triton.jit
def _block_winners(
    logits: tl.tensor,
    draws: tl.tensor,
    floors: tl.tensor,
    best: tl.tensor,
    winners: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, block = tl.program_id(0), tl.program_id(1)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(logits + row.to(tl.int64) * VOCAB + ids, ids < VOCAB, float("-inf")).to(tl.float32)
    # As +inf, a NaN wins the row, and the second kernel sees it.
    scores = tl.where(scores != scores, float("inf"), scores)
    if floors is not None:
        scores = tl.where(scores < tl.load(floors + row), float("-inf"), scores)
    temperature = tl.load(draws + row * 5 + 4).to(tl.float32, bitcast=True)
    if temperature > 0:
        scores += temperature * _gumbel(draws + row * 5, ids)
    score, at = tl.max(scores, 0, return_indices=True)
    tl.store(best + row * tl.num_programs(1) + block, score)
    tl.store(winners + row * tl.num_programs(1) + block, block * BLOCK + at)


@triton.jit
def _row_winner(
    best: tl.tensor,
    winners: tl.tensor,
    draws: tl.tensor,
    tokens: tl.tensor,
    picked: tl.tensor,
    BLOCKS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    blocks = tl.arange(0, PADDED)
    score, at = tl.max(tl.load(best + row * BLOCKS + blocks, blocks < BLOCKS, float("-inf")), 0, return_indices=True)
    token = tl.where(tl.abs(score) < float("inf"), tl.load(winners + row * BLOCKS + at), -1)
    tl.store(picked + row, token)
    tl.store(tokens + tl.load(draws + row * 5), tl.maximum(token, 0))


def pick(logits: Tensor, draws: Tensor, floors: Tensor | None, tokens: Tensor) -> Tensor:
    rows, vocab = logits.shape
    blocks = triton.cdiv(vocab, BLOCK)
    best = logits.new_empty(rows, blocks, dtype=torch.float32)
    winners, picked = draws.new_empty(rows, blocks), draws.new_empty(rows)
    _block_winners[(rows, blocks)](logits, draws, floors, best, winners, vocab, BLOCK, num_warps=8)
    _row_winner[(rows,)](best, winners, draws, tokens, picked, blocks, triton.next_power_of_2(blocks), num_warps=1)
    return picked


@triton.jit
def _mask(logits: tl.tensor, rows: tl.tensor, bits: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> None:
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(bits + tl.program_id(0) * ((VOCAB + 31) // 32) + ids // 32, ids < VOCAB, -1)
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)
    tl.store(logits + row * VOCAB + ids, float("-inf"), ((words >> (ids % 32)) & 1) == 0)


def mask(logits: Tensor, rows: Tensor, bits: Tensor) -> None:
    vocab = logits.shape[1]
    _mask[(len(rows), triton.cdiv(vocab, BLOCK))](logits, rows, bits, vocab, BLOCK)
