"""The whole of a recurrent layer for short spans, a token at a time.

A block holds one value head's matrix in registers for a whole span. It reads the matrix once,
while the projection ahead still runs, and writes it once for each run.
"""

import triton
import triton.language as tl

from ..launch import await_inputs, release_next
from . import work_list
from .pieces import (
    COUNT,
    FIELDS,
    FIRST,
    RUN_TARGET,
    SOURCE,
    SPAN_RUNS_END,
    SPAN_RUNS_START,
    gated_norm,
    input_cells,
    log_decay,
    matrix_of,
    own_records,
    save_tail,
    silu,
    tail_of,
    unit,
)

USED_TOKENS = tl.constexpr(work_list.USED_TOKENS)
SHORT_SPANS = tl.constexpr(work_list.SHORT_SPANS)


@triton.jit(do_not_specialize=["tokens"])
def decode(
    plan: tl.tensor,
    qkv: tl.tensor,
    z: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    qkv_stride: int,
    z_stride: int,
    b_stride: int,
    a_stride: int,
    conv: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    norm: tl.tensor,
    eps: float,
    matrices: tl.tensor,
    tails: tl.tensor,
    out: tl.tensor,
    tokens: int,
    SIZES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Take one value head over some short spans, and zero its share of the padding."""
    release_next(EARLY)
    head = tl.program_id(0)
    key_columns = tl.arange(0, SIZES.key_block)
    columns = tl.arange(0, SIZES.value_block)
    inside = columns < SIZES.value_size
    cells = key_columns[:, None] * SIZES.value_size + columns[None, :]
    in_matrix = (key_columns < SIZES.key_size)[:, None] & inside[None, :]
    out_columns = head * SIZES.value_size + columns
    out_stride = SIZES.value_heads * SIZES.value_size
    gains = tl.load(norm + columns, inside, 0)
    own_a_log = tl.load(a_log + head)
    own_dt_bias = tl.load(dt_bias + head)

    start, end, step = own_records(plan, SHORT_SPANS)
    for span in range(start, end, step):
        source = matrix_of(matrices, tl.load(plan + span + SOURCE), head, SIZES)
        runs_start = tl.load(plan + span + SPAN_RUNS_START)
        runs_end = tl.load(plan + span + SPAN_RUNS_END)
        matrix = tl.load(source + cells, in_matrix, 0, eviction_policy="evict_first")

        await_inputs(EARLY)
        for run in range(runs_start, runs_end, FIELDS):
            first = tl.load(plan + run + FIRST).to(tl.int64)
            tail = tail_of(tails, tl.load(plan + run + SOURCE), head, SIZES)
            target = matrix_of(matrices, tl.load(plan + run + RUN_TARGET), head, SIZES)
            fresh = qkv + first * qkv_stride
            for position in range(tl.load(plan + run + COUNT)):
                token = first + position
                own_z = tl.load(z + token * z_stride + out_columns, inside, 0)
                own_b = tl.load(b + token * b_stride + head)
                own_a = tl.load(a + token * a_stride + head)
                q, k, v = _mixed(fresh, qkv_stride, tail, conv, head, token - first, SIZES)

                matrix *= tl.exp(log_decay(own_a, own_a_log, own_dt_bias))
                error = v - tl.sum(matrix * k[:, None], 0)
                matrix += k[:, None] * (tl.sigmoid(own_b.to(tl.float32)) * error)[None, :]
                read = tl.sum(matrix * q[:, None], 0)
                result = gated_norm(read, own_z, gains, eps, SIZES)
                tl.store(out + token * out_stride + out_columns, result, inside)
            tl.store(target + cells, matrix, in_matrix)
            save_tail(qkv, qkv_stride, tails, plan + run, head, SIZES)

    await_inputs(EARLY)
    first_padding = tl.load(plan + USED_TOKENS).to(tl.int64) + tl.program_id(1)
    for padding in range(first_padding, tokens, tl.num_programs(1)):
        tl.store(out + padding * out_stride + out_columns, 0, inside)


@triton.jit
def _mixed(
    fresh: tl.tensor,
    stride: int,
    tail: tl.tensor,
    conv: tl.tensor,
    head: tl.tensor,
    position: tl.tensor,
    SIZES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A token's query, key and value, as the delta rule takes them."""
    KEY: tl.constexpr = SIZES.key_size
    VALUE: tl.constexpr = SIZES.value_size
    key_columns = tl.arange(0, SIZES.key_block)
    columns = tl.arange(0, SIZES.value_block)
    q_at = head // SIZES.per_key * KEY
    k_at = SIZES.keys_at + q_at
    v_at = SIZES.values_at + head * VALUE
    q = _convolved(fresh, stride, tail, conv, q_at, position, key_columns, KEY, SIZES)
    k = _convolved(fresh, stride, tail + KEY, conv, k_at, position, key_columns, KEY, SIZES)
    v = _convolved(fresh, stride, tail + 2 * KEY, conv, v_at, position, columns, VALUE, SIZES)
    return unit(q) * SIZES.query_scale, unit(k), v


@triton.jit
def _convolved(
    fresh: tl.tensor,
    stride: int,
    tail: tl.tensor,
    conv: tl.tensor,
    channel: tl.tensor,
    position: tl.tensor,
    columns: tl.tensor,
    SIZE: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """One token's vector that starts at ``channel``."""
    TAPS: tl.constexpr = SIZES.taps
    inside = columns < SIZE
    total = 0.0
    for tap in tl.static_range(TAPS):
        seen = position - (TAPS - 1 - tap)
        cells = input_cells(fresh + channel, stride, tail, seen, columns, SIZES)
        inputs = tl.load(cells, inside, 0)
        weights = tl.load(conv + (channel + columns) * TAPS + tap, inside, 0)
        total += inputs.to(tl.float32) * weights.to(tl.float32)
    return silu(total)
