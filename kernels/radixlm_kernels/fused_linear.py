"""Linear layers on a GPU: cuBLAS, or for a few tokens a Triton kernel with the steps around it fused in.

A few tokens' product takes as long as its weights take to read. Each block of threads loads its rows of them
into registers before it waits for the kernel ahead, so memory stays busy from one kernel to the next.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import fused
from .fused import await_inputs, early_launch, release_next
from .linear import Linear, Norm

FEW_TOKENS = 4
MOST_INPUTS = 2**15  # a row of weights must fit a block's registers


@triton.jit(do_not_specialize=["count"])
def _product(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    eps: float,
    count: int,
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
        at = tl.minimum(token, count - 1)
        vector = tl.load(x + at * INPUTS + columns, inside, 0).to(tl.float32)
        if ADD:
            residual = tl.load(out + at * OUTPUTS + clamped).to(tl.float32)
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
        tl.store(out + token * OUTPUTS + rows, result, rows < tl.where(token < count, OUTPUTS, 0))


def block_shape(block: int, gated: bool, tokens: int) -> tuple[int, int]:
    """The rows that a block of threads takes, and its warps."""
    weights = max(min(8 * block, 16384), block << gated)
    return weights // block >> gated, min(max(weights // 2048, 1), 16)


class CublasLinear(Linear):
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
    def normed(self, x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
        return self._product(x, norm, out) if self._suits(x) else super().normed(x, norm, out)

    def gated(self, x: Tensor, norm: Norm) -> Tensor:
        return self._product(x, norm, gated=True) if self._suits(x) else super().gated(x, norm)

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
        tokens, block = triton.next_power_of_2(count), triton.next_power_of_2(inputs)
        rows, warps = block_shape(block, gated, tokens)
        shape = (outputs, inputs, tokens, rows, block, gated, add)
        _product[(triton.cdiv(outputs, rows),)](
            x, self.weight, self.bias, gains, out, eps, count, *shape, num_warps=warps, **early_launch(x.device)
        )
        return out
