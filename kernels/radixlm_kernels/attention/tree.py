"""Attention over a work list, in Triton. Shared keys are read once for all the rows that have them.

The list lives on the device and the launches have a fixed size, so one CUDA graph serves any mix
of groups, decoding rows and prompts. Slots are read straight from the rows' table. `tree_plan`
makes the list, and `tree_kernels` runs it. On Hopper `tree_streamed` does, for the commonest heads.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..arrays import ceil_div, staged
from ..launch import dot_side, early_launch, multiprocessors
from ..linear.vector import FEW_TOKENS
from .interface import PLAIN, Groups, Heads, Spans, Variant
from .tiles import TreeTiles
from .tree_kernels import attend, merge
from .tree_plan import TreePlanner
from .work_list import Tiling


class _MergeBlock(NamedTuple):
    """What one warp of `merge` reads at a time."""

    partials: int
    heads: int
    columns: int


SMALL_STEP_TOKENS = 16  # In a step of no more, each token is cut into many partials.
SMALL_STEP_BLOCK = _MergeBlock(partials=16, heads=1, columns=64)
MERGE_BLOCK = _MergeBlock(partials=4, heads=4, columns=128)


class TreeAttention:
    """Holds the work list and the partials on the device, and launches the two kernels."""

    plan_reads_table = False

    def __init__(
        self,
        heads: Heads,
        dtype: torch.dtype,
        tiles: TreeTiles,
        table: Tensor,
        most_tokens: int,
        window: int = 0,
    ) -> None:
        self._heads = heads
        self._tiles = tiles
        self._table = table
        tiling = Tiling(
            narrow=tiles.narrow.tokens(heads),
            wide=tiles.wide.tokens(heads),
            keys=tiles.narrow.keys,
            crews=max(tiles.blocks * multiprocessors(table.device) // heads.kv, 1),
            wide_cost=tiles.wide_cost,
        )
        planner = TreePlanner(tiling, most_tokens, window)
        self._planner = planner
        self._plan = table.new_zeros(planner.most_ints)
        partials = planner.most_partials
        self._means = table.new_empty(partials, heads.query, heads.size, dtype=dtype)
        # A peak and a weight.
        self._scales = table.new_empty(partials, heads.query, 2, dtype=torch.float32)

    def plan(self, spans: Spans, groups: Groups, tokens: int) -> None:
        plan = self._planner.plan(spans, groups, tokens)
        self._plan[: len(plan)].copy_(staged(plan, self._plan.device), non_blocking=True)

    def __call__(
        self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, variant: Variant = PLAIN
    ) -> None:
        self._attend(q, keys, values, variant)
        self._merge(out, variant, skips_lone=False)

    def _attend(self, q: Tensor, keys: Tensor, values: Tensor, variant: Variant) -> None:
        heads = self._heads
        tiling = self._planner.tiling
        tokens = len(q)
        tiles = self._tiles
        narrow = tiles.narrow
        wide = tiles.wide
        if tokens <= FEW_TOKENS and tiles.few_stages:
            narrow = narrow._replace(stages=tiles.few_stages)

        attend[(tiling.crews * heads.kv,)](
            q,
            keys,
            values,
            self._table,
            self._plan,
            self._means,
            self._scales,
            table_width=self._table.stride(0),
            WINDOW=variant.window,
            SOFTCAP=variant.softcap,
            SCALE=variant.scale_for(heads.size),
            KV_HEADS=heads.kv,
            HEADS_PER_KV=heads.per_kv,
            SIZE=heads.size,
            PADDED_SIZE=dot_side(heads.size),
            NARROW_KEYS=narrow.keys,
            NARROW_QUERIES=dot_side(tiling.narrow * heads.per_kv),
            NARROW_STAGES=narrow.stages,
            WIDE_KEYS=wide.keys,
            WIDE_QUERIES=dot_side(tiling.wide * heads.per_kv) if tokens > tiling.narrow else 0,
            WIDE_STAGES=wide.stages,
            num_warps=tiles.warps,
            **early_launch(q.device),
        )

    def _merge(self, out: Tensor, variant: Variant, skips_lone: bool) -> None:
        heads = self._heads
        tokens = len(out)
        block = SMALL_STEP_BLOCK if tokens <= SMALL_STEP_TOKENS else MERGE_BLOCK
        columns = min(block.columns, dot_side(heads.size))
        merge[(tokens, ceil_div(heads.query, block.heads), ceil_div(heads.size, columns))](
            self._means,
            self._scales,
            self._plan,
            out,
            variant.sinks,
            partials_at=self._planner.partials_at,
            QUERY_HEADS=heads.query,
            SIZE=heads.size,
            BLOCK_PARTIALS=block.partials,
            BLOCK_HEADS=block.heads,
            BLOCK_COLUMNS=columns,
            SKIPS_LONE=skips_lone,
            num_warps=1,
            **early_launch(out.device),
        )
