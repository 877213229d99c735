"""Linear layers on a GPU: cuBLAS, or for a few tokens a Triton kernel with the steps around it fused in.

A few tokens' product takes as long as its weights take to read. Each block of threads loads its rows of them
into registers before it waits for the kernel ahead, so memory stays busy from one kernel to the next.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .. import fused
from ..fused import await_inputs, early_launch, release_next
from .plain import Linear, Norm

FEW_TOKENS = 2
MOST_INPUTS = 2**15  # a row of weights must fit a block's registers


@triton.jit
def _product(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    eps: float,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    release_next(EARLY)
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    inside, clamped = columns < INPUTS, tl.minimum(rows, OUTPUTS - 1)
    cells = weight + clamped.to(tl.int64)[:, None] * INPUTS + columns
    weights = tl.load(cells, inside, 0, eviction_policy="evict_first")
    if GATED:
        up_weights = tl.load(cells + OUTPUTS * INPUTS, inside, 0, eviction_policy="evict_first")
    if norm is not None:
        gains = tl.load(norm + columns, inside, 0)
    await_inputs(EARLY)
    for token in tl.static_range(TOKENS):
        vector = tl.load(x + token * INPUTS + columns, inside, 0).to(tl.float32)
        if ADD:
            residual = tl.load(out + token * OUTPUTS + clamped).to(tl.float32)
        scale = 1.0
        if norm is not None:
            scale = tl.rsqrt(tl.sum(vector * vector) / INPUTS + eps)
            vector *= gains.to(tl.float32)
        result = tl.sum(weights.to(tl.float32) * vector, 1) * scale
        if bias is not None:
            result += tl.load(bias + clamped).to(tl.float32)
        if GATED:
            up = tl.sum(up_weights.to(tl.float32) * vector, 1) * scale
            if bias is not None:
                up += tl.load(bias + OUTPUTS + clamped).to(tl.float32)
            result *= tl.sigmoid(result) * up
        if ADD:
            result += residual
        tl.store(out + token * OUTPUTS + rows, result, rows < OUTPUTS)


@triton.jit
def _corner(tile: tl.tensor, row_tiles: tl.tensor, COLUMN_TILES: tl.constexpr) -> tl.tuple:
    """Tiles go down bands of 16 rows, so that those that run together share inputs in the L2 cache."""
    top, within = tile // (16 * COLUMN_TILES) * 16, tile % (16 * COLUMN_TILES)
    height = tl.minimum(row_tiles - top, 16)
    return top + within % height, within // height


@triton.jit(do_not_specialize=["count"])
def _gated_product(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    count: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    release_next(EARLY)
    row_tiles, blocks = tl.cdiv(count, ROWS), tl.num_programs(0)
    column_tiles: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    ended = tl.program_id(0) - blocks  # Counted apart, so that a tile's store overlaps the next one's loads.
    await_inputs(EARLY)
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, blocks, flatten=True):
        row, column = _corner(tile, row_tiles, column_tiles)
        total = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
        for at in range(0, INPUTS, DEPTH):
            both = weight.load([0, column * COLUMNS, at]).reshape(2 * COLUMNS, DEPTH)
            total = tl.dot(x.load([row * ROWS, at]), both.T, total)
        ended += blocks
        row, column = _corner(ended, row_tiles, column_tiles)
        gate, up = total.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        out.store([row * ROWS, column * COLUMNS], (gate * tl.sigmoid(gate) * up).to(out.dtype))


def _gated_tile(count: int, outputs: int, blocks: int) -> tuple[int, int, int, int, int] | None:
    """Rows, columns, depth, warps and stages, as measured. None where cuBLAS's finer choice of tiles wins."""
    if count >= 2048:
        return 128, 128, 64, 8, 4
    if count <= 64 or (count <= 128 and outputs <= 32 * blocks):
        return 64, 64, 128, 4, 4
    return (128, 64, 128, 8, 3) if count <= 128 else None


@cache
def _hopper_blocks(device: torch.device) -> int:
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count if properties.major == 9 else 0


class CublasLinear(Linear):
    name = "cuBLAS"

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if self.bias is None:
            return torch.mm(x, self.weight.T, out=out)
        return torch.addmm(self.bias, x, self.weight.T, out=out)

    def normed(self, x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
        return self(fused.rms_norm(x, *norm), out)

    def gated(self, x: Tensor, norm: Norm) -> Tensor:
        return fused.silu_mul(self.normed(x, norm))

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        residual.addmm_(x, self.weight.T)
        if self.bias is not None:
            residual += self.bias


class FusedLinear(CublasLinear):
    name = "cuBLAS and fused Triton"

    def normed(self, x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
        return self._product(x, norm, out) if self._suits(x) else super().normed(x, norm, out)

    def gated(self, x: Tensor, norm: Norm) -> Tensor:
        if self._suits(x):
            return self._product(x, norm, gated=True)
        (count, inputs), outputs, blocks = x.shape, len(self.weight) // 2, _hopper_blocks(x.device)
        # The copy engine takes rows of whole 16 bytes, and these tiles need an H100's shared memory.
        tile = blocks and self.bias is None and inputs % 8 == outputs % 8 == 0 and _gated_tile(count, outputs, blocks)
        if not tile:
            return super().gated(x, norm)
        x, out, describe = fused.rms_norm(x, *norm), x.new_empty(count, outputs), TensorDescriptor.from_tensor
        rows, columns, depth, warps, stages = tile
        weight = describe(self.weight.view(2, outputs, inputs), [2, columns, depth])
        tensors = (describe(x, [rows, depth]), weight, describe(out, [rows, columns]))
        launch = {"num_warps": warps, "num_stages": stages, **early_launch(x.device)}
        _gated_product[(blocks,)](*tensors, count, outputs, inputs, rows, columns, depth, **launch)
        return out

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        if self._suits(x):
            self._product(x, out=residual, add=True)
        else:
            super().add_to(residual, x)

    def _suits(self, x: Tensor) -> bool:
        return x.shape[0] <= FEW_TOKENS and x.shape[1] <= MOST_INPUTS

    def _product(
        self, x: Tensor, norm: Norm | None = None, out: Tensor | None = None, gated: bool = False, add: bool = False
    ) -> Tensor:
        (count, inputs), outputs = x.shape, len(self.weight) >> gated
        out = x.new_empty(count, outputs) if out is None else out
        gains, eps = norm or (None, 0.0)
        block = triton.next_power_of_2(inputs)
        rows, warps = max(min(4, MOST_INPUTS // block) >> gated, 1), min(max(block // 1024, 1), 16)
        shape = (outputs, inputs, count, rows, block, gated, add)
        _product[(triton.cdiv(outputs, rows),)](
            x, self.weight, self.bias, gains, out, eps, *shape, num_warps=warps, **early_launch(x.device)
        )
        return out
