"""Tree attention's two Triton kernels: `attend` runs the work list, and `merge` joins its partials.

A partial is a softmax over some of a token's keys. ``means[partial, head]`` holds the weighted mean
of their values, and ``scales[partial, head]`` the largest score (the peak) and the total weight
among them. Scores are in base 2.
"""

import triton
import triton.language as tl

from ..launch import await_inputs, prefetch_line, release_next
from . import work_list
from .softmax import LOG2_E, NO_PEAK, SMALLEST_TILE, load_queries, running_softmax

PEAK = tl.constexpr(0)
WEIGHT = tl.constexpr(1)
SCALE_FIELDS = tl.constexpr(2)
LEAST_WEIGHT = tl.constexpr(1e-30)  # to divide by, since a query may see none of an item's keys
CACHE_LINE_BITS = tl.constexpr(1024)
KEYS_AHEAD = tl.constexpr(64)  # More measured no faster.

# A kernel can read a global only if it is a constexpr.
CREW_NARROW_START = tl.constexpr(work_list.CREW_NARROW_START)
CREW_WIDE_START = tl.constexpr(work_list.CREW_WIDE_START)
CREW_WIDE_TURN = tl.constexpr(work_list.CREW_WIDE_TURN)
CREW_FIELDS = tl.constexpr(work_list.CREW_FIELDS)
ITEM_ROW = tl.constexpr(work_list.ITEM_ROW)
ITEM_START = tl.constexpr(work_list.ITEM_START)
ITEM_END = tl.constexpr(work_list.ITEM_END)
ITEM_FIRST = tl.constexpr(work_list.ITEM_FIRST)
ITEM_COUNT = tl.constexpr(work_list.ITEM_COUNT)
ITEM_FIELDS = tl.constexpr(work_list.ITEM_FIELDS)
QUERY_TOKEN = tl.constexpr(work_list.QUERY_TOKEN)
QUERY_POSITION = tl.constexpr(work_list.QUERY_POSITION)
QUERY_PARTIAL = tl.constexpr(work_list.QUERY_PARTIAL)
QUERY_FIELDS = tl.constexpr(work_list.QUERY_FIELDS)


@triton.jit(do_not_specialize=["table_width"])
def attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    plan: tl.tensor,
    means: tl.tensor,
    scales: tl.tensor,
    table_width: int,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEADS_PER_KV: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    NARROW_KEYS: tl.constexpr,
    NARROW_QUERIES: tl.constexpr,
    NARROW_STAGES: tl.constexpr,
    WIDE_KEYS: tl.constexpr,
    WIDE_QUERIES: tl.constexpr,
    WIDE_STAGES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Run one crew's items for one KV head. WIDE_QUERIES is 0 if no item can be wide."""
    release_next(EARLY)
    tensors = (q, keys, values, table, plan, means, scales)
    # Heads vary fastest, so that the blocks that read one slot run together.
    crew = plan + tl.program_id(0) // KV_HEADS * CREW_FIELDS
    # fmt: off
    if WIDE_QUERIES:
        wide_turn = tl.load(crew + CREW_WIDE_TURN)
        for turn in range(2):
            if turn == wide_turn:
                _attend_items(
                    tensors, table_width, crew + CREW_WIDE_START, WIDE_KEYS, WIDE_QUERIES,
                    WIDE_STAGES, WINDOW, SOFTCAP, SCALE, KV_HEADS, HEADS_PER_KV, SIZE,
                    PADDED_SIZE, EARLY,
                )
            else:
                _attend_items(
                    tensors, table_width, crew + CREW_NARROW_START, NARROW_KEYS, NARROW_QUERIES,
                    NARROW_STAGES, WINDOW, SOFTCAP, SCALE, KV_HEADS, HEADS_PER_KV, SIZE,
                    PADDED_SIZE, EARLY,
                )
    else:
        _attend_items(
            tensors, table_width, crew + CREW_NARROW_START, NARROW_KEYS, NARROW_QUERIES,
            NARROW_STAGES, WINDOW, SOFTCAP, SCALE, KV_HEADS, HEADS_PER_KV, SIZE, PADDED_SIZE, EARLY,
        )
    # fmt: on
    await_inputs(EARLY)  # Even with no work: the next kernel waits for this one alone.


