"""What the Triton kernels share: starting early, and the sizes of a launch.

On Hopper and later a kernel starts while those ahead of it still run (programmatic dependent
launch). Until it calls `await_inputs`, it may read only what was written before the embedding,
and may write nothing. A kernel that calls `release_next` only after its wait lets the next read
more: all that was written before it.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

HOPPER = 9  # as a compute capability's major number
SMALLEST_DOT_SIDE = 16
INTERPRETER_MULTIPROCESSORS = 3  # Triton's interpreter, on a CPU, acts as a few.


@cache
def early_launch(device: torch.device) -> dict[str, Any]:
    """The keywords for a launch that starts early, if the device can: EARLY says whether."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= HOPPER:
        return {"EARLY": True, "launch_pdl": True}
    return {"EARLY": False}


@triton.jit
def release_next(EARLY: tl.constexpr) -> None:
    """Let the next kernel start."""
    if EARLY:
        gdc_launch_dependents()


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    """Wait until the kernel ahead has ended."""
    if EARLY:
        gdc_wait()


@cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return INTERPRETER_MULTIPROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


def dot_side(size: int) -> int:
    """The smallest side of a `tl.dot` that holds so many."""
    return max(1 << (size - 1).bit_length(), SMALLEST_DOT_SIDE)
