"""What the recurrent Triton kernels share: the work list, the convolution, the gates and the norms.

In every launch, the grid's first axis picks a head, and its second shares out a section's records.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from ..launch import await_inputs, dot_side
from . import interface, work_list

CHUNK = tl.constexpr(work_list.CHUNK)
FIELDS = tl.constexpr(work_list.FIELDS)
FIRST = tl.constexpr(work_list.FIRST)
COUNT = tl.constexpr(work_list.COUNT)
SOURCE = tl.constexpr(work_list.SOURCE)
RUN_TARGET = tl.constexpr(work_list.RUN_TARGET)
SPAN_RUNS_START = tl.constexpr(work_list.SPAN_RUNS_START)
SPAN_RUNS_END = tl.constexpr(work_list.SPAN_RUNS_END)
UNIT_EPS = tl.constexpr(interface.UNIT_EPS)


@dataclass(frozen=True)
class Sizes:
    """`DeltaHeads` as one constant of a kernel. A block is a size, padded to a power of two."""

    key_heads: int
    value_heads: int
    per_key: int
    key_size: int
    value_size: int
    key_block: int
    value_block: int
    taps: int
    tap_block: int
    keys_at: int  # the first channel of the keys
    values_at: int
    channels: int
    head_channels: int
    query_scale: float

    @classmethod
    def of(cls, heads: interface.DeltaHeads) -> "Sizes":
        return cls(
            key_heads=heads.key,
            value_heads=heads.value,
            per_key=heads.per_key,
            key_size=heads.key_size,
            value_size=heads.value_size,
            key_block=dot_side(heads.key_size),
            value_block=dot_side(heads.value_size),
            taps=heads.taps,
            tap_block=triton.next_power_of_2(heads.taps),
            keys_at=heads.key * heads.key_size,
            values_at=2 * heads.key * heads.key_size,
            channels=heads.channels,
            head_channels=heads.head_channels,
            query_scale=heads.key_size**-0.5,
        )


@triton.jit
def own_records(plan: tl.tensor, SECTION: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The range of indices at which this block's records lie."""
    start = tl.load(plan + SECTION) + tl.program_id(1) * FIELDS
    return start, tl.load(plan + SECTION + 1), tl.num_programs(1) * FIELDS


@triton.jit
def await_unless_spare(has_work: tl.tensor, EARLY: tl.constexpr) -> None:
    """Let spare blocks end at once. One must wait, as the next kernel waits for this one alone."""
    if has_work | (tl.program_id(0) + tl.program_id(1) == 0):
        await_inputs(EARLY)


@triton.jit
def matrix_of(
    matrices: tl.tensor, slot: tl.tensor, head: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    index = slot.to(tl.int64) * SIZES.value_heads + head
    return matrices + index * (SIZES.key_size * SIZES.value_size)


@triton.jit
def tail_of(tails: tl.tensor, slot: tl.tensor, head: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    index = slot.to(tl.int64) * SIZES.value_heads + head
    return tails + index * ((SIZES.taps - 1) * SIZES.head_channels)


@triton.jit
def input_cells(
    fresh: tl.tensor,
    stride: int,
    tail: tl.tensor,
    positions: tl.tensor,
    columns: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """Where the convolution's inputs lie. Position 0 is at ``fresh``, and the tail is before it."""
    in_tail = tail + (positions + (SIZES.taps - 1)) * SIZES.head_channels + columns
    return tl.where(positions >= 0, fresh + positions.to(tl.int64) * stride + columns, in_tail)


@triton.jit
def save_tail(
    qkv: tl.tensor,
    stride: int,
    tails: tl.tensor,
    run: tl.tensor,
    head: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    """Write a value head's tail as the run leaves it. A short run keeps some of its source's."""
    fresh = qkv + tl.load(run + FIRST).to(tl.int64) * stride
    source = tail_of(tails, tl.load(run + SOURCE), head, SIZES)
    rows = tl.arange(0, SIZES.tap_block)[:, None]
    positions = tl.load(run + COUNT) - (SIZES.taps - 1) + rows
    key_columns = tl.arange(0, SIZES.key_block)[None, :]
    value_columns = tl.arange(0, SIZES.value_block)[None, :]
    in_key = (rows < SIZES.taps - 1) & (key_columns < SIZES.key_size)
    in_value = (rows < SIZES.taps - 1) & (value_columns < SIZES.value_size)

    fresh_q = fresh + head // SIZES.per_key * SIZES.key_size
    fresh_k = fresh_q + SIZES.keys_at
    fresh_v = fresh + SIZES.values_at + head * SIZES.value_size
    source_k = source + SIZES.key_size
    source_v = source_k + SIZES.key_size
    q = tl.load(input_cells(fresh_q, stride, source, positions, key_columns, SIZES), in_key)
    k = tl.load(input_cells(fresh_k, stride, source_k, positions, key_columns, SIZES), in_key)
    v = tl.load(input_cells(fresh_v, stride, source_v, positions, value_columns, SIZES), in_value)

    target = tail_of(tails, tl.load(run + RUN_TARGET), head, SIZES) + rows * SIZES.head_channels
    tl.debug_barrier()  # The target may be the source, which other threads still read.
    tl.store(target + key_columns, q, in_key)
    tl.store(target + SIZES.key_size + key_columns, k, in_key)
    tl.store(target + 2 * SIZES.key_size + value_columns, v, in_value)
    tl.debug_barrier()  # The span's next run reads it.


@triton.jit
def log_decay(a: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor) -> tl.tensor:
    x = a.to(tl.float32) + dt_bias.to(tl.float32)
    softplus = tl.where(x > 0, x, 0) + tl.log(1 + tl.exp(-tl.abs(x)))
    return -tl.exp(a_log.to(tl.float32)) * softplus


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def unit(vectors: tl.tensor) -> tl.tensor:
    return vectors * tl.rsqrt(tl.sum(vectors * vectors, -1, keep_dims=True) + UNIT_EPS)


@triton.jit
def gated_norm(
    read: tl.tensor, z: tl.tensor, gains: tl.tensor, eps: float, SIZES: tl.constexpr
) -> tl.tensor:
    scale = tl.rsqrt(tl.sum(read * read, -1, keep_dims=True) / SIZES.value_size + eps)
    return read * scale * gains.to(tl.float32) * silu(z.to(tl.float32))
