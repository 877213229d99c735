"""Products with a quantised matrix on a GPU. Inputs stay in 16 bits.

The weights are widened in registers, on their way to the tensor cores. One token takes a kernel of
its own, and Hopper gives more to `streamed`. Where that does not suit, they are multiplied in tiles
or, for a long prompt, the matrix is widened into a temporary for cuBLAS.
`bench/linear.py` times them all.
"""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ..activation import gate_mul
from ..arrays import ceil_div
from ..hazard import has_hazard
from ..launch import AMPERE, early_launch, generation, multiprocessors, shared_memory
from ..norm import rms_norm
from .fused import CublasLinear
from .plain import Around, Linear, Norm
from .quantized import WIDEN_FROM, Quantized
from .quantized_kernels import sum_partials, tile_product, vector_product, widen
from .streamed import StreamedStrips
from .strips import STRIP_LINES, Layout, to_strips
from .widening import Reading

# The values below were measured on an H100.
TILE_LINES = 128
TILE_WARPS = 8
TILE_BLOCKS = 2  # for each multiprocessor, so that one can widen while the other multiplies
MOST_STAGES = 7
FEWEST_COLUMNS = 64  # of a tile

SUM_PARTIALS_OUTPUTS = 512
WIDEN_LINES = 64
WIDEN_COLUMNS = 128


class _VectorTile(NamedTuple):
    """What a block of `vector_product` multiplies at a time."""

    slices: int
    chunks: int  # of each slice
    warps: int


VECTOR_TILE = _VectorTile(slices=16, chunks=2, warps=8)
SHORT_VECTOR_TILE = _VectorTile(slices=8, chunks=2, warps=8)
NORMED_VECTOR_TILE = _VectorTile(slices=8, chunks=2, warps=4)  # Such a matrix has more strips.
GATED_VECTOR_TILE = _VectorTile(slices=2, chunks=2, warps=4)  # It has two strips.
# Before Ampere, a whole tile passes through shared memory in float32, so it must be small.
SMALL_VECTOR_TILE = _VectorTile(slices=4, chunks=1, warps=4)


class _Tile(NamedTuple):
    """What a block of `tile_product` multiplies at a time."""

    tokens: int
    more_tokens: int
    chunks: int

    @property
    def width(self) -> int:
        return self.tokens + self.more_tokens


TILES = [_Tile(16, 0, 2), _Tile(32, 0, 2), _Tile(64, 0, 2), _Tile(64, 32, 2), _Tile(128, 0, 1)]


