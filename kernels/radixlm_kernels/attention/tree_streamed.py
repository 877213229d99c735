"""Tree attention on Hopper for heads of 128 in 16 bits, whose list `tree_streamed.cu` runs."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..hopper.program import Program, constants
from ..hopper.wgmma import TYPE_NAMES, wgmma_function
from ..launch import HOPPER
from ..linear.vector import FEW_TOKENS
from .interface import PLAIN, Groups, Heads, Spans, Variant
from .tiles import Tile, TreeTiles, tree_tiles
from .tree import TreeAttention

HEAD_SIZE = 128
KEYS = 64
STAGES = 6
STAGE_BYTES = 2 * KEYS * HEAD_SIZE * 2 + 16  # keys and values, and two barriers
REGISTERS = 160
# For the planner, which reads neither the stages nor the warps.
TILES = TreeTiles(Tile(64, KEYS, STAGES), Tile(128, KEYS, STAGES), warps=8, blocks=1, wide_cost=1.6)


class _Job(NamedTuple):
    """The struct of that name in the kernel."""

    q: Tensor
    keys: Tensor
    values: Tensor
    table: Tensor
    plan: Tensor
    partial_bounds: Tensor
    means: Tensor
    scales: Tensor
    out: Tensor | None
    table_width: int
    scale: float


class StreamedTreeAttention(TreeAttention):
    """Its plan and its merge are those of any tree attention.

    Triton keeps the steps of one or two tokens. Their products need the L1 cache, which this
    kernel's ring would take.
    """

    def __init__(
        self, heads: Heads, dtype: torch.dtype, table: Tensor, most_tokens: int, window: int = 0
    ) -> None:
        super().__init__(heads, dtype, TILES, table, most_tokens, window)
        few_tiles = tree_tiles(HEAD_SIZE, fp8=False, major=HOPPER)
        self._few = TreeAttention(heads, dtype, few_tiles, table, FEW_TOKENS, window)

    @staticmethod
    def suits(heads: Heads, fp8: bool, major: int) -> bool:
        is_narrow = heads.per_kv <= TILES.narrow.lines
        return major == HOPPER and heads.size == HEAD_SIZE and is_narrow and not fp8

    def plan(self, spans: Spans, groups: Groups, tokens: int) -> None:
        if tokens <= FEW_TOKENS:
            self._few.plan(spans, groups, tokens)
        else:
            super().plan(spans, groups, tokens)

    def __call__(
        self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, variant: Variant = PLAIN
    ) -> None:
        if len(q) <= FEW_TOKENS:
            self._few(q, keys, values, out, variant)
            return
        assert out.is_contiguous() and out.dtype == q.dtype
        writes_results = variant.sinks is None  # Only the merge adds a sink.
        job = _Job(
            q=q,
            keys=keys,
            values=values,
            table=self._table,
            plan=self._plan,
            partial_bounds=self._plan[self._planner.partials_at :],
            means=self._means,
            scales=self._scales,
            out=out if writes_results else None,
            table_width=self._table.stride(0),
            scale=float(variant.scale_for(HEAD_SIZE)),
        )
        program = _program(self._heads, q.dtype, variant.window, variant.softcap)
        program.launch(self._planner.tiling.crews * self._heads.kv, job)
        self._merge(out, variant, skips_lone=writes_results)


@cache
def _program(heads: Heads, dtype: torch.dtype, window: int, softcap: float) -> Program:
    preamble = constants(
        KV_HEADS=heads.kv,
        HEADS_PER_KV=heads.per_kv,
        WINDOW=window,
        SOFTCAP=str(softcap),
        STAGES=STAGES,
        FLOAT16=f'"{TYPE_NAMES[dtype]}"',
    )
    preamble += wgmma_function("score", KEYS, dtype, from_registers=True)
    preamble += wgmma_function("weigh", HEAD_SIZE, dtype, from_registers=True, transposed=True)
    return Program(
        "attention/tree_streamed.cu",
        preamble,
        groups=2,
        registers=REGISTERS,
        shared_bytes=STAGES * STAGE_BYTES,
        widest_product=HEAD_SIZE,
    )
