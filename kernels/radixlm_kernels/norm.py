"""`reference.rms_norm` and `reference.add_normed` in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, early_launch, release_next


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, width = x.shape
    out = torch.empty_like(x)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 4), 16)
    _rms_norm[(tokens,)](
        x, weight, out, eps, WIDTH=width, BLOCK=block, num_warps=warps, **early_launch(x.device)
    )
    return out


def add_normed(
    residual: Tensor, x: Tensor, other: Tensor | None, weights: Tensor, eps: float, factor: float
) -> None:
    tokens, width = x.shape
    block = triton.next_power_of_2(width)
    _add_normed[(tokens,)](
        residual,
        x,
        other,
        weights,
        eps,
        factor,
        WIDTH=width,
        BLOCK=block,
        num_warps=min(max(block // 512, 4), 16),
        **early_launch(x.device),
    )


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Normalise one token."""
    release_next(EARLY)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gains = tl.load(weight + columns, inside)

    await_inputs(EARLY)
    vector = tl.load(x + at, inside, 0).to(tl.float32)
    target = out + at
    scale = tl.rsqrt(tl.sum(vector * vector) / WIDTH + eps)
    tl.store(target, vector * scale * gains.to(tl.float32), inside)


@triton.jit
def _add_normed(
    residual: tl.tensor,
    x: tl.tensor,
    other: tl.tensor,
    weights: tl.tensor,
    eps: float,
    factor: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Add to one token's residual."""
    release_next(EARLY)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gains = tl.load(weights + columns, inside, 0)
    if other is not None:
        own_gains = tl.load(weights + WIDTH + columns, inside, 0)
        other_gains = tl.load(weights + 2 * WIDTH + columns, inside, 0)

    await_inputs(EARLY)
    before = tl.load(residual + at, inside, 0).to(tl.float32)
    vector = tl.load(x + at, inside, 0).to(tl.float32)
    if other is not None:
        other_vector = tl.load(other + at, inside, 0).to(tl.float32)
        vector = _normed(vector, own_gains, eps, WIDTH)
        vector += _normed(other_vector, other_gains, eps, WIDTH)
    tl.store(residual + at, (before + _normed(vector, gains, eps, WIDTH)) * factor, inside)


@triton.jit
def _normed(vector: tl.tensor, gains: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    return vector * tl.rsqrt(tl.sum(vector * vector) / WIDTH + eps) * gains.to(tl.float32)
