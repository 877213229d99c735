"""Adapters on a GPU: two launches for a layer, however many adapters the step has.

The host sorts a step's tokens by seat and cuts them into tiles, each of one seat. Launches depend
on the number of tokens alone, so one CUDA graph serves any mix of adapters.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arrays import Ints, ceil_div, offsets, ranges, staged
from ..launch import dot_side, early_launch
from ..linear.plain import Norm
from ..norm import rms_norm
from .interface import Factors
from .kernels import TILE_FIELDS, expand, expand_and_gate, shrink

WIDEST_LINE_BLOCK = 64
WIDEST_RANK_BLOCK = 32  # With more, the registers spill.


class Tiling(NamedTuple):
    """What a block takes. The values were chosen by reasoning, and no others have been timed."""

    tokens: int
    inputs: int  # at a time
    outputs: int
    splits: int  # the most blocks that share a tile's inputs


# Few tokens make few tiles, which fill the GPU only if several blocks share each one's inputs.
SMALL_STEPS = Tiling(tokens=16, inputs=256, outputs=256, splits=8)
LARGE_STEPS = Tiling(tokens=32, inputs=128, outputs=128, splits=2)
LARGE_FROM = 1024  # tokens


def tiling_for(tokens: int) -> Tiling:
    return LARGE_STEPS if tokens >= LARGE_FROM else SMALL_STEPS


class FusedAdapters:
    """Eager steps and graphs all read one work list, which each step's `plan` rewrites."""

    name = "Triton"

    def __init__(self, seats: int, most_tokens: int, device: torch.device) -> None:
        self._seats = seats
        self._device = device
        self._early = early_launch(device)
        # First a record for each tile, and then the tokens in the order of their seats.
        self._order_start = TILE_FIELDS.value * self._most_tiles(most_tokens, SMALL_STEPS)
        size = self._order_start + most_tokens
        self._work = torch.zeros(size, dtype=torch.int32, device=device)

    def plan(self, seats: Ints) -> None:
        width = tiling_for(len(seats)).tokens
        present, counts = np.unique(seats, return_counts=True)
        bounds = offsets(counts) + self._order_start
        tile_counts = ceil_div(counts.astype(np.int32), width)
        owners = np.arange(len(present)).repeat(tile_counts)
        firsts = bounds[owners] + width * ranges(np.zeros_like(tile_counts), tile_counts)
        lengths = np.minimum(bounds[owners + 1] - firsts, width)
        records = np.stack([present[owners], firsts, lengths], 1).ravel()

        work = np.zeros(self._order_start + len(seats), np.int32)  # A spare tile has no tokens.
        work[: len(records)] = records
        work[self._order_start :] = seats.argsort(kind="stable")
        self._work[: len(work)].copy_(staged(work, self._device), non_blocking=True)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x, norm.weight, norm.eps)

    def add(self, product: Tensor, x: Tensor, factors: Factors) -> None:
        tokens = len(x)
        tiling = tiling_for(tokens)
        shrunk = self._shrink(x, factors, tiling)
        blocks = sum(
            ceil_div(end - start, tiling.outputs) for start, end in pairwise(factors.bounds)
        )
        expand[(blocks * self._most_tiles(tokens, tiling),)](
            self._work,
            shrunk,
            factors.b,
            product,
            product.stride(0),
            tokens,
            BOUNDS=factors.bounds,
            BLOCKS=blocks,
            **self._expand_sizes(shrunk, factors, tiling),
            **self._early,
        )

    def add_and_gate(self, product: Tensor, x: Tensor, factors: Factors, gelu: bool) -> Tensor:
        tokens = len(x)
        tiling = tiling_for(tokens)
        shrunk = self._shrink(x, factors, tiling)
        _, units, _ = factors.bounds
        out = product.new_empty(tokens, units)
        blocks = ceil_div(units, tiling.outputs)
        expand_and_gate[(blocks * self._most_tiles(tokens, tiling),)](
            self._work,
            shrunk,
            factors.b,
            product,
            product.stride(0),
            out,
            tokens,
            UNITS=units,
            GELU=gelu,
            **self._expand_sizes(shrunk, factors, tiling),
            **self._early,
        )
        return out

    def _shrink(self, x: Tensor, factors: Factors, tiling: Tiling) -> Tensor:
        """``a @ x``, as ``[token, split, part * rank]``. The splits are yet to be summed."""
        tokens, inputs = x.shape
        _, parts, rank, _ = factors.a.shape
        lines = parts * rank
        line_block = min(dot_side(lines), WIDEST_LINE_BLOCK)
        chunks = ceil_div(inputs, tiling.inputs)
        chunks_each = ceil_div(chunks, tiling.splits)
        splits = ceil_div(chunks, chunks_each)
        shrunk = x.new_empty(tokens, splits, lines, dtype=torch.float32)
        shrink[(self._most_tiles(tokens, tiling), splits, ceil_div(lines, line_block))](
            self._work,
            x,
            x.stride(0),
            factors.a,
            shrunk,
            tokens,
            INPUTS=inputs,
            LINES=lines,
            SPLITS=splits,
            CHUNKS=chunks_each,
            TILE_TOKENS=tiling.tokens,
            BLOCK_INPUTS=tiling.inputs,
            BLOCK_LINES=line_block,
            num_warps=4,
            num_stages=3,
            **self._early,
        )
        return shrunk

    def _expand_sizes(self, shrunk: Tensor, factors: Factors, tiling: Tiling) -> dict[str, int]:
        _, splits, lines = shrunk.shape
        rank = factors.b.shape[2]
        return {
            "RANK": rank,
            "LINES": lines,
            "SPLITS": splits,
            "TILE_TOKENS": tiling.tokens,
            "BLOCK_OUTPUTS": tiling.outputs,
            "BLOCK_RANK": min(dot_side(rank), WIDEST_RANK_BLOCK),
            "num_warps": 4,
            "num_stages": 1,
        }

    def _most_tiles(self, tokens: int, tiling: Tiling) -> int:
        """At worst each seat leaves a tile partly filled, as do the tokens that have none."""
        return min(tokens, tokens // tiling.tokens + self._seats + 1)
