"""Attention over a work list, in Triton. Shared keys are read once for all the rows that share them.

The list lives on the device and the launches have a fixed size, so one CUDA graph serves any mix of groups,
decoding rows and prompts. Slots are read straight from the rows' table. `tree_plan` lays the list out.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arrays import staged
from ..fused import await_inputs, dot_side, early_launch, release_next
from .interface import PLAIN, Groups, Heads, Spans, Variant
from .tree_plan import ITEM_FIELDS, LANE_FIELDS, QUERY_FIELDS, Tiling, TreePlanner

LOG2_E = tl.constexpr(math.log2(math.e))
LANE, ITEM, QUERY = map(tl.constexpr, (LANE_FIELDS, ITEM_FIELDS, QUERY_FIELDS))


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _attend_items(
    tensors: tl.tuple,
    width: int,
    bounds: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KV: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    q, keys, values, table, plan, sums, scales = tensors
    kv_head, at, columns = tl.program_id(0) % KV, tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :]
    scale: tl.constexpr = LOG2_E * (SOFTCAP if SOFTCAP > 0 else SIZE**-0.5)
    head, inside = kv_head * GROUP + at % GROUP, columns < SIZE
    for item in range(tl.load(bounds), tl.load(bounds + 1), ITEM):
        row = table + tl.load(plan + item).to(tl.int64) * width
        start, end = tl.load(plan + item + 1), tl.load(plan + item + 2)
        query, used = plan + tl.load(plan + item + 3) + at // GROUP * QUERY, at // GROUP < tl.load(plan + item + 4)
        token, position = tl.load(query, used, 0), tl.load(query + 1, used, 2**30)
        last_seen = tl.minimum(position, end - 1)
        if WINDOW:
            start = tl.maximum(start, tl.min(position) - WINDOW + 1)
        part = tl.load(query + 2, used, 0) * KV * GROUP + head
        # Slots are read a block ahead, so that keys never wait for their own addresses.
        slots = tl.load(row + tl.minimum(start + tl.arange(0, KEYS), end - 1))
        seen_by_all = tl.min(last_seen) if QUERIES > 16 else 0
        await_inputs(EARLY)
        queries = tl.load(q + (token * KV * GROUP + head)[:, None] * SIZE + columns, used[:, None] & inside, 0)
        if keys.dtype.element_ty.is_fp8() and queries.dtype == tl.bfloat16:
            queries = queries.to(tl.float16)  # which float8 becomes in one instruction
        peak = tl.full((QUERIES,), -1e30, tl.float32)  # finite, since a query may see none of an item's keys
        weight, total = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, PADDED), tl.float32)
        for first in range(start, end, KEYS):
            positions, cells = first + tl.arange(0, KEYS), (slots * KV + kv_head)[:, None] * SIZE + columns
            # Past the end the last key stands in. Any other slot might hold a NaN, which no mask stops.
            slots = tl.load(row + tl.minimum(positions + KEYS, end - 1))
            live = inside if QUERIES > 16 else inside & (positions[:, None] < end)
            scores = tl.dot(queries, tl.load(keys + cells, live, 0.0).to(queries.dtype).T, input_precision="ieee")
            block = tl.load(values + cells, live, 0.0).to(queries.dtype)
            if SOFTCAP > 0:
                scores = _tanh(scores * (SIZE**-0.5 / SOFTCAP))
            if WINDOW:
                scores = tl.where(positions[None, :] > position[:, None] - WINDOW, scores, float("-inf"))
            if QUERIES <= 16 or first + KEYS - 1 > seen_by_all:
                scores = tl.where(positions[None, :] <= last_seen[:, None], scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
            shares, kept = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, weight = new_peak, weight * kept + tl.sum(shares, 1)
            total = tl.dot(shares.to(block.dtype), block, total * kept[:, None], input_precision="ieee")
        tl.store(sums + part[:, None] * SIZE + columns, total, used[:, None] & inside)
        tl.store(scales + part * 2, peak, used)
        tl.store(scales + part * 2 + 1, weight, used)


@triton.jit(do_not_specialize=["width"])
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    plan: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    width: int,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KV: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    KEYS: tl.constexpr,
    NARROW: tl.constexpr,
    WIDE_KEYS: tl.constexpr,
    WIDE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    release_next(EARLY)
    # Heads vary fastest, so that the blocks that read one slot run together.
    tensors, lane = (q, keys, values, table, plan, sums, scales), plan + tl.program_id(0) // KV * LANE
    if WIDE:
        wide_turn = tl.load(lane + 4)
        for turn in range(2):
            if turn == wide_turn:
                _attend_items(
                    tensors, width, lane + 2, WINDOW, SOFTCAP, KV, GROUP, SIZE, PADDED, WIDE_KEYS, WIDE, EARLY
                )
            else:
                _attend_items(tensors, width, lane, WINDOW, SOFTCAP, KV, GROUP, SIZE, PADDED, KEYS, NARROW, EARLY)
    else:
        _attend_items(tensors, width, lane, WINDOW, SOFTCAP, KV, GROUP, SIZE, PADDED, KEYS, NARROW, EARLY)
    await_inputs(EARLY)  # Even with no work: the next kernel waits for this one alone.


@triton.jit(do_not_specialize=["parts_at"])
def _merge(
    sums: tl.tensor,
    scales: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,
    parts_at: int,
    Q: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    release_next(EARLY)
    token = tl.program_id(0)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[None, :, None]
    columns = tl.arange(0, PADDED)[None, None, :]
    start, end = tl.load(plan + parts_at + token), tl.load(plan + parts_at + token + 1)
    peak = tl.full((1, HEADS, 1), -1e30, tl.float32)
    weight, total = tl.zeros((1, HEADS, 1), tl.float32), tl.zeros((1, HEADS, PADDED), tl.float32)
    await_inputs(EARLY)
    for first in range(start, end, PARTS):
        parts = (first + tl.arange(0, PARTS))[:, None, None]
        at, used = parts * Q + head, (parts < end) & (head < Q)
        block = tl.load(sums + at * SIZE + columns, used & (columns < SIZE), 0)
        peaks, weights = tl.load(scales + at * 2, used, -1e30), tl.load(scales + at * 2 + 1, used, 0)
        new_peak = tl.maximum(peak, tl.max(peaks, 0, keep_dims=True))
        shares, kept = tl.exp2(peaks - new_peak), tl.exp2(peak - new_peak)
        weight = weight * kept + tl.sum(weights * shares, 0, keep_dims=True)
        peak, total = new_peak, total * kept + tl.sum(block * shares, 0, keep_dims=True)
    result = total / tl.where(start < end, weight, 1)  # A graph's padding has no parts.
    tl.store(out + (token * Q + head) * SIZE + columns, result, (head < Q) & (columns < SIZE))


def choose_tiling(heads: Heads, kv_itemsize: int, device: torch.device) -> Tiling:
    """Two blocks to a multiprocessor. Measured on an H100; other GPUs have less shared memory for keys."""
    properties, group = torch.cuda.get_device_properties(device), heads.query // heads.kv
    keys = (128 if properties.major in (9, 10) else 64) // kv_itemsize // (2 if heads.size > 128 else 1)
    return Tiling(
        max(16 // group, 1), max(64 // group, 1), keys, max(2 * properties.multi_processor_count // heads.kv, 1)
    )


class TreeAttention:
    plan_reads_table = False

    def __init__(self, heads: Heads, planner: TreePlanner, table: Tensor) -> None:
        self._heads, self._planner, self._table = heads, planner, table
        self._plan = table.new_zeros(planner.most_ints)
        # A part is the weighted sum of some values, with the largest score and the total weight among them.
        self._sums = table.new_empty(planner.most_parts, heads.query, heads.size, dtype=torch.float32)
        self._scales = self._sums.new_empty(planner.most_parts, heads.query, 2)

    def plan(self, batch: Spans, groups: Groups, tokens: int) -> None:
        plan = self._planner.plan(batch, groups, tokens)
        self._plan[: len(plan)].copy_(staged(plan, self._plan.device), non_blocking=True)

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, variant: Variant = PLAIN) -> None:
        (query_heads, kv_heads, size), tiling, early = self._heads, self._planner.tiling, early_launch(q.device)
        group, padded = query_heads // kv_heads, dot_side(size)
        tensors = (q, keys, values, self._table, self._plan, self._sums, self._scales, self._table.stride(0))
        shape = (*variant, kv_heads, group, size, padded, tiling.keys)
        wide = dot_side(tiling.wide * group) if len(q) > tiling.narrow else 0
        tiles = (dot_side(tiling.narrow * group), tiling.keys // 2 if keys.itemsize == 1 else tiling.keys, wide)
        _attend[(tiling.lanes * kv_heads,)](*tensors, *shape, *tiles, num_warps=4, num_stages=3, **early)
        parts, heads = (16, 1) if len(q) <= 16 else (4, 4)  # Few tokens are each cut into many parts.
        buffers = (self._sums, self._scales, self._plan, out, self._planner.parts_at)
        _merge[(len(q), -(-query_heads // heads))](
            *buffers, query_heads, size, padded, parts, heads, num_warps=1, **early
        )
