"""`reference.silu_mul` in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from .arrays import ceil_div
from .launch import await_inputs, early_launch, release_next

BLOCK = 1024


def silu_mul(gate_up: Tensor) -> Tensor:
    tokens = gate_up.shape[0]
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    grid = (tokens * ceil_div(width, BLOCK),)
    _silu_mul[grid](gate_up, out, WIDTH=width, BLOCK=BLOCK, **early_launch(out.device))
    return out


@triton.jit
def _silu_mul(
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Compute one block of one token's columns."""
    release_next(EARLY)
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH

    await_inputs(EARLY)
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (token * 2 + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)
