"""Linear layers on a GPU: cuBLAS, or a kernel of ours that takes in the steps around it."""

import torch
from torch import Tensor

from ..activation import gate_mul
from ..norm import rms_norm
from .plain import Around, Linear, Norm
from .streamed import StreamedPlain
from .streamed_plan import MOST_TOKENS
from .vector import VectorLinear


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


class FusedLinear(CublasLinear):
    """Takes a fused kernel where one is faster as a rule, and cuBLAS for the rest."""

    name = "cuBLAS and fused kernels"

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        self._few = VectorLinear(weight, bias)
        self._streamed = StreamedPlain(weight, bias)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if self._few.suits(len(x)):
            return self._few(x, out)
        if not self._is_streamed(x):
            return super().__call__(x, out)
        if out is None:
            out = x.new_empty(len(x), len(self.weight))
        self._streamed.multiply(x, out, Around())
        return out

    def normed(self, x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
        if self._few.suits(len(x)):
            return self._few.normed(x, norm, out)
        return super().normed(x, norm, out)

    def gated(self, x: Tensor, norm: Norm, gelu: bool = False) -> Tensor:
        if self._few.suits(len(x)):
            return self._few.gated(x, norm, gelu)
        if not self._streamed.suits(x.dtype, gated=True):
            return super().gated(x, norm, gelu)
        normed = rms_norm(x, norm.weight, norm.eps)
        out = x.new_empty(len(x), len(self.weight) // 2)
        self._streamed.multiply(normed, out, Around(gated=True, gelu=gelu))
        return out

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        if self._few.suits(len(x)):
            self._few.add_to(residual, x)
        elif self._is_streamed(x):
            self._streamed.multiply(x, residual, Around(add=True))
        else:
            super().add_to(residual, x)

    def _is_streamed(self, x: Tensor) -> bool:
        """Past one tile of tokens, with no gate to take in, cuBLAS is as fast or faster."""
        return len(x) <= MOST_TOKENS and self._streamed.suits(x.dtype)
