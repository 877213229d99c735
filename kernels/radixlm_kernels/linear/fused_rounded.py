"""Products of float8 inputs and float8 weights, on a GPU from Ada on.

One kernel does the norm or the gate ahead of a product, and rounds its result. It writes a unit's
columns in the order of the matrix's bytes, so the tensor cores read the words as they are.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ..activation import gate_mul
from ..arrays import ceil_div
from ..launch import dot_side, early_launch
from .fused_quantized import FEW_TOKENS, FusedQuantizedLinear
from .plain import Linear, Norm
from .quantized import WHOLE_ROW, Quantized
from .quantized_input_kernels import round_inputs, scaled_product
from .rounded import columns_per_step, describe

TORCH_ALIGNMENT = 16  # `_scaled_mm` takes only so many lines, or a multiple.
ROUNDING_COLUMNS = 2048  # what a block of `round_inputs` takes, unless it needs the whole token

# What one block of `scaled_product` takes. Its three stages fit every card's shared memory.
PRODUCT_TOKENS = 128
FEW_LINES = 64  # while the tokens fit one block, so that there are more blocks
MANY_LINES = 128
PRODUCT_STAGES = 3


class _Inputs(NamedTuple):
    fields: Tensor  # float8 [token, column], in the order of the matrix's bytes
    scales: Tensor  # float32 [token, group]


class FusedRoundedLinear(Linear):
    """One or two tokens are not rounded: reading the weights takes all of their time."""

    def __init__(
        self,
        matrix: Quantized,
        bias: Tensor | None,
        dense: Callable[[Tensor, Tensor | None], Linear],
    ) -> None:
        assert matrix.rounding is not None
        self.matrix = matrix
        self.bias = bias
        self._rounding = matrix.rounding
        self._unrounded = FusedQuantizedLinear(matrix, bias, dense)
        self._weights = matrix.words.view(torch.float8_e4m3fn)
        self._scales = matrix.scales.float().contiguous()
        has_groups = min(matrix.group, self._rounding.group) < WHOLE_ROW
        self._suits_torch = not has_groups and len(self._weights) % TORCH_ALIGNMENT == 0
        self.name = f"{describe(self._rounding)}, from {FEW_TOKENS + 1} tokens"

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if len(x) <= FEW_TOKENS:
            return self._unrounded(x, out)
        return self._product(self._round(x), x.dtype, out)

    def normed(self, x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
        if len(x) <= FEW_TOKENS:
            return self._unrounded.normed(x, norm, out)
        return self._product(self._round(x, norm), x.dtype, out)

    def gated(self, x: Tensor, norm: Norm, gelu: bool = False) -> Tensor:
        if len(x) <= FEW_TOKENS:
            return self._unrounded.gated(x, norm, gelu)
        return gate_mul(self.normed(x, norm), gelu)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        if len(x) <= FEW_TOKENS:
            self._unrounded.add_to(residual, x)
        else:
            residual += self(x)

    def takes_gate(self, tokens: int) -> bool:
        return tokens > FEW_TOKENS

    def after_gate(self, gate_up: Tensor, gelu: bool = False) -> Tensor:
        return self._product(self._round(gate_up, gated=True, gelu=gelu), gate_up.dtype)

    def _round(
        self, x: Tensor, norm: Norm | None = None, gated: bool = False, gelu: bool = False
    ) -> _Inputs:
        tokens = len(x)
        width = self.matrix.inputs
        group, fixed_scale = self._rounding
        whole = triton.next_power_of_2(width)
        block = ROUNDING_COLUMNS if fixed_scale else max(ROUNDING_COLUMNS, group)
        block = min(block, whole) if norm is None else whole
        fields = x.new_empty(tokens, width, dtype=torch.float8_e4m3fn)
        scales = x.new_empty(tokens, ceil_div(width, group), dtype=torch.float32)
        round_inputs[(tokens, ceil_div(width, block))](
            x,
            None if norm is None else norm.weight,
            fields,
            scales,
            0.0 if norm is None else norm.eps,
            fixed_scale,
            WIDTH=width,
            BLOCK=block,
            GROUP=min(group, whole),
            FIXED=bool(fixed_scale),
            GATED=gated,
            GELU=gelu,
            num_warps=min(max(block // 512, 4), 16),
            **early_launch(x.device),
        )
        return _Inputs(fields, scales)

    def _product(self, inputs: _Inputs, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        # With a scale for each row, bfloat16 is the one result that torch gives on every card.
        if self._suits_torch and dtype == torch.bfloat16:
            product = torch._scaled_mm(
                inputs.fields,
                self._weights.T,
                scale_a=inputs.scales,
                scale_b=self._scales.view(1, -1),
                bias=self.bias,
                out_dtype=dtype,
            )
            return product if out is None else out.copy_(product)
        if out is None:
            out = inputs.scales.new_empty(len(inputs.scales), len(self._weights), dtype=dtype)
        self._triton_product(inputs, out)
        return out

    def _triton_product(self, inputs: _Inputs, out: Tensor) -> None:
        tokens, lines = out.shape
        block_tokens = min(dot_side(tokens), PRODUCT_TOKENS)
        block_lines = FEW_LINES if tokens <= PRODUCT_TOKENS else MANY_LINES
        scaled_product[(ceil_div(tokens, block_tokens), ceil_div(lines, block_lines))](
            inputs.fields,
            inputs.scales,
            self._weights,
            self._scales,
            self.bias,
            out,
            tokens,
            LINES=lines,
            INPUTS=self.matrix.inputs,
            INPUT_GROUP=self._rounding.group,
            WEIGHT_GROUP=self.matrix.group,
            BLOCK_TOKENS=block_tokens,
            BLOCK_LINES=block_lines,
            STEP=columns_per_step(self.matrix, self._rounding),
            num_warps=block_lines // 16,
            num_stages=PRODUCT_STAGES,
            **early_launch(out.device),
        )
