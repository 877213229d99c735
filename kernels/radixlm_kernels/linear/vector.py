"""Products of one or two tokens on a GPU, each in one launch with the steps around it."""

import triton
from torch import Tensor

from ..arrays import ceil_div
from ..launch import early_launch
from .plain import Linear, Norm
from .quantized import WHOLE_ROW
from .vector_kernels import vector_product

FEW_TOKENS = 2  # So many are multiplied without the tensor cores. Triton has no side of 3.
MOST_INPUTS = 2**15
BLOCK_BYTES = 2**16  # of weights, which a block's registers hold
MOST_LINES = 4  # of the matrix, for one block
WARP_COLUMNS = 1280  # at most, until there are MOST_WARPS
MOST_WARPS = 8  # for each byte of a weight


class VectorLinear(Linear):
    """Ask `suits` first. Weights in float8 have ``scales[output, column // group]``."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        scales: Tensor | None = None,
        group: int = WHOLE_ROW,
    ) -> None:
        super().__init__(weight, bias)
        self._scales = scales
        self._group = group

    def suits(self, tokens: int) -> bool:
        is_power_of_two = self._group.bit_count() == 1
        return tokens <= FEW_TOKENS and self.weight.shape[1] <= MOST_INPUTS and is_power_of_two

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self._product(x, out=out)

    def normed(self, x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
        return self._product(x, norm, out)

    def gated(self, x: Tensor, norm: Norm, gelu: bool = False) -> Tensor:
        return self._product(x, norm, gated=True, gelu=gelu)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        self._product(x, out=residual, add=True)

    def _product(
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
        if not tokens:
            return out
        padded_inputs = triton.next_power_of_2(inputs)
        lines = min(MOST_LINES, BLOCK_BYTES // (padded_inputs * self.weight.itemsize))
        warps = triton.next_power_of_2(ceil_div(inputs, WARP_COLUMNS))
        block_outputs = max(lines // halves, 1)
        vector_product[(ceil_div(outputs, block_outputs),)](
            x,
            self.weight,
            self._scales,
            self.bias,
            None if norm is None else norm.weight,
            out,
            0.0 if norm is None else norm.eps,
            OUTPUTS=outputs,
            INPUTS=inputs,
            GROUP=min(self._group, padded_inputs),
            TOKENS=tokens,
            BLOCK_OUTPUTS=block_outputs,
            PADDED_INPUTS=padded_inputs,
            GATED=gated,
            GELU=gelu,
            ADD=add,
            num_warps=min(warps, MOST_WARPS * self.weight.itemsize),
            **early_launch(x.device),
        )
        return out
