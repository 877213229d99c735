"""Guards against a fault of older assemblers, in products of weights widened in registers.

Hopper reads those registers while the loop goes on. Before CUDA 13.3, ptxas may give them other
work too soon, and results are wrong. See https://github.com/triton-lang/triton/issues/9433.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import get_ptxas

from .launch import HOPPER, generation

MENDED_PTXAS = (13, 3)


def has_hazard(device: torch.device) -> bool:
    return generation(device) == HOPPER and hopper_ptxas() < MENDED_PTXAS


@cache
def hopper_ptxas() -> tuple[int, ...]:
    """The version of the assembler that Triton runs for Hopper."""
    return tuple(int(part) for part in get_ptxas(10 * HOPPER).version.split("."))


@triton.jit
def finished(total: tl.tensor) -> tl.tensor:
    """Make Triton wait for a product, by a use of it that compiles to nothing."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, False, 1)


@triton.jit
def await_products(WAIT: tl.constexpr) -> None:
    """End a loop's turn with no product running. Unlike `finished`, it lets them overlap within."""
    if WAIT:
        instruction: tl.constexpr = "wgmma.wait_group.sync.aligned 0; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(instruction, "=r", [], tl.int32, False, 1)