@triton.jit
def _attend_items(
    tensors: tl.tuple,
    table_width: int,
    bounds: tl.tensor,
    KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
    STAGES: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEADS_PER_KV: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Write the partials of the items from ``bounds[0]`` up to ``bounds[1]``.

    A tile has QUERIES lines, each for one head of one query, and reads KEYS keys at a time.
    """
    q, keys, values, table, plan, means, scales = tensors
    no_position: tl.constexpr = 2**30  # of an unused line, so that it lowers no minimum
    kv_head = tl.program_id(0) % KV_HEADS
    lines = tl.arange(0, QUERIES)
    columns = tl.arange(0, PADDED_SIZE)[None, :]
    head = kv_head * HEADS_PER_KV + lines % HEADS_PER_KV
    in_head = columns < SIZE

    if QUERIES <= SMALLEST_TILE:  # Wide tiles gain nothing by it.
        _prefetch_first_keys(tensors, table_width, bounds, KV_HEADS, SIZE, EARLY)

    # Large heads leave no registers for what the compiler would hoist out of the loop.
    for item in tl.range(
        tl.load(bounds), tl.load(bounds + 1), ITEM_FIELDS, disable_licm=SIZE > 128
    ):
        # Read the item and its queries' records, which need no wait for the kernel ahead.
        row = table + tl.load(plan + item + ITEM_ROW).to(tl.int64) * table_width
        start = tl.load(plan + item + ITEM_START)
        end = tl.load(plan + item + ITEM_END)
        first_query = plan + tl.load(plan + item + ITEM_FIRST)
        query = first_query + lines // HEADS_PER_KV * QUERY_FIELDS
        used = lines // HEADS_PER_KV < tl.load(plan + item + ITEM_COUNT)
        token = tl.load(query + QUERY_TOKEN, used, 0)
        position = tl.load(query + QUERY_POSITION, used, no_position)
        last_seen = tl.minimum(position, end - 1)
        oldest = tl.where(used, position - WINDOW + 1, 0)
        if WINDOW:
            # An advanced plan's items start too early, at cells that may no longer be valid.
            start = tl.maximum(start, tl.min(position) - WINDOW + 1)
        elif SIZE > 256:
            tl.assume(start < end)  # Or ptxas may wait for each matrix instruction in turn.
        partial = tl.load(query + QUERY_PARTIAL, used, 0) * KV_HEADS * HEADS_PER_KV + head
        # Slots are read a block ahead, so that keys never wait for their own addresses.
        slots = tl.load(row + tl.minimum(start + tl.arange(0, KEYS), end - 1))
        seen_by_all = tl.min(last_seen) if QUERIES > SMALLEST_TILE else 0

        await_inputs(EARLY)
        q_cells = q + (token * KV_HEADS * HEADS_PER_KV + head)[:, None] * SIZE + columns
        queries = load_queries(q_cells, used[:, None] & in_head, keys)
        # fmt: off
        total, peak, weight = running_softmax(
            queries, keys, values, row, slots, kv_head, start, end, oldest, last_seen, seen_by_all,
            KEYS, STAGES, WINDOW, SOFTCAP, SCALE, KV_HEADS, SIZE,
        )
        # fmt: on

        mean = total * (1 / tl.maximum(weight, LEAST_WEIGHT))[:, None]
        tl.store(means + partial[:, None] * SIZE + columns, mean, used[:, None] & in_head)
        tl.store(scales + partial * SCALE_FIELDS + PEAK, peak, used)
        tl.store(scales + partial * SCALE_FIELDS + WEIGHT, weight, used)


@triton.jit
def _prefetch_first_keys(
    tensors: tl.tuple,
    table_width: int,
    bounds: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Ask the L2 cache for the start of the first item, so that memory need not wait for RoPE."""
    _, keys, values, table, plan, _, _ = tensors
    item = tl.load(bounds)
    if EARLY and item < tl.load(bounds + 1):
        row = table + tl.load(plan + item + ITEM_ROW).to(tl.int64) * table_width
        thread = tl.arange(0, 256)  # No block has more threads, so none asks twice.
        positions = tl.load(plan + item + ITEM_START) + thread
        wanted = (thread < KEYS_AHEAD) & (positions < tl.load(plan + item + ITEM_END))
        cells = (
            tl.load(row + positions, wanted, 0) * KV_HEADS + tl.program_id(0) % KV_HEADS
        ) * SIZE
        line: tl.constexpr = CACHE_LINE_BITS // keys.dtype.element_ty.primitive_bitwidth
        for column in tl.static_range(0, SIZE, line):
            prefetch_line(keys + cells + column, wanted)
            prefetch_line(values + cells + column, wanted)


@triton.jit(do_not_specialize=["partials_at"])
def merge(
    means: tl.tensor,
    scales: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor | None,
    partials_at: int,
    QUERY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_PARTIALS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    SKIPS_LONE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Join one token's partials, for some heads and columns. Blocks are [partial, head, column].

    SKIPS_LONE says that a token with one partial already has its result.
    """
    release_next(EARLY)
    token = tl.program_id(0)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[None, :, None]
    columns = (tl.program_id(2) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, None, :]
    start = tl.load(plan + partials_at + token)
    end = tl.load(plan + partials_at + token + 1)
    if SKIPS_LONE and end - start == 1:
        if token == 0:  # Some block must wait, since the next kernel waits for this one alone.
            await_inputs(EARLY)
        return

    peak = tl.full((1, BLOCK_HEADS, 1), NO_PEAK, tl.float32)
    weight = tl.zeros((1, BLOCK_HEADS, 1), tl.float32)
    total = tl.zeros((1, BLOCK_HEADS, BLOCK_COLUMNS), tl.float32)
    if sinks is not None:  # A sink is a partial of one score, whose value is zero.
        peak = tl.load(sinks + head, head < QUERY_HEADS, 0) * LOG2_E
        weight += 1

    await_inputs(EARLY)
    for first in range(start, end, BLOCK_PARTIALS):
        partials = (first + tl.arange(0, BLOCK_PARTIALS))[:, None, None]
        at = partials * QUERY_HEADS + head
        used = (partials < end) & (head < QUERY_HEADS)
        mean = tl.load(means + at * SIZE + columns, used & (columns < SIZE), 0)
        peaks = tl.load(scales + at * SCALE_FIELDS + PEAK, used, NO_PEAK)
        weights = tl.load(scales + at * SCALE_FIELDS + WEIGHT, used, 0)

        new_peak = tl.maximum(peak, tl.max(peaks, 0, keep_dims=True))
        shares = weights * tl.exp2(peaks - new_peak)
        shrink = tl.exp2(peak - new_peak)
        weight = weight * shrink + tl.sum(shares, 0, keep_dims=True)
        peak = new_peak
        total = total * shrink + tl.sum(mean.to(tl.float32) * shares, 0, keep_dims=True)

    result = total / tl.where(start < end, weight, 1)  # A graph's padding has no partials.
    cells = out + (token * QUERY_HEADS + head) * SIZE + columns
    tl.store(cells, result, (head < QUERY_HEADS) & (columns < SIZE))
