"""Tree attention's two Triton kernels: `attend` runs the work list, and `merge` joins its partials.

A partial is a softmax that is not yet divided. ``sums[partial, head]`` holds the weighted sum of
some values, and ``scales[partial, head]`` the largest score (the peak) and the total weight among
them. Scores are in base 2.
"""

import math

import triton
import triton.language as tl

from ..launch import await_inputs, release_next
from . import work_list

LOG2_E = tl.constexpr(math.log2(math.e))
PEAK = tl.constexpr(0)
WEIGHT = tl.constexpr(1)
SCALE_FIELDS = tl.constexpr(2)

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
    sums: tl.tensor,
    scales: tl.tensor,
    table_width: int,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEADS_PER_KV: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    NARROW_KEYS: tl.constexpr,
    NARROW_QUERIES: tl.constexpr,
    WIDE_KEYS: tl.constexpr,
    WIDE_QUERIES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Run one crew's items for one KV head. WIDE_QUERIES is 0 if no item can be wide."""
    release_next(EARLY)
    tensors = (q, keys, values, table, plan, sums, scales)
    # Heads vary fastest, so that the blocks that read one slot run together.
    crew = plan + tl.program_id(0) // KV_HEADS * CREW_FIELDS
    # fmt: off
    if WIDE_QUERIES:
        wide_turn = tl.load(crew + CREW_WIDE_TURN)
        for turn in range(2):
            if turn == wide_turn:
                _attend_items(
                    tensors, table_width, crew + CREW_WIDE_START, WIDE_KEYS, WIDE_QUERIES,
                    WINDOW, SOFTCAP, KV_HEADS, HEADS_PER_KV, SIZE, PADDED_SIZE, EARLY,
                )
            else:
                _attend_items(
                    tensors, table_width, crew + CREW_NARROW_START, NARROW_KEYS, NARROW_QUERIES,
                    WINDOW, SOFTCAP, KV_HEADS, HEADS_PER_KV, SIZE, PADDED_SIZE, EARLY,
                )
    else:
        _attend_items(
            tensors, table_width, crew + CREW_NARROW_START, NARROW_KEYS, NARROW_QUERIES,
            WINDOW, SOFTCAP, KV_HEADS, HEADS_PER_KV, SIZE, PADDED_SIZE, EARLY,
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
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEADS_PER_KV: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Write the partials of the items from ``bounds[0]`` up to ``bounds[1]``.

    A tile has QUERIES lines, each for one head of one query, and reads KEYS keys at a time.
    """
    q, keys, values, table, plan, sums, scales = tensors
    # The smallest tile masks every block of keys. A larger one is bound by arithmetic too, so it
    # masks only the blocks that some of its queries do not see whole.
    is_large: tl.constexpr = QUERIES > 16
    no_position: tl.constexpr = 2**30  # of an unused line, so that it lowers no minimum
    no_peak: tl.constexpr = -1e30  # finite, since a query may see none of an item's keys
    scale: tl.constexpr = LOG2_E * (SOFTCAP if SOFTCAP > 0 else SIZE**-0.5)
    kv_head = tl.program_id(0) % KV_HEADS
    lines = tl.arange(0, QUERIES)
    columns = tl.arange(0, PADDED_SIZE)[None, :]
    head = kv_head * HEADS_PER_KV + lines % HEADS_PER_KV
    in_head = columns < SIZE

    for item in range(tl.load(bounds), tl.load(bounds + 1), ITEM_FIELDS):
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
        if WINDOW:
            start = tl.maximum(start, tl.min(position) - WINDOW + 1)
        partial = tl.load(query + QUERY_PARTIAL, used, 0) * KV_HEADS * HEADS_PER_KV + head
        # Slots are read a block ahead, so that keys never wait for their own addresses.
        slots = tl.load(row + tl.minimum(start + tl.arange(0, KEYS), end - 1))
        seen_by_all = tl.min(last_seen) if is_large else 0

        await_inputs(EARLY)
        q_cells = q + (token * KV_HEADS * HEADS_PER_KV + head)[:, None] * SIZE + columns
        queries = tl.load(q_cells, used[:, None] & in_head, 0)
        if keys.dtype.element_ty.is_fp8() and queries.dtype == tl.bfloat16:
            queries = queries.to(tl.float16)  # which float8 becomes in one instruction

        peak = tl.full((QUERIES,), no_peak, tl.float32)
        weight = tl.zeros((QUERIES,), tl.float32)
        total = tl.zeros((QUERIES, PADDED_SIZE), tl.float32)
        for first in range(start, end, KEYS):
            # Score a block of keys.
            key_positions = first + tl.arange(0, KEYS)
            cells = (slots * KV_HEADS + kv_head)[:, None] * SIZE + columns
            # Past the end the last key stands in. Any other slot might hold a NaN, which no mask
            # stops.
            slots = tl.load(row + tl.minimum(key_positions + KEYS, end - 1))
            wanted = in_head if is_large else in_head & (key_positions[:, None] < end)
            key_block = tl.load(keys + cells, wanted, 0.0).to(queries.dtype)
            scores = tl.dot(queries, key_block.T, input_precision="ieee")
            value_block = tl.load(values + cells, wanted, 0.0).to(queries.dtype)
            if SOFTCAP > 0:
                scores = _tanh(scores * (SIZE**-0.5 / SOFTCAP))

            # Hide the keys that a query may not see.
            if WINDOW:
                in_window = key_positions[None, :] > position[:, None] - WINDOW
                scores = tl.where(in_window, scores, float("-inf"))
            if not is_large or first + KEYS - 1 > seen_by_all:
                is_seen = key_positions[None, :] <= last_seen[:, None]
                scores = tl.where(is_seen, scores, float("-inf"))

            # Add the block to the running softmax, whose earlier terms shrink to the new peak.
            new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
            shares = tl.exp2(scores * scale - new_peak[:, None])
            shrink = tl.exp2(peak - new_peak)
            peak = new_peak
            weight = weight * shrink + tl.sum(shares, 1)
            shares = shares.to(value_block.dtype)
            total = tl.dot(shares, value_block, total * shrink[:, None], input_precision="ieee")

        tl.store(sums + partial[:, None] * SIZE + columns, total, used[:, None] & in_head)
        tl.store(scales + partial * SCALE_FIELDS + PEAK, peak, used)
        tl.store(scales + partial * SCALE_FIELDS + WEIGHT, weight, used)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit(do_not_specialize=["partials_at"])
def merge(
    sums: tl.tensor,
    scales: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,
    partials_at: int,
    QUERY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    BLOCK_PARTIALS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Join one token's partials, for some of its heads. Blocks are [partial, head, column]."""
    release_next(EARLY)
    no_peak: tl.constexpr = -1e30
    token = tl.program_id(0)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[None, :, None]
    columns = tl.arange(0, PADDED_SIZE)[None, None, :]
    start = tl.load(plan + partials_at + token)
    end = tl.load(plan + partials_at + token + 1)
    peak = tl.full((1, BLOCK_HEADS, 1), no_peak, tl.float32)
    weight = tl.zeros((1, BLOCK_HEADS, 1), tl.float32)
    total = tl.zeros((1, BLOCK_HEADS, PADDED_SIZE), tl.float32)

    await_inputs(EARLY)
    for first in range(start, end, BLOCK_PARTIALS):
        partials = (first + tl.arange(0, BLOCK_PARTIALS))[:, None, None]
        at = partials * QUERY_HEADS + head
        used = (partials < end) & (head < QUERY_HEADS)
        totals = tl.load(sums + at * SIZE + columns, used & (columns < SIZE), 0)
        peaks = tl.load(scales + at * SCALE_FIELDS + PEAK, used, no_peak)
        weights = tl.load(scales + at * SCALE_FIELDS + WEIGHT, used, 0)

        new_peak = tl.maximum(peak, tl.max(peaks, 0, keep_dims=True))
        shares = tl.exp2(peaks - new_peak)
        shrink = tl.exp2(peak - new_peak)
        weight = weight * shrink + tl.sum(weights * shares, 0, keep_dims=True)
        peak = new_peak
        total = total * shrink + tl.sum(totals * shares, 0, keep_dims=True)

    result = total / tl.where(start < end, weight, 1)  # A graph's padding has no partials.
    cells = out + (token * QUERY_HEADS + head) * SIZE + columns
    tl.store(cells, result, (head < QUERY_HEADS) & (columns < SIZE))
