"""Attention over a work list, in Triton. Shared keys are read once for all the rows that share them.

The list lives on the device and the launches have a fixed size, so one CUDA graph serves any mix of groups,
decoding rows and prompts. Slots are read straight from the rows' table. `tree_plan` lays the list out.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .batch import Batch, Groups, Heads, staged
from .fused import await_inputs, early_launch, release_next
from .tree_plan import Tiling, TreePlanner


@triton.jit(do_not_specialize=["width", "lanes_at"])
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    plan: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    width: int,
    lanes_at: int,
    SCALE: tl.constexpr,
    KV: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    MODE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    release_next(EARLY)
    # Heads vary fastest, so that the blocks that read one slot run together.
    kv_head, lane = tl.program_id(0) % KV, plan + lanes_at + tl.program_id(0) // KV
    at, columns = tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :]
    head, inside = kv_head * GROUP + at % GROUP, columns < SIZE
    for item in range(tl.load(lane), tl.load(lane + 1), 5):
        slots = table + tl.load(plan + item).to(tl.int64) * width
        start, end = tl.load(plan + item + 1), tl.load(plan + item + 2)
        query, used = plan + tl.load(plan + item + 3) + at // GROUP * 3, at // GROUP < tl.load(plan + item + 4)
        token, last_seen = tl.load(query, used, 0), tl.minimum(tl.load(query + 1, used, end), end - 1)
        if MODE & 1:
            ahead = tl.load(slots + tl.minimum(start + tl.arange(0, KEYS), end - 1))
        if MODE & 2:
            seen_by_all = tl.min(last_seen)
        await_inputs(EARLY)
        queries = tl.load(q + (token * KV * GROUP + head)[:, None] * SIZE + columns, used[:, None] & inside, 0)
        # Finite, since a query may see none of an item's keys.
        peak = tl.full((QUERIES,), -1e30, tl.float32)
        weight, total = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, PADDED), tl.float32)
        for first in range(start, end, KEYS):
            positions = first + tl.arange(0, KEYS)
            # Past the end the last key is read again: any other slot might hold a NaN, which no mask stops.
            if MODE & 1:
                slot = ahead
                ahead = tl.load(slots + tl.minimum(positions + KEYS, end - 1))
            else:
                slot = tl.load(slots + tl.minimum(positions, end - 1))
            cells = (slot * KV + kv_head)[:, None] * SIZE + columns
            scores = tl.dot(queries, tl.load(keys + cells, inside, 0).T, input_precision="ieee")
            if MODE & 2:
                if first + KEYS - 1 > seen_by_all:
                    scores = tl.where(positions[None, :] <= last_seen[:, None], scores, float("-inf"))
            else:
                scores = tl.where(positions[None, :] <= last_seen[:, None], scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
            shares, kept = tl.exp2(scores * SCALE - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, weight = new_peak, weight * kept + tl.sum(shares, 1)
            block = tl.load(values + cells, inside, 0)
            total = tl.dot(shares.to(block.dtype), block, total * kept[:, None], input_precision="ieee")
        part = tl.load(query + 2, used, 0) * KV * GROUP + head
        tl.store(sums + part[:, None] * SIZE + columns, total, used[:, None] & inside)
        tl.store(scales + part * 2, peak, used)
        tl.store(scales + part * 2 + 1, weight, used)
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


def choose_tilings(heads: Heads, device: torch.device) -> tuple[Tiling, Tiling]:
    """Narrow and wide. Measured on an H100; other GPUs get tiles that fit their smaller shared memory."""
    properties, group = torch.cuda.get_device_properties(device), heads.query // heads.kv

    def tiling(queries: int, keys: int, blocks_each: int, warps: int, stages: int) -> Tiling:
        lanes = max(properties.multi_processor_count * blocks_each // heads.kv, 1)
        return Tiling(max(queries // group, 1), keys, lanes, warps, stages)

    if properties.major in (9, 10) and heads.size <= 128:
        return tiling(16, 64, 3, 4, 3), tiling(128, 64, 1, 8, 5)
    return tiling(16, 32, 2, 4, 3), tiling(64, 32, 1, 4, 3)


class TreeAttention:
    modes = (0, 2)
    merges = ((16, 1, 4), (4, 4, 4))

    def __init__(self, heads: Heads, planner: TreePlanner, table: Tensor) -> None:
        self._heads, self._planner, self._table = heads, planner, table
        self._plan = table.new_zeros(planner.most_ints)
        # A part is the weighted sum of some values, with the largest score and the total weight among them.
        self._sums = table.new_empty(planner.most_parts, heads.query, heads.size, dtype=torch.float32)
        self._scales = self._sums.new_empty(planner.most_parts, heads.query, 2)

    def plan(self, batch: Batch, groups: Groups, tokens: int) -> None:
        plan = self._planner.plan(batch, groups, tokens)
        self._plan[: len(plan)].copy_(staged(plan, self._plan.device), non_blocking=True)

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
        (query_heads, kv_heads, size), planner, early = self._heads, self._planner, early_launch(q.device)
        group, padded = query_heads // kv_heads, max(triton.next_power_of_2(size), 16)
        tensors = (q, keys, values, self._table, self._plan, self._sums, self._scales, self._table.stride(0))
        shape = (math.log2(math.e) / math.sqrt(size), kv_heads, group, size, padded)
        launches = [(planner.wide, planner.wide_at, self.modes[1])] * (len(q) > planner.narrow.tokens) + [
            (planner.narrow, 0, self.modes[0])
        ]
        for tiling, lanes_at, mode in launches:
            tile = (max(triton.next_power_of_2(tiling.tokens * group), 16), tiling.keys, mode)
            _attend[(tiling.lanes * kv_heads,)](
                *tensors, lanes_at, *shape, *tile, num_warps=tiling.warps, num_stages=tiling.stages, **early
            )
        # Few tokens are each cut into many parts.
        parts, heads, warps = self.merges[len(q) > 16]
        _merge[(len(q), triton.cdiv(query_heads, heads))](
            self._sums,
            self._scales,
            self._plan,
            out,
            planner.parts_at,
            query_heads,
            size,
            padded,
            parts,
            heads,
            num_warps=warps,
            **early,
        )
