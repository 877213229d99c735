"""Products that only Hopper runs, in 16 bits or in float8. Its copy engine brings their tiles.

Unlike cuBLAS's, they start early, and take in the gate and the residual. `bench/linear.py` times
them.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..arrays import ceil_div
from ..hazard import has_hazard
from ..launch import COPY_ALIGNMENT, HOPPER, early_launch, generation, multiprocessors
from .hopper_kernels import gated_product, streamed_product
from .plain import Around


class _Tile(NamedTuple):
    """What a block multiplies at a time."""

    tokens: int
    lines: int
    line_bytes: int
    warps: int
    stages: int


# The values below were measured on an H100.
# For up to so many tokens, from the smallest tile to the largest.
TILES = {
    16: [_Tile(16, 64, 256, 4, 8), _Tile(16, 64, 256, 4, 5)],  # Two of the last fit at once.
    32: [_Tile(32, 64, 256, 4, 8), _Tile(32, 64, 256, 4, 4)],
    64: [_Tile(64, 32, 256, 4, 8), _Tile(64, 64, 256, 4, 7), _Tile(64, 128, 256, 4, 4)],
    128: [_Tile(64, 64, 256, 4, 7), _Tile(128, 64, 256, 8, 4), _Tile(128, 128, 256, 8, 3)],
    256: [_Tile(128, 64, 256, 8, 4), _Tile(128, 128, 256, 8, 3), _Tile(128, 256, 128, 8, 4)],
}
PROMPT_TILE = _Tile(128, 256, 128, 8, 4)
PROMPT_FROM = 2048  # tokens. Between the table and this, cuBLAS's finer choice of tiles wins.
OUTPUT_BYTES = 2

# Where these kernels beat cuBLAS in 16 bits. Up to so many tokens, they take any gated matrix,
MOST_TOKENS = 128
# and a small one, whose product is short enough for the early start to count.
SMALL_LINES = 4096
SMALL_INPUTS = 3072
# Any other takes them only for a few tokens, and if it makes enough blocks to keep memory busy.
MOST_UNGATED_TOKENS = 16
FEWEST_BLOCKS = 0.45  # for each multiprocessor


class HopperProducts:
    """Ask `suits` first. Weights in float8 have a scale for each line."""

    def __init__(self, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None) -> None:
        self._weight = weight
        self._bias = bias
        self._scales = scales

    def suits(self, tokens: int, gated: bool = False) -> bool:
        """Whether one of the kernels can run this product, and is the fastest at it."""
        lines, inputs = self._weight.shape
        line_bytes = inputs * self._weight.itemsize
        if not _hopper_blocks(self._weight.device) or line_bytes % COPY_ALIGNMENT:
            return False
        if tokens > max(TILES):
            is_aligned = lines // 2 * OUTPUT_BYTES % COPY_ALIGNMENT == 0
            return gated and tokens >= PROMPT_FROM and is_aligned and self._bias is None
        return self._scales is not None or self._beats_cublas(tokens, gated)

    def padded(self, tokens: int) -> int:
        """The rows that ``x`` best has. A tile that overhangs it is copied more slowly."""
        tile_tokens = self._tile(tokens).tokens
        return ceil_div(tokens, tile_tokens) * tile_tokens

    def multiply(
        self, x: Tensor, out: Tensor, around: Around, token_scales: Tensor | None = None
    ) -> None:
        """Fill ``out``, or add to it. Any further rows of ``x`` may hold anything."""
        tokens, outputs = out.shape
        inputs = x.shape[1]
        tile = self._tile(tokens)
        halves = 2 if around.gated else 1
        tile_outputs = tile.lines // halves
        tile_inputs = tile.line_bytes // x.itemsize
        vectors = TensorDescriptor.from_tensor(x, [tile.tokens, tile_inputs])
        by_half = self._weight.view(halves, outputs, inputs)
        weights = TensorDescriptor.from_tensor(by_half, [halves, tile_outputs, tile_inputs])
        keywords = {
            "TILE_TOKENS": tile.tokens,
            "TILE_OUTPUTS": tile_outputs,
            "TILE_INPUTS": tile_inputs,
            "GELU": around.gelu,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
            **early_launch(x.device),
        }
        if tokens > max(TILES):
            gated_product[(_hopper_blocks(x.device),)](
                vectors,
                weights,
                token_scales,
                self._scales,
                TensorDescriptor.from_tensor(out, [tile.tokens, tile_outputs]),
                tokens,
                OUTPUTS=outputs,
                INPUTS=inputs,
                **keywords,
            )
            return
        streamed_product[(ceil_div(tokens, tile.tokens), ceil_div(outputs, tile_outputs))](
            vectors,
            weights,
            self._weight,
            token_scales,
            self._scales,
            self._bias,
            out,
            tokens,
            outputs,
            inputs,
            HALVES=halves,
            ADD=around.add,
            WAIT=has_hazard(x.device),
            **keywords,
        )

    def _beats_cublas(self, tokens: int, gated: bool) -> bool:
        if gated:  # More tokens must fill their tiles, since 16-bit inputs are not padded.
            return tokens <= MOST_TOKENS or tokens == max(TILES)
        lines, inputs = self._weight.shape
        if lines <= SMALL_LINES and inputs <= SMALL_INPUTS:
            return tokens <= MOST_TOKENS
        fewest_blocks = FEWEST_BLOCKS * _hopper_blocks(self._weight.device)
        blocks = self._count_blocks(tokens, self._tile(tokens))
        return tokens <= MOST_UNGATED_TOKENS and blocks >= fewest_blocks

    def _tile(self, tokens: int) -> _Tile:
        """The smallest whose blocks all run at once, or else the largest."""
        if tokens > max(TILES):
            return PROMPT_TILE
        tiles = next(tiles for most, tiles in TILES.items() if tokens <= most)
        at_once = _hopper_blocks(self._weight.device)
        fitting = (tile for tile in tiles if self._count_blocks(tokens, tile) <= at_once)
        return next(fitting, tiles[-1])

    def _count_blocks(self, tokens: int, tile: _Tile) -> int:
        return ceil_div(tokens, tile.tokens) * ceil_div(len(self._weight), tile.lines)


def _hopper_blocks(device: torch.device) -> int:
    """A block for each multiprocessor on Hopper. Elsewhere 0: the tiles need its shared memory."""
    return multiprocessors(device) if generation(device) == HOPPER else 0
