"""Triton kernels for a decoder layer. `reference` says what each computes.

On Hopper and later a kernel starts while those ahead of it still run (programmatic dependent launch). Until
it calls `await_inputs`, it may read only what was written before the embedding, and may write nothing.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def early_launch(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9:
        return {"EARLY": True, "launch_pdl": True}
    return {"EARLY": False}


@cache
def multiprocessors(device: torch.device) -> int:
    """Triton's interpreter, on a CPU, acts as a few."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 3


def dot_side(size: int) -> int:
    """The smallest side of a `tl.dot` that holds so many."""
    return max(1 << (size - 1).bit_length(), 16)


@triton.jit
def release_next(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_launch_dependents()


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_wait()


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    release_next(EARLY)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gains = tl.load(weight + columns, inside)
    await_inputs(EARLY)
    row = tl.load(x + at, inside, 0).to(tl.float32)
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gains.to(tl.float32), inside)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    count, width = x.shape
    out = torch.empty_like(x)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 4), 16)
    _rms_norm[(count,)](x, weight, out, eps, width, block, num_warps=warps, **early_launch(x.device))
    return out


# Positions and slots are slices of one buffer: without this, each alignment would compile anew.
@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _rope_store(
    qkv: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rotations: tl.tensor,
    head_norms: tl.tensor,
    eps: float,
    keys: tl.tensor,
    values: tl.tensor,
    q: tl.tensor,
    Q: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    release_next(EARLY)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    column = tl.arange(0, HALF)[None, :]
    in_head = column < SIZE // 2
    inside = in_head & (head < Q + 2 * KV)
    is_q, is_v = head < Q, head >= Q + KV
    slot = tl.load(slots + token).to(tl.int64)
    rotation = rotations + tl.load(positions + token).to(tl.int64) * SIZE + column
    cos, sin = tl.load(rotation, in_head), tl.load(rotation + SIZE // 2, in_head)
    if head_norms is not None:
        weight = head_norms + tl.where(is_q, 0, SIZE) + column
        low_gains, high_gains = tl.load(weight, inside), tl.load(weight + SIZE // 2, inside)
    await_inputs(EARLY)
    source = qkv + (token * (Q + 2 * KV) + head) * SIZE + column
    low = tl.load(source, inside, 0).to(tl.float32)
    high = tl.load(source + SIZE // 2, inside, 0).to(tl.float32)

    target = values + (slot * KV + head - Q - KV) * SIZE + column
    tl.store(target, low, inside & is_v)
    tl.store(target + SIZE // 2, high, inside & is_v)

    if head_norms is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / SIZE + eps)[:, None]
        low, high = low * scale * low_gains.to(tl.float32), high * scale * high_gains.to(tl.float32)
    low, high = low * cos - high * sin, high * cos + low * sin

    target = q + (token * Q + head) * SIZE + column
    tl.store(target, low, inside & is_q)
    tl.store(target + SIZE // 2, high, inside & is_q)
    target = keys + (slot * KV + head - Q) * SIZE + column
    tl.store(target, low, inside & ~is_q & ~is_v)
    tl.store(target + SIZE // 2, high, inside & ~is_q & ~is_v)


def rope_store(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    rotations: Tensor,
    head_norms: Tensor | None,
    eps: float,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    _, kv_heads, size = keys.shape
    count, heads = qkv.shape[0], qkv.shape[1] // size
    q_heads, heads_each = heads - 2 * kv_heads, 16
    q = qkv.new_empty(count, q_heads, size)
    shape = (q_heads, kv_heads, size, heads_each, triton.next_power_of_2(size // 2))
    _rope_store[(count, triton.cdiv(heads, heads_each))](
        qkv, positions, slots, rotations, head_norms, eps, keys, values, q, *shape, **early_launch(qkv.device)
    )
    return q


@triton.jit
def _silu_mul(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
) -> None:
    release_next(EARLY)
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    await_inputs(EARLY)
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (token * 2 + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def silu_mul(gate_up: Tensor) -> Tensor:
    count, width, block = gate_up.shape[0], gate_up.shape[1] // 2, 1024
    out = gate_up.new_empty(count, width)
    _silu_mul[(count * triton.cdiv(width, block),)](gate_up, out, width, block, **early_launch(out.device))
    return out


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["rows", "bounds"])
def _gather_pages(
    table: tl.tensor, rows: tl.tensor, bounds: tl.tensor, pages: tl.tensor, width: int, BLOCK: tl.constexpr
) -> None:
    span = tl.program_id(0)
    first = tl.load(bounds + span)
    length = tl.load(bounds + span + 1) - first
    source = table + tl.load(rows + span).to(tl.int64) * width
    start = tl.program_id(1) * BLOCK
    while start < length:
        at = start + tl.arange(0, BLOCK)
        tl.store(pages + first + at, tl.load(source + at, at < length), at < length)
        start += tl.num_programs(1) * BLOCK


def gather_pages(table: Tensor, rows: Tensor, bounds: Tensor, pages: Tensor) -> None:
    """Fill ``pages[bounds[i]:bounds[i + 1]]`` from the start of ``table[rows[i]]``."""
    _gather_pages[(len(rows), 4)](table, rows, bounds, pages, table.stride(0), 1024)
