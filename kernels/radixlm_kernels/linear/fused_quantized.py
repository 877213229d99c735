"""Products with a quantised matrix on a GPU. Inputs stay in 16 bits.

The weights are widened in registers, on their way to the tensor cores. One token takes a kernel of
its own. More are multiplied in tiles. For a long prompt, the matrix is widened into a temporary and
takes the dense path. `bench/linear.py` times all three.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..activation import gate_mul
from ..arrays import ceil_div
from ..hazard import has_hazard
from ..launch import (
    AMPERE,
    COPY_ALIGNMENT,
    HOPPER,
    early_launch,
    generation,
    multiprocessors,
    shared_memory,
)
from ..norm import rms_norm
from .plain import Around, Linear, Norm
from .quantized import WIDEN_FROM, Quantized
from .quantized_kernels import sum_partials, tile_product, vector_product, widen
from .strips import STRIP_LINES, Layout, to_strips
from .widening import Reading

# The values below were measured on an H100.
TILE_LINES = 128
MOST_STAGES = 7
FEWEST_COLUMNS = 64  # of a tile

REGISTERS = 2**16  # of a multiprocessor
WARP_THREADS = 32
MOST_REGISTERS = 255  # of a thread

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
    warps: int = 8
    blocks: int = 2  # on a multiprocessor at once. Of two, one widens while the other multiplies.

    @property
    def width(self) -> int:
        return self.tokens + self.more_tokens


TILES = [_Tile(16, 0, 2), _Tile(32, 0, 2), _Tile(64, 0, 2), _Tile(64, 32, 2), _Tile(128, 0, 1)]
HOPPER_TILES = [*TILES[:3], _Tile(64, 16, 2), TILES[3], _Tile(128, 0, 1, warps=4)]
# These widen a weight once, where two narrower tiles would each do it.
HOPPER_WIDE_TILES = [_Tile(128, more, 2, blocks=1) for more in (16, 32, 64)]
COPIED_FROM = 64  # tokens of a tile. A narrower one is mostly overhang, which is slow to copy.


class FusedQuantizedLinear(Linear):
    """Picks one of the three products by the number of tokens. ``dense`` serves the last."""

    def __init__(
        self,
        matrix: Quantized,
        bias: Tensor | None,
        dense: Callable[[Tensor, Tensor | None], Linear],
    ) -> None:
        # Strips cut from the block of a freed temporary would hold all of that block for good.
        torch.cuda.empty_cache()
        self.strips = to_strips(matrix, bias)
        self.name = (
            f"{matrix.kind} weights in fused Triton, widened for cuBLAS from {WIDEN_FROM} tokens"
        )
        self._dense = dense

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if len(x) >= WIDEN_FROM:
            return self._widened(x)(self._ordered(x), out)
        return self._product(x, None, out, Around())

    def normed(self, x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
        if len(x) >= WIDEN_FROM:
            norm = norm._replace(weight=self._ordered(norm.weight))
            return self._widened(x).normed(self._ordered(x), norm, out)
        return self._product(x, norm, out, Around())

    def gated(self, x: Tensor, norm: Norm, gelu: bool = False) -> Tensor:
        if len(x) >= WIDEN_FROM:
            norm = norm._replace(weight=self._ordered(norm.weight))
            return self._widened(x).gated(self._ordered(x), norm, gelu)
        if self.strips.layout.outputs % (2 * STRIP_LINES):  # One strip has lines of both halves.
            return gate_mul(self.normed(x, norm), gelu)
        return self._product(x, norm, None, Around(gated=True, gelu=gelu))

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        if len(x) >= WIDEN_FROM:
            self._widened(x).add_to(residual, self._ordered(x))
        else:
            self._product(x, None, residual, Around(add=True))

    def _ordered(self, x: Tensor) -> Tensor:
        """The inputs, in the order of the matrix's columns."""
        return x if self.strips.order is None else x.index_select(-1, self.strips.order)

    def _widened(self, x: Tensor) -> Linear:
        """A temporary dense layer, in the dtype of ``x``.

        Order a norm's gains before this. The norm reads them before its wait, and only this
        launch, which does not start early, makes sure that they have been written.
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
        return self._dense(weight, bias)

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
        wanted_splits = max(tile.blocks * multiprocessors(x.device) // blocks, 1)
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
        is_hopper = generation(x.device) == HOPPER
        copied = _is_copied(x, tile)
        sources: list[Any] = [x, x]
        if copied:
            heights = (tile.tokens, tile.more_tokens)
            sources = [
                TensorDescriptor.from_tensor(x, [n, columns]) if n else None for n in heights
            ]
        registers = min(REGISTERS // (tile.blocks * tile.warps * WARP_THREADS), MOST_REGISTERS)
        tile_product[(ceil_div(tokens, tile.width), ceil_div(layout.outputs, TILE_LINES), splits)](
            *sources,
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
            COPIED=copied,
            num_warps=tile.warps,
            num_stages=_stages(tile, layout, x),
            maxnreg=registers if is_hopper else None,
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
    """The narrowest that takes the tokens in as few tiles as the widest does.

    Hopper's wide tiles count only where one of them takes all the tokens.
    """
    is_hopper = generation(device) == HOPPER
    tiles = HOPPER_TILES if is_hopper else TILES
    if is_hopper and tiles[-1].width < tokens <= HOPPER_WIDE_TILES[-1].width:
        return next(tile for tile in HOPPER_WIDE_TILES if tile.width >= tokens)
    count = ceil_div(tokens, tiles[-1].width)
    tile = next(tile for tile in tiles if count * tile.width >= tokens)
    chunks = tile.chunks if generation(device) >= AMPERE else 1  # as for `SMALL_VECTOR_TILE`
    return tile._replace(chunks=max(chunks, FEWEST_COLUMNS // layout.chunk))


def _is_copied(x: Tensor, tile: _Tile) -> bool:
    """Whether Hopper's copy engine brings the inputs, which spares the threads that widen."""
    is_aligned = x.shape[1] * x.itemsize % COPY_ALIGNMENT == 0
    return generation(x.device) == HOPPER and is_aligned and tile.tokens >= COPIED_FROM


def _stages(tile: _Tile, layout: Layout, x: Tensor) -> int:
    """How many steps' inputs and weights a block keeps in shared memory."""
    columns = tile.chunks * layout.chunk
    weight_bytes = TILE_LINES * columns * layout.bits // 8
    scale_bytes = weight_bytes // 4
    room = shared_memory(x.device)
    is_hopper = generation(x.device) == HOPPER
    if is_hopper:
        room //= tile.blocks
    else:
        room -= TILE_LINES * columns * x.itemsize  # There the widened weights pass through it.
    # With short groups, each word may come with a scale of its own. A block that counts on half of
    # Hopper's room still fits then.
    shares_room = is_hopper and tile.blocks > 1
    if layout.group % columns and not shares_room:
        scale_bytes = weight_bytes
    step_bytes = tile.width * columns * x.itemsize + weight_bytes + scale_bytes
    return min(max(room // step_bytes, 2), MOST_STAGES)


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
