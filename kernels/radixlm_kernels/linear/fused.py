"""Linear layers on a GPU: cuBLAS, or a Triton kernel with the steps around the product fused in."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..activation import gate_mul
from ..launch import HOPPER, early_launch, generation, multiprocessors
from ..norm import rms_norm
from .fused_kernels import gated_product
from .plain import Linear, Norm
from .vector import VectorLinear

COPY_ALIGNMENT = 8  # values. The copy engine takes lines of whole 16 bytes.


class CublasLinear(Linear):
    """cuBLAS's product, with a Triton kernel for each step around it."""

    name = "cuBLAS"

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if self.bias is None:
            return torch.mm(x, self.weight.T, out=out)
        return torch.addmm(self.bias, x, self.weight.T, out=out)

    def normed(self, x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
        return self(rms_norm(x, norm.weight, norm.eps), out)

    def gated(self, x: Tensor, norm: Norm, gelu: bool = False) -> Tensor:
        return gate_mul(self.normed(x, norm), gelu)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        residual.addmm_(x, self.weight.T)
        if self.bias is not None:
            residual += self.bias


class _GatedTile(NamedTuple):
    """How `gated_product` is launched. The values were measured."""

    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int


SMALL_TILE = _GatedTile(tokens=64, outputs=64, inputs=128, warps=4, stages=4)
MEDIUM_TILE = _GatedTile(tokens=128, outputs=64, inputs=128, warps=8, stages=3)
LARGE_TILE = _GatedTile(tokens=128, outputs=128, inputs=64, warps=8, stages=4)
LARGE_TILE_FROM = 2048  # tokens


class FusedLinear(CublasLinear):
    """Takes a fused kernel for the shapes where one is faster, and cuBLAS for the rest."""

    name = "cuBLAS and fused Triton"

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        self._few = VectorLinear(weight, bias)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if self._few.suits(len(x)):
            return self._few(x, out)
        return super().__call__(x, out)

    def normed(self, x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
        if self._few.suits(len(x)):
            return self._few.normed(x, norm, out)
        return super().normed(x, norm, out)

    def gated(self, x: Tensor, norm: Norm, gelu: bool = False) -> Tensor:
        if self._few.suits(len(x)):
            return self._few.gated(x, norm, gelu)
        tile = self._gated_tile(x)
        if tile is None:
            return super().gated(x, norm, gelu)
        return self._gated_product(x, norm, tile, gelu)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        if self._few.suits(len(x)):
            self._few.add_to(residual, x)
        else:
            super().add_to(residual, x)

    def _gated_tile(self, x: Tensor) -> _GatedTile | None:
        """The tile for `gated_product`, or None where that cannot run or would be slower."""
        tokens, inputs = x.shape
        outputs = len(self.weight) // 2
        blocks = _hopper_blocks(x.device)
        if not blocks or self.bias is not None:
            return None
        if inputs % COPY_ALIGNMENT or outputs % COPY_ALIGNMENT:
            return None
        if tokens <= SMALL_TILE.tokens:
            return SMALL_TILE
        if tokens <= MEDIUM_TILE.tokens:
            two_small_tiles_fit = 2 * outputs <= SMALL_TILE.outputs * blocks
            return SMALL_TILE if two_small_tiles_fit else MEDIUM_TILE
        # In between, cuBLAS's finer choice of tiles wins.
        return LARGE_TILE if tokens >= LARGE_TILE_FROM else None

    def _gated_product(self, x: Tensor, norm: Norm, tile: _GatedTile, gelu: bool) -> Tensor:
        tokens, inputs = x.shape
        outputs = len(self.weight) // 2
        normed = rms_norm(x, norm.weight, norm.eps)
        halves = self.weight.view(2, outputs, inputs)
        out = x.new_empty(tokens, outputs)
        gated_product[(_hopper_blocks(x.device),)](
            TensorDescriptor.from_tensor(normed, [tile.tokens, tile.inputs]),
            TensorDescriptor.from_tensor(halves, [2, tile.outputs, tile.inputs]),
            TensorDescriptor.from_tensor(out, [tile.tokens, tile.outputs]),
            tokens,
            OUTPUTS=outputs,
            INPUTS=inputs,
            TILE_TOKENS=tile.tokens,
            TILE_OUTPUTS=tile.outputs,
            TILE_INPUTS=tile.inputs,
            GELU=gelu,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **early_launch(x.device),
        )
        return out


def _hopper_blocks(device: torch.device) -> int:
    """A block for each multiprocessor on Hopper. Elsewhere 0: the tiles need its shared memory."""
    return multiprocessors(device) if generation(device) == HOPPER else 0
