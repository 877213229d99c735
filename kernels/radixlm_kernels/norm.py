"""`reference.rms_norm` in Triton."""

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
