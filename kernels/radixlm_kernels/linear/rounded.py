"""Products whose inputs are rounded to float8, in plain torch: the CPU's path, and the reference.

It computes what a GPU's float8 product does, but for the order of the sums. It is no faster than
the same weights with inputs that are not rounded.
"""

from math import gcd

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reference import gate_mul, rms_norm
from .plain import Norm
from .quantized import FP8_MAX, WHOLE_ROW, Quantized, QuantizedLinear, Rounding

SMALLEST_PEAK = 1e-12  # A group of zeros still needs a scale.
# How many columns the tensor cores multiply between two scalings.
FEWEST_COLUMNS = 32
MOST_COLUMNS = 128


def columns_per_step(matrix: Quantized, rounding: Rounding) -> int:
    return gcd(matrix.group, rounding.group, MOST_COLUMNS)


def can_round(matrix: Quantized, rounding: Rounding) -> bool:
    """Whether a GPU's kernels take these groups. A CPU keeps the same rule, to compute the same."""
    is_power_of_two = rounding.group.bit_count() == 1
    fills_a_step = columns_per_step(matrix, rounding) >= FEWEST_COLUMNS
    return matrix.kind == "fp8" and is_power_of_two and fills_a_step


def describe(rounding: Rounding) -> str:
    if rounding.scale:
        return "fp8 weights, and inputs by tensor"
    return f"fp8 weights, and inputs by {'row' if rounding.group == WHOLE_ROW else 'block'}"


def round_inputs(x: Tensor, rounding: Rounding) -> tuple[Tensor, Tensor]:
    """Float8s as ``[token, group, column]``, padded with zeros, and ``scales[token, group, 1]``."""
    width = x.shape[1]
    group = min(rounding.group, width)
    groups = F.pad(x.float(), (0, -width % group)).unflatten(1, (-1, group))
    if rounding.scale:
        scales = torch.full_like(groups[:, :, :1], rounding.scale)
    else:
        scales = groups.abs().amax(2, keepdim=True).clamp(min=SMALLEST_PEAK) / FP8_MAX
    return (groups / scales).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn), scales


class RoundedLinear(QuantizedLinear):
    """A norm or a gate ahead of the rounding stays in float32, as it does in the fused kernel."""

    def __init__(self, matrix: Quantized, bias: Tensor | None) -> None:
        super().__init__(matrix, bias)
        assert matrix.rounding is not None
        self._rounding = matrix.rounding
        self.name = f"{describe(matrix.rounding)}, emulated by torch"

    def normed(self, x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
        product = self._multiply(rms_norm(x.float(), norm.weight, norm.eps))
        return product.to(x.dtype) if out is None else out.copy_(product)

    def takes_gate(self, tokens: int) -> bool:
        return True

    def after_gate(self, gate_up: Tensor, gelu: bool = False) -> Tensor:
        return self._multiply(gate_mul(gate_up.float(), gelu)).to(gate_up.dtype)

    def _multiply(self, x: Tensor) -> Tensor:
        fields, scales = round_inputs(x, self._rounding)
        rounded = (fields.float() * scales).flatten(1)[:, : x.shape[1]]
        return super()._multiply(rounded.contiguous()).to(x.dtype)
