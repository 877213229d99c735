"""Linear layers on a GPU: cuBLAS, or a Triton kernel with the steps around the product fused in."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..activation import gate_mul
from ..arrays import ceil_div
from ..launch import HOPPER, early_launch, generation, multiprocessors
from ..norm import rms_norm
from .fused_kernels import gated_product, vector_product
from .plain import Linear, Norm

FEW_TOKENS = 2  # So many are multiplied without the tensor cores.
REGISTER_WEIGHTS = 2**15  # So many fit a block's registers, and one output's must.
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

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if _suits_vector_product(x):
            return self._vector_product(x, out=out)
        return super().__call__(x, out)

    def normed(self, x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
        if _suits_vector_product(x):
            return self._vector_product(x, norm, out)
        return super().normed(x, norm, out)

    def gated(self, x: Tensor, norm: Norm, gelu: bool = False) -> Tensor:
        if _suits_vector_product(x):
            return self._vector_product(x, norm, gated=True, gelu=gelu)
        tile = self._gated_tile(x)
        if tile is None:
            return super().gated(x, norm, gelu)
        return self._gated_product(x, norm, tile, gelu)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        if _suits_vector_product(x):
            self._vector_product(x, out=residual, add=True)
        else:
            super().add_to(residual, x)

    def _vector_product(
        self,
        x: Tensor,
        norm: Norm | None = None,
        out: Tensor | None = None,
        gated: bool = False,
        gelu: bool = False,
        add: bool = False,
    ) -> Tensor:
        tokens, inputs = x.shape
        halves = 2 if gated else 1
        outputs = len(self.weight) // halves
        if out is None:
            out = x.new_empty(tokens, outputs)
        padded_inputs = triton.next_power_of_2(inputs)
        lines = min(4, REGISTER_WEIGHTS // padded_inputs)  # of the matrix, for one block
        block_outputs = max(lines // halves, 1)
        vector_product[(ceil_div(outputs, block_outputs),)](
            x,
            self.weight,
            self.bias,
            None if norm is None else norm.weight,
            out,
            0.0 if norm is None else norm.eps,
            OUTPUTS=outputs,
            INPUTS=inputs,
            TOKENS=tokens,
            BLOCK_OUTPUTS=block_outputs,
            PADDED_INPUTS=padded_inputs,
            GATED=gated,
            GELU=gelu,
            ADD=add,
            num_warps=min(max(padded_inputs // 1024, 1), 16),
            **early_launch(x.device),
        )
        return out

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


def _suits_vector_product(x: Tensor) -> bool:
    tokens, inputs = x.shape
    return tokens <= FEW_TOKENS and inputs <= REGISTER_WEIGHTS


def _hopper_blocks(device: torch.device) -> int:
    """A block for each multiprocessor on Hopper. Elsewhere 0: the tiles need its shared memory."""
    return multiprocessors(device) if generation(device) == HOPPER else 0