class FusedQuantizedLinear(Linear):
    """Picks a product by the number of tokens. ``fuses`` allows Hopper's own."""

    def __init__(self, matrix: Quantized, bias: Tensor | None, fuses: bool = True) -> None:
        # Strips cut from the block of a freed temporary would hold all of that block for good.
        torch.cuda.empty_cache()
        self.strips = to_strips(matrix, bias)
        self._streamed = StreamedStrips(self.strips)
        self._fuses = fuses
        self.name = f"{matrix.kind} weights in fused kernels"

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if self._widens(x):
            return self._widened(x)(self._ordered(x), out)
        return self._product(x, None, out, Around())

    def normed(self, x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
        if self._widens(x):
            norm = norm._replace(weight=self._ordered(norm.weight))
            return self._widened(x).normed(self._ordered(x), norm, out)
        return self._product(x, norm, out, Around())

    def gated(self, x: Tensor, norm: Norm, gelu: bool = False) -> Tensor:
        if self._widens(x):
            norm = norm._replace(weight=self._ordered(norm.weight))
            return self._widened(x).gated(self._ordered(x), norm, gelu)
        if self.strips.layout.outputs % (2 * STRIP_LINES):  # One strip has lines of both halves.
            return gate_mul(self.normed(x, norm), gelu)
        return self._product(x, norm, None, Around(gated=True, gelu=gelu))

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        if self._widens(x):
            self._widened(x).add_to(residual, self._ordered(x))
        else:
            self._product(x, None, residual, Around(add=True))

    def _widens(self, x: Tensor) -> bool:
        return len(x) >= WIDEN_FROM and not self._is_streamed(x)

    def _is_streamed(self, x: Tensor, gated: bool = False) -> bool:
        return self._fuses and self._streamed.suits(x.dtype, gated)

    def _ordered(self, x: Tensor) -> Tensor:
        """The inputs, in the order of the matrix's columns."""
        return x if self.strips.order is None else x.index_select(-1, self.strips.order)

    def _widened(self, x: Tensor) -> Linear:
        """A temporary dense layer, in the dtype of ``x``.

        Order a norm's gains before this. The norm reads them before its wait, and only this
        launch, which does not start early, makes sure that they have been written. Our own
        products read weights before their wait, so none of them may take this matrix.
        """
        layout, weights, scales, line_scales, bias, _ = self.strips
        weight = x.new_empty(layout.outputs, layout.inputs)
        widen[(ceil_div(layout.inputs, WIDEN_COLUMNS), ceil_div(layout.outputs, WIDEN_LINES))](
            weights,
            scales,
            line_scales,
            weight,
            READING=Reading.of(layout, x.dtype, WIDEN_LINES, WIDEN_COLUMNS),
            LINES=layout.outputs,
            INPUTS=layout.inputs,
        )
        return CublasLinear(weight, bias)

    def _product(self, x: Tensor, norm: Norm | None, out: Tensor | None, around: Around) -> Tensor:
        """Multiply without widening the matrix in memory."""
        if out is None:
            lines = self.strips.layout.outputs
            out = x.new_empty(len(x), lines // 2 if around.gated else lines)
        # Only `vector_product` takes in a norm. Each block repeats it, and a gate has too many.
        if norm is not None and (len(x) > 1 or around.gated):
            x = rms_norm(x, norm.weight, norm.eps)
            norm = None
        if len(x) == 1:
            self._vector_product(x, norm, out, around)
        elif self._is_streamed(x, around.gated):
            self._streamed.multiply(self._ordered(x), out, around)
        else:
            self._tiled_product(self._ordered(x), out, around)
        return out

    def _vector_product(self, x: Tensor, norm: Norm | None, out: Tensor, around: Around) -> None:
        layout, *tensors = self.strips
        tile = _choose_vector_tile(layout, norm is not None, around.gated, x.device)
        reading = Reading.of(
            layout,
            x.dtype,
            lines=2 * STRIP_LINES if around.gated else STRIP_LINES,
            columns=tile.chunks * layout.chunk,
            slices=tile.slices,
            up_strips=_up_strips(layout, around),
        )
        vector_product[(ceil_div(out.shape[1], STRIP_LINES),)](
            x,
            *tensors,
            None if norm is None else norm.weight,
            out,
            0.0 if norm is None else norm.eps,
            READING=reading,
            PADDED_INPUTS=triton.next_power_of_2(layout.inputs),
            num_warps=tile.warps,
            num_stages=1,
            **_shared_keywords(x, out, around),
        )

    def _tiled_product(self, x: Tensor, out: Tensor, around: Around) -> None:
        """Where whole lines would leave the device idle, they are split, and the splits summed."""
        layout = self.strips.layout
        tokens, outputs = out.shape
        tile = _choose_tile(tokens, layout, x.device)
        blocks = ceil_div(tokens, tile.width) * ceil_div(layout.outputs, TILE_LINES)
        wanted_splits = max(TILE_BLOCKS * multiprocessors(x.device) // blocks, 1)
        steps = ceil_div(layout.inputs, tile.chunks * layout.chunk)
        split_steps = max(ceil_div(steps, wanted_splits), 2)
        splits = ceil_div(steps, split_steps)
        if splits == 1:
            self._launch_tiles(x, tile, split_steps, out[None], self.strips.bias, around)
            return

        partials = x.new_empty(splits, tokens, layout.outputs, dtype=torch.float32)
        self._launch_tiles(x, tile, split_steps, partials, None, Around())
        sum_partials[(tokens, ceil_div(outputs, SUM_PARTIALS_OUTPUTS))](
            partials,
            self.strips.bias,
            out,
            splits,
            OUTPUTS=outputs,
            BLOCK=SUM_PARTIALS_OUTPUTS,
            GATED=around.gated,
            GELU=around.gelu,
            ADD=around.add,
            **early_launch(x.device),
        )

    def _launch_tiles(
        self,
        x: Tensor,
        tile: _Tile,
        split_steps: int,
        out: Tensor,
        bias: Tensor | None,
        around: Around,
    ) -> None:
        """Fill ``out[split, token, output]``."""
        layout, weights, scales, line_scales, _, _ = self.strips
        splits, tokens, _ = out.shape
        columns = tile.chunks * layout.chunk
        up_strips = _up_strips(layout, around)
        tile_product[(ceil_div(tokens, tile.width), ceil_div(layout.outputs, TILE_LINES), splits)](
            x,
            weights,
            scales,
            line_scales,
            bias,
            out,
            tokens,
            split_steps * tile.chunks,
            READING=Reading.of(layout, x.dtype, TILE_LINES, columns, up_strips=up_strips),
            TOKENS=tile.tokens,
            MORE_TOKENS=tile.more_tokens,
            num_warps=TILE_WARPS,
            num_stages=_stages(tile, layout, x),
            **_shared_keywords(x, out, around),
        )


def _choose_vector_tile(
    layout: Layout, normed: bool, gated: bool, device: torch.device
) -> _VectorTile:
    """A long tile must leave no threads idle at the end of a line."""
    if generation(device) < AMPERE:
        return SMALL_VECTOR_TILE
    if gated:
        return GATED_VECTOR_TILE
    if normed:
        return NORMED_VECTOR_TILE
    columns = VECTOR_TILE.slices * VECTOR_TILE.chunks * layout.chunk
    return SHORT_VECTOR_TILE if layout.inputs % columns else VECTOR_TILE


def _choose_tile(tokens: int, layout: Layout, device: torch.device) -> _Tile:
    """The narrowest that takes the tokens in as few tiles as the widest does."""
    count = ceil_div(tokens, TILES[-1].width)
    tile = next(tile for tile in TILES if count * tile.width >= tokens)
    chunks = tile.chunks if generation(device) >= AMPERE else 1  # as for `SMALL_VECTOR_TILE`
    return tile._replace(chunks=max(chunks, FEWEST_COLUMNS // layout.chunk))


def _stages(tile: _Tile, layout: Layout, x: Tensor) -> int:
    """How many steps' inputs and weights a block keeps in shared memory."""
    columns = tile.chunks * layout.chunk
    weight_bytes = TILE_LINES * columns * layout.bits // 8
    # With short groups, each word may come with a scale of its own.
    scale_bytes = weight_bytes if layout.group % columns else weight_bytes // 4
    widened_bytes = TILE_LINES * columns * x.itemsize  # On most cards they pass through it too.
    step_bytes = tile.width * columns * x.itemsize + weight_bytes + scale_bytes
    return min(max((shared_memory(x.device) - widened_bytes) // step_bytes, 2), MOST_STAGES)


def _up_strips(layout: Layout, around: Around) -> int:
    return layout.outputs // (2 * STRIP_LINES) if around.gated else 0


def _shared_keywords(x: Tensor, out: Tensor, around: Around) -> dict[str, Any]:
    """What both products take."""
    return {
        "OUTPUTS": out.shape[-1],
        "INPUTS": x.shape[1],
        "GELU": around.gelu,
        "ADD": around.add,
        "WAIT": has_hazard(x.device),
        **early_launch(x.device),
    }
