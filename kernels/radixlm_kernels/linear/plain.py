"""Linear layers in plain torch: the CPU's path, and the definition that `fused_linear` is tested against."""

import platform
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reference import rms_norm, silu_mul


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Linear:
    """A matrix, with the steps that a decoder puts around one, so that a subclass can fuse them."""

    name = "torch"

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        result = self._multiply(x)
        return result if out is None else out.copy_(result)

    def normed(self, x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
        return self(rms_norm(x, *norm), out)

    def gated(self, x: Tensor, norm: Norm) -> Tensor:
        """SiLU of the first half of `normed`, times its second half."""
        return silu_mul(self.normed(x, norm))

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        residual += self(x)

    def _multiply(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class OneDnnLinear(Linear):
    """torch's own call packs the weights again each time, which costs more than a small batch's product."""

    name = "oneDNN"

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(torch.ops.mkldnn._reorder_linear_weight(weight, 16), bias)

    def _multiply(self, x: Tensor) -> Tensor:
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, self.weight, self.bias, "none", [], "")
        return product


class Joined(Linear):
    """Projections of one input that could not be stacked into one matrix."""

    def __init__(self, parts: list[Linear]) -> None:
        self._parts, self.name = parts, f"apart: {' and '.join(dict.fromkeys(part.name for part in parts))}"

    def normed(self, x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
        return torch.cat([part.normed(x, norm) for part in self._parts], 1, out=out)


def has_onednn(dtype: torch.dtype) -> bool:
    if platform.machine() not in ("x86_64", "AMD64"):
        return False
    # The operators are private to torch, and a processor may lack the dtype: try them.
    try:
        OneDnnLinear(torch.ones(16, 16, dtype=dtype), None)(torch.ones(1, 16, dtype=dtype))
    except (AttributeError, RuntimeError):
        return False
    return True
