"""Attention over a work list, in Triton. Shared keys are read once for all the rows that have them.

The list lives on the device and the launches have a fixed size, so one CUDA graph serves any mix
of groups, decoding rows and prompts. Slots are read straight from the rows' table. `tree_plan`
makes the list, and `tree_kernels` runs it.
"""

import torch
from torch import Tensor

from ..arrays import ceil_div, staged
from ..launch import dot_side, early_launch
from .interface import PLAIN, Groups, Heads, Spans, Variant
from .tree_kernels import attend, merge
from .tree_plan import TreePlanner
from .work_list import Tiling

# A tile has a line for each of its tokens' query heads that read one KV head.
NARROW_LINES = 16
WIDE_LINES = 64
BLOCKS_PER_MULTIPROCESSOR = 2
SMALL_STEP_TOKENS = 16  # In a step of no more, each token is cut into many partials.


def choose_tiling(heads: Heads, kv_itemsize: int, device: torch.device) -> Tiling:
    """The tiles for a model on a GPU, as measured on an H100."""
    properties = torch.cuda.get_device_properties(device)
    # Other GPUs than Hopper and its successor have less shared memory for keys.
    keys = (128 if properties.major in (9, 10) else 64) // kv_itemsize
    if heads.size > 128:
        keys //= 2
    heads_per_kv = heads.query // heads.kv
    blocks = BLOCKS_PER_MULTIPROCESSOR * properties.multi_processor_count
    return Tiling(
        narrow=max(NARROW_LINES // heads_per_kv, 1),
        wide=max(WIDE_LINES // heads_per_kv, 1),
        keys=keys,
        crews=max(blocks // heads.kv, 1),
    )


class TreeAttention:
    """Holds the work list and the partials on the device, and launches the two kernels."""

    plan_reads_table = False

    def __init__(self, heads: Heads, planner: TreePlanner, table: Tensor) -> None:
        self._heads = heads
        self._planner = planner
        self._table = table
        self._plan = table.new_zeros(planner.most_ints)
        partials = planner.most_partials
        self._sums = table.new_empty(partials, heads.query, heads.size, dtype=torch.float32)
        self._scales = self._sums.new_empty(partials, heads.query, 2)  # a peak and a weight

    def plan(self, spans: Spans, groups: Groups, tokens: int) -> None:
        plan = self._planner.plan(spans, groups, tokens)
        self._plan[: len(plan)].copy_(staged(plan, self._plan.device), non_blocking=True)

    def __call__(
        self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, variant: Variant = PLAIN
    ) -> None:
        heads = self._heads
        tiling = self._planner.tiling
        tokens = len(q)
        heads_per_kv = heads.query // heads.kv
        padded_size = dot_side(heads.size)
        early = early_launch(q.device)

        attend[(tiling.crews * heads.kv,)](
            q,
            keys,
            values,
            self._table,
            self._plan,
            self._sums,
            self._scales,
            table_width=self._table.stride(0),
            WINDOW=variant.window,
            SOFTCAP=variant.softcap,
            KV_HEADS=heads.kv,
            HEADS_PER_KV=heads_per_kv,
            SIZE=heads.size,
            PADDED_SIZE=padded_size,
            NARROW_KEYS=tiling.keys,
            NARROW_QUERIES=dot_side(tiling.narrow * heads_per_kv),
            WIDE_KEYS=tiling.keys // 2 if keys.itemsize == 1 else tiling.keys,
            WIDE_QUERIES=dot_side(tiling.wide * heads_per_kv) if tokens > tiling.narrow else 0,
            num_warps=4,
            num_stages=3,
            **early,
        )

        block_partials = 16 if tokens <= SMALL_STEP_TOKENS else 4
        block_heads = 1 if tokens <= SMALL_STEP_TOKENS else 4
        merge[(tokens, ceil_div(heads.query, block_heads))](
            self._sums,
            self._scales,
            self._plan,
            out,
            partials_at=self._planner.partials_at,
            QUERY_HEADS=heads.query,
            SIZE=heads.size,
            PADDED_SIZE=padded_size,
            BLOCK_PARTIALS=block_partials,
            BLOCK_HEADS=block_heads,
            num_warps=1,
            **early,
        )
