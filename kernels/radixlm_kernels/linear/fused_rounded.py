"""Products of float8 inputs and float8 weights, on a GPU from Ada on.

One kernel does the norm or the gate ahead of a product, and rounds its result.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ..activation import gate_mul
from ..arrays import ceil_div
from ..launch import HOPPER, dot_side, early_launch, generation
from .plain import Around, Linear, Norm
from .quantized import WHOLE_ROW, Quantized, unpack
from .quantized_input_kernels import round_inputs, scaled_product
from .rounded import columns_per_step, describe
from .streamed import StreamedPlain
from .vector import FEW_TOKENS, VectorLinear

TORCH_ALIGNMENT = 16  # `_scaled_mm` takes only so many lines, or a multiple.
ROUNDING_COLUMNS = 2048  # what a block of `round_inputs` takes, unless it needs the whole token

# What one block of `scaled_product` takes. Its three stages fit every card's shared memory.
PRODUCT_TOKENS = 128
FEW_LINES = 64  # while the tokens fit one block, so that there are more blocks
MANY_LINES = 128
PRODUCT_STAGES = 3


class _Inputs(NamedTuple):
    fields: Tensor  # float8 [token, column]
    scales: Tensor  # float32 [token, group]


class FusedRoundedLinear(Linear):
    """One or two tokens are not rounded: reading the weights takes all of their time.

    ``fuses`` allows Hopper's own products.
    """

    def __init__(self, matrix: Quantized, bias: Tensor | None, fuses: bool = True) -> None:
        assert matrix.rounding is not None
        self.bias = bias
        self._rounding = matrix.rounding
        self._weights = unpack(matrix.words, matrix.bits).view(torch.float8_e4m3fn)
        self._scales = matrix.scales.float().contiguous()
        self._group = matrix.group
        self._step = columns_per_step(matrix, matrix.rounding)
        self._unrounded = VectorLinear(self._weights, bias, self._scales, matrix.group)
        self._streamed = StreamedPlain(self._weights, bias, self._scales)
        has_groups = min(matrix.group, self._rounding.group) < WHOLE_ROW
        self._fuses = fuses and not has_groups
        self._suits_torch = (
            not has_groups
            and len(self._weights) % TORCH_ALIGNMENT == 0
            # On Ada, torch 2.11 clears its workspace on the default stream, which no graph holds.
            and generation(self._weights.device) >= HOPPER
        )
        self.name = f"{describe(self._rounding)}, from {FEW_TOKENS + 1} tokens"

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if self._unrounded.suits(len(x)):
            return self._unrounded(x, out)
        return self._product(x, out=out)

    def normed(self, x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
        if self._unrounded.suits(len(x)):
            return self._unrounded.normed(x, norm, out)
        return self._product(x, norm, out)

    def gated(self, x: Tensor, norm: Norm, gelu: bool = False) -> Tensor:
        if self._unrounded.suits(len(x)):
            return self._unrounded.gated(x, norm, gelu)
        if not self._is_streamed(x.dtype, gated=True):
            return gate_mul(self.normed(x, norm), gelu)
        fields, scales = self._round(x, norm)
        out = x.new_empty(len(x), len(self._weights) // 2)
        self._streamed.multiply(fields, out, Around(gated=True, gelu=gelu), scales)
        return out

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        if self._unrounded.suits(len(x)):
            self._unrounded.add_to(residual, x)
        elif self._is_streamed(x.dtype):
            fields, scales = self._round(x)
            self._streamed.multiply(fields, residual, Around(add=True), scales)
        else:
            residual += self(x)

    def takes_gate(self, tokens: int) -> bool:
        """Not where the layer ahead, taken to be like this one, can take in the gate itself.

        Ranks must agree on it. They do, since they split this matrix by inputs, and all have a
        bias or none has.
        """
        fuses_gate = self._is_streamed(torch.bfloat16, gated=True)
        return not self._unrounded.suits(tokens) and not fuses_gate

    def after_gate(self, gate_up: Tensor, gelu: bool = False) -> Tensor:
        return self._product(gate_up, gate_first=True, gelu=gelu)

    def _is_streamed(self, dtype: torch.dtype, gated: bool = False) -> bool:
        return self._fuses and self._streamed.suits(dtype, gated)

    def _round(
        self, x: Tensor, norm: Norm | None = None, gated: bool = False, gelu: bool = False
    ) -> _Inputs:
        tokens = len(x)
        width = self._weights.shape[1]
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

    def _product(
        self,
        x: Tensor,
        norm: Norm | None = None,
        out: Tensor | None = None,
        gate_first: bool = False,
        gelu: bool = False,
    ) -> Tensor:
        """Round ``x``, after any norm or gate, and multiply it."""
        inputs = self._round(x, norm, gate_first, gelu)
        is_streamed = self._is_streamed(x.dtype)
        # With a scale for each row, bfloat16 is the one result that torch gives on every card.
        if not is_streamed and self._suits_torch and x.dtype == torch.bfloat16:
            product = self._torch_product(inputs)
            return product if out is None else out.copy_(product)
        if out is None:
            out = x.new_empty(len(x), len(self._weights))
        if is_streamed:
            self._streamed.multiply(inputs.fields, out, Around(), inputs.scales)
        else:
            self._triton_product(inputs, out)
        return out

    def _torch_product(self, inputs: _Inputs) -> Tensor:
        return torch._scaled_mm(
            inputs.fields,
            self._weights.T,
            scale_a=inputs.scales,
            scale_b=self._scales.view(1, -1),
            bias=self.bias,
            out_dtype=torch.bfloat16,
        )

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
            INPUTS=self._weights.shape[1],
            INPUT_GROUP=self._rounding.group,
            WEIGHT_GROUP=self._group,
            BLOCK_TOKENS=block_tokens,
            BLOCK_LINES=block_lines,
            STEP=self._step,
            num_warps=block_lines // 16,
            num_stages=PRODUCT_STAGES,
            **early_launch(out.device),
        )
