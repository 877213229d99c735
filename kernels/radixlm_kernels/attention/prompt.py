"""Attention for long spans in Triton, where FlashInfer does not take them.

A block takes one tile of a span over all the keys that it sees, and writes the result itself.
Unlike tree attention's crews, blocks that run together have neighbouring tiles, and so find each
other's keys in the L2 cache.
"""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from ..arrays import ceil_div, offsets, ranges, upload
from ..launch import dot_side, multiprocessors
from .interface import PLAIN, Groups, Heads, Spans, Variant
from .softmax import LOG2_E, load_queries, running_softmax
from .tiles import PromptTiles

FEWEST_BLOCKS = 2  # for each multiprocessor

TILE_ROW = tl.constexpr(0)
TILE_TOKEN = tl.constexpr(1)  # the index of its first token among the step's
TILE_START = tl.constexpr(2)  # the position of that token
TILE_END = tl.constexpr(3)
TILE_FIELDS = tl.constexpr(4)


class PromptAttention:
    """Launches a block for each tile and KV head, so no graph can hold it."""

    plan_reads_table = False

    def __init__(self, heads: Heads, tiles: PromptTiles, table: Tensor) -> None:
        self._heads = heads
        self._tiles = tiles
        self._table = table
        self._tile_tokens = tiles.tile.tokens(heads)
        self._plan = table.new_empty(0)
        # Fewer tokens would leave much of the GPU idle, since no tile's keys are split.
        fewest_tiles = FEWEST_BLOCKS * multiprocessors(table.device) // heads.kv
        self.fewest_tokens = fewest_tiles * self._tile_tokens

    def plan(self, spans: Spans, groups: Groups, tokens: int) -> None:
        lengths = spans.ends - spans.starts
        counts = ceil_div(lengths, self._tile_tokens)
        tokens_before = ranges(np.zeros_like(counts), counts) * self._tile_tokens
        first_tokens = offsets(lengths)[:-1].repeat(counts) + tokens_before
        starts = spans.starts.repeat(counts) + tokens_before
        ends = np.minimum(starts + self._tile_tokens, spans.ends.repeat(counts))
        tiles = np.stack([spans.rows.repeat(counts), first_tokens, starts, ends], axis=1)
        # A span's last tiles have the most keys. They go first, so that all blocks end together.
        self._plan = upload(tiles[::-1].copy(), self._table.device)

    def __call__(
        self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, variant: Variant = PLAIN
    ) -> None:
        heads = self._heads
        tile, warps = self._tiles
        attend_prompts[(len(self._plan), heads.kv)](
            q,
            keys,
            values,
            self._table,
            self._plan,
            out,
            variant.sinks,
            table_width=self._table.stride(0),
            WINDOW=variant.window,
            SOFTCAP=variant.softcap,
            SCALE=variant.scale_for(heads.size),
            KV_HEADS=heads.kv,
            HEADS_PER_KV=heads.per_kv,
            SIZE=heads.size,
            PADDED_SIZE=dot_side(heads.size),
            KEYS=tile.keys,
            QUERIES=dot_side(self._tile_tokens * heads.per_kv),
            STAGES=tile.stages,
            num_warps=warps,
        )


@triton.jit(do_not_specialize=["table_width"])
def attend_prompts(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor | None,
    table_width: int,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEADS_PER_KV: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Attend for one tile and one KV head."""
    tile = plan + tl.program_id(0) * TILE_FIELDS
    kv_head = tl.program_id(1)
    row = table + tl.load(tile + TILE_ROW).to(tl.int64) * table_width
    first_position = tl.load(tile + TILE_START)
    end = tl.load(tile + TILE_END)
    start = tl.maximum(first_position - WINDOW + 1, 0) if WINDOW else 0
    tl.assume(start < end)  # Or ptxas may wait for each matrix instruction before the next.
    slots = tl.load(row + tl.minimum(start + tl.arange(0, KEYS), end - 1))

    lines = tl.arange(0, QUERIES)
    columns = tl.arange(0, PADDED_SIZE)[None, :]
    head = kv_head * HEADS_PER_KV + lines % HEADS_PER_KV
    token = tl.load(tile + TILE_TOKEN) + lines // HEADS_PER_KV
    position = first_position + lines // HEADS_PER_KV
    cells = (token * KV_HEADS * HEADS_PER_KV + head)[:, None] * SIZE + columns
    used = (position < end)[:, None] & (columns < SIZE)
    queries = load_queries(q + cells, used, keys)
    last_seen = tl.minimum(position, end - 1)
    oldest = last_seen - WINDOW + 1
    # fmt: off
    total, peak, weight = running_softmax(
        queries, keys, values, row, slots, kv_head, start, end, oldest, last_seen, first_position,
        KEYS, STAGES, WINDOW, SOFTCAP, SCALE, KV_HEADS, SIZE,
    )
    # fmt: on

    if sinks is not None:
        weight += tl.exp2(tl.load(sinks + head) * LOG2_E - peak)
    tl.store(out + cells, total * (1 / weight)[:, None], used)
