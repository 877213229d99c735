"""A recurrent layer for long spans, in chunks, on the tensor cores.

Only `scan` goes through a span's chunks in order. The other three kernels take all at once.
`plain._delta_rule` has the same algebra in a few lines.
"""

import triton
import triton.language as tl

from ..launch import release_next
from . import work_list
from .pieces import (
    CHUNK,
    COUNT,
    FIELDS,
    FIRST,
    RUN_TARGET,
    SOURCE,
    SPAN_RUNS_END,
    SPAN_RUNS_START,
    await_unless_spare,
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

LONG_SPANS = tl.constexpr(work_list.LONG_SPANS)
CHUNKS = tl.constexpr(work_list.CHUNKS)
CHUNK_POSITION = tl.constexpr(work_list.CHUNK_POSITION)
DOUBLINGS = tl.constexpr(work_list.CHUNK.bit_length() - 1)  # from one token to a chunk
ROWS = tl.constexpr(32)  # of a chunk, that are convolved at a time


@triton.jit
def convolve(
    plan: tl.tensor,
    qkv: tl.tensor,
    stride: int,
    conv: tl.tensor,
    tails: tl.tensor,
    mixed: tl.tensor,
    SIZES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Write one head of queries, keys or values to ``mixed``, which is laid out as ``qkv`` is."""
    release_next(EARLY)
    start, end, step = own_records(plan, CHUNKS)
    await_unless_spare(start < end, EARLY)
    part = tl.program_id(0)
    for chunk in range(start, end, step):
        slot = tl.load(plan + chunk + SOURCE)
        if part < 2 * SIZES.key_heads:
            is_key = part // SIZES.key_heads
            reader = part % SIZES.key_heads * SIZES.per_key  # the first value head that reads it
            tail = tail_of(tails, slot, reader, SIZES) + is_key * SIZES.key_size
            channel = part * SIZES.key_size
            _convolve_chunk(plan + chunk, qkv, stride, tail, conv, channel, mixed, False, SIZES)
        else:
            head = part - 2 * SIZES.key_heads
            tail = tail_of(tails, slot, head, SIZES) + 2 * SIZES.key_size
            channel = SIZES.values_at + head * SIZES.value_size
            _convolve_chunk(plan + chunk, qkv, stride, tail, conv, channel, mixed, True, SIZES)


@triton.jit
def _convolve_chunk(
    chunk: tl.tensor,
    qkv: tl.tensor,
    stride: int,
    tail: tl.tensor,
    conv: tl.tensor,
    channel: tl.tensor,
    mixed: tl.tensor,
    VALUES: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = SIZES.value_size if VALUES else SIZES.key_size
    TAPS: tl.constexpr = SIZES.taps
    columns = tl.arange(0, SIZES.value_block if VALUES else SIZES.key_block)
    # A load for each tap would make Triton pass every input through shared memory.
    taps = tl.arange(0, SIZES.tap_block)[None, :]
    in_weights = (columns[:, None] < SIZE) & (taps < TAPS)
    weights = tl.load(conv + (channel + columns[:, None]) * TAPS + taps, in_weights, 0)

    first = tl.load(chunk + FIRST).to(tl.int64)
    count = tl.load(chunk + COUNT)
    position = tl.load(chunk + CHUNK_POSITION)
    fresh = qkv + (first - position) * stride + channel
    target = mixed + first * SIZES.channels + channel
    for done in range(0, count, ROWS):
        rows = done + tl.arange(0, ROWS)[:, None]
        inside = (rows < count) & (columns < SIZE)
        total = 0.0
        for tap in tl.static_range(TAPS):
            seen = position + rows - (TAPS - 1 - tap)
            cells = input_cells(fresh, stride, tail, seen, columns, SIZES)
            inputs = tl.load(cells, inside, 0).to(tl.float32)
            total += inputs * tl.sum(tl.where(taps == tap, weights.to(tl.float32), 0), 1)
        vectors = silu(total)
        if not VALUES:
            vectors = unit(vectors)
        tl.store(target + rows * SIZES.channels + columns, vectors, inside)


@triton.jit
def solve(
    plan: tl.tensor,
    mixed: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    b_stride: int,
    a_stride: int,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    squares: tl.tensor,
    decays: tl.tensor,
    SIZES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """For one value head, work out all of a chunk that does not depend on the state.

    ``squares[token, head]`` gets a row of each of two matrices over the chunk's tokens. One turns
    the state's errors into corrections, and the other says how much of each a query reads.
    ``decays[token, head]`` gets the decay since the chunk's start, and that until its end.
    """
    release_next(EARLY)
    start, end, step = own_records(plan, CHUNKS)
    await_unless_spare(start < end, EARLY)
    head = tl.program_id(0)
    rows = tl.arange(0, CHUNK)
    for chunk in tl.range(start, end, step, disable_licm=True):  # Hoisted masks would spill.
        first = tl.load(plan + chunk + FIRST).to(tl.int64)
        wanted = rows < tl.load(plan + chunk + COUNT)
        own_b = tl.load(b + (first + rows) * b_stride + head, wanted, 0)
        own_a = tl.load(a + (first + rows) * a_stride + head, wanted, 0)
        q, k = _queries_and_keys(mixed + first * SIZES.channels, head, wanted, SIZES)

        beta = tl.sigmoid(own_b.to(tl.float32))
        logs = tl.where(wanted, log_decay(own_a, tl.load(a_log + head), tl.load(dt_bias + head)), 0)
        since_start = tl.cumsum(logs, 0)
        whole = tl.sum(tl.where(rows == CHUNK - 1, since_start, 0))
        own_decays = decays + ((first + rows) * SIZES.value_heads + head) * 2
        tl.store(own_decays, tl.exp(since_start), wanted)
        tl.store(own_decays + 1, tl.exp(whole - since_start), wanted)

        gaps = since_start[:, None] - since_start[None, :]
        between = tl.exp(tl.where(rows[:, None] >= rows[None, :], gaps, float("-inf")))
        cells = _square_cells(squares, first, head, SIZES)
        tl.store(cells + CHUNK, between * _dot(q, tl.trans(k)), wanted[:, None])
        system = beta[:, None] * between * _dot(k, tl.trans(k))
        if k.dtype != tl.float32:
            system = system.to(tl.float16)  # No entry is over 1, so range matters less than digits.
        tl.store(cells, _inverse(system).to(tl.float32) * beta[None, :], wanted[:, None])


@triton.jit
def _inverse(system: tl.tensor) -> tl.tensor:
    """Invert a lower triangle, as if its diagonal held ones.

    Each round joins the inverses of two neighbouring blocks on the diagonal. A series in powers
    of the triangle would take no fewer products, and overflows when keys repeat.
    """
    rows = tl.arange(0, CHUNK)[:, None]
    columns = tl.arange(0, CHUNK)[None, :]
    apart = tl.where(rows > columns, rows ^ columns, 0)  # Its top bit is the round that joins them.
    inverse = tl.where(rows == columns, 1, tl.where(apart == 1, -system, 0)).to(system.dtype)
    for doubling in tl.static_range(1, DOUBLINGS):
        corners = tl.where(apart >> doubling == 1, -system, 0).to(system.dtype)
        halfway = _dot(inverse, corners).to(system.dtype)
        inverse += _dot(halfway, inverse).to(system.dtype)
    return inverse


@triton.jit
def scan(
    plan: tl.tensor,
    qkv: tl.tensor,
    stride: int,
    mixed: tl.tensor,
    squares: tl.tensor,
    decays: tl.tensor,
    matrices: tl.tensor,
    tails: tl.tensor,
    out: tl.tensor,
    SIZES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Take some columns of one head's matrix over long spans. ``out`` gets what queries read."""
    release_next(EARLY)
    start, end, step = own_records(plan, LONG_SPANS)
    await_unless_spare(start < end, EARLY)
    PARTS: tl.constexpr = SIZES.value_block // COLUMNS
    head = tl.program_id(0) // PARTS
    part = tl.program_id(0) % PARTS
    columns = part * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    key_rows = tl.arange(0, SIZES.key_block)[:, None]
    cells = key_rows * SIZES.value_size + columns
    in_matrix = (key_rows < SIZES.key_size) & (columns < SIZES.value_size)

    for span in range(start, end, step):
        source = matrix_of(matrices, tl.load(plan + span + SOURCE), head, SIZES)
        runs_start = tl.load(plan + span + SPAN_RUNS_START)
        runs_end = tl.load(plan + span + SPAN_RUNS_END)
        matrix = tl.load(source + cells, in_matrix, 0)
        for run in range(runs_start, runs_end, FIELDS):
            first = tl.load(plan + run + FIRST).to(tl.int64)
            count = tl.load(plan + run + COUNT)
            for done in tl.range(0, count, CHUNK, num_stages=STAGES):
                left = tl.minimum(count - done, CHUNK)
                matrix = _advance(
                    matrix, mixed, squares, decays, out, first + done, left, head, columns, SIZES
                )
            target = matrix_of(matrices, tl.load(plan + run + RUN_TARGET), head, SIZES)
            tl.store(target + cells, matrix, in_matrix)
            if part == 0:
                save_tail(qkv, stride, tails, plan + run, head, SIZES)


@triton.jit
def _advance(
    matrix: tl.tensor,
    mixed: tl.tensor,
    squares: tl.tensor,
    decays: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    columns: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """Store what a chunk's queries read, and return the matrix as the chunk leaves it.

    Each product's left side comes straight from memory. One in registers would meet the hazard
    that `hazard` describes.
    """
    rows = tl.arange(0, CHUNK)
    wanted = rows < count
    in_values = wanted[:, None] & (columns < SIZES.value_size)
    head_columns = head * SIZES.value_size + columns
    own_mixed = mixed + first * SIZES.channels
    q, k = _queries_and_keys(own_mixed, head, wanted, SIZES)
    v_cells = SIZES.values_at + rows[:, None] * SIZES.channels + head_columns
    v = tl.load(own_mixed + v_cells, in_values, 0)
    square_cells = _square_cells(squares, first, head, SIZES)
    solver = tl.load(square_cells, wanted[:, None], 0)
    scores = tl.load(square_cells + CHUNK, wanted[:, None], 0)
    own_decays = decays + (first * SIZES.value_heads + head) * 2
    since_start = tl.load(own_decays + rows * (SIZES.value_heads * 2), wanted, 0)[:, None]
    until_end = tl.load(own_decays + rows * (SIZES.value_heads * 2) + 1, wanted, 0)[:, None]
    whole = tl.load(own_decays + (count - 1) * (SIZES.value_heads * 2))

    narrow = matrix.to(k.dtype)
    errors = v.to(tl.float32) - since_start * _dot(k, narrow)
    corrections = _dot(solver, errors.to(k.dtype))
    read = _dot(scores, corrections.to(k.dtype), since_start * _dot(q, narrow))
    WIDTH: tl.constexpr = SIZES.value_heads * SIZES.value_size
    out_cells = rows[:, None] * WIDTH + head_columns
    tl.store(out + first * WIDTH + out_cells, read * SIZES.query_scale, in_values)
    return _dot(tl.trans(k), (until_end * corrections).to(k.dtype), whole * matrix)


@triton.jit
def normalize(
    plan: tl.tensor,
    z: tl.tensor,
    stride: int,
    norm: tl.tensor,
    eps: float,
    out: tl.tensor,
    SIZES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Apply the gated norm to one value head of ``out``, in place."""
    release_next(EARLY)
    start, end, step = own_records(plan, CHUNKS)
    await_unless_spare(start < end, EARLY)
    rows = tl.arange(0, CHUNK)[:, None]
    columns = tl.arange(0, SIZES.value_block)[None, :]
    head_columns = tl.program_id(0) * SIZES.value_size + columns
    for chunk in range(start, end, step):
        tokens = tl.load(plan + chunk + FIRST).to(tl.int64) + rows
        inside = (rows < tl.load(plan + chunk + COUNT)) & (columns < SIZES.value_size)
        cells = out + tokens * (SIZES.value_heads * SIZES.value_size) + head_columns
        read = tl.load(cells, inside, 0).to(tl.float32)
        own_z = tl.load(z + tokens * stride + head_columns, inside, 0)
        gains = tl.load(norm + columns, columns < SIZES.value_size, 0)
        tl.store(cells, gated_norm(read, own_z, gains, eps, SIZES), inside)


@triton.jit
def _queries_and_keys(
    mixed: tl.tensor, head: tl.tensor, wanted: tl.tensor, SIZES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A value head's, for the chunk that starts at ``mixed``. Rows past its end are zeros."""
    columns = tl.arange(0, SIZES.key_block)[None, :]
    cells = tl.arange(0, CHUNK)[:, None] * SIZES.channels + columns
    inside = wanted[:, None] & (columns < SIZES.key_size)
    queries = mixed + head // SIZES.per_key * SIZES.key_size
    return tl.load(queries + cells, inside, 0), tl.load(queries + SIZES.keys_at + cells, inside, 0)


@triton.jit
def _square_cells(
    squares: tl.tensor, first: tl.tensor, head: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    """The cells of a chunk's first square. The second's are `CHUNK` further on."""
    rows = tl.arange(0, CHUNK)
    cells = rows[:, None] * (SIZES.value_heads * 2 * CHUNK) + rows[None, :]
    return squares + (first * SIZES.value_heads + head) * (2 * CHUNK) + cells


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(left, right, total, input_precision="ieee")
