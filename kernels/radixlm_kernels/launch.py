"""What the kernels share: what the card has, and starting early.

On Hopper and later a kernel starts while those ahead of it still run (programmatic dependent
launch). Until it calls `await_inputs`, it may read only what was written before the embedding,
and may write nothing. A kernel that calls `release_next` only after its wait lets the next read
more: all that was written before it.

The rule also holds when the kernel ahead is torch's. Its last writes may still be on the way when
ours starts, which would then read old values, though seldom.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# The major numbers of compute capabilities.
AMPERE = 8
HOPPER = 9
BLACKWELL = 10  # the data-centre cards, which have as much shared memory as Hopper

SMALLEST_DOT_SIDE = 16
COPY_ALIGNMENT = 16  # bytes. Hopper's copy engine takes only lines of so many, or a multiple.
PREFETCH = tl.constexpr(
    "{ .reg .pred wanted; setp.gt.s32 wanted, $2, 0; mov.b32 $0, 0;"
    " @wanted cp.async.bulk.prefetch.L2.global [$1], $2; }"
)
PREFETCH_LINE = tl.constexpr(
    "{ .reg .pred wanted; setp.gt.s32 wanted, $2, 0; mov.b32 $0, 0;"
    " @wanted prefetch.global.L2 [$1]; }"
)


class Card(NamedTuple):
    """All that a launch's settings may depend on."""

    generation: int  # the major number of its compute capability
    multiprocessors: int
    shared_memory: int  # the most bytes that a block may have


INTERPRETER = Card(AMPERE, multiprocessors=3, shared_memory=99 * 1024)


@cache
def read_card(device: torch.device) -> Card:
    """Kernels ask through the functions below, so a test that replaces this one changes cards."""
    if device.type != "cuda":
        return INTERPRETER
    properties: Any = torch.cuda.get_device_properties(device)  # Its stub lacks the last of these.
    return Card(
        generation=properties.major,
        multiprocessors=properties.multi_processor_count,
        shared_memory=properties.shared_memory_per_block_optin,
    )


def generation(device: torch.device) -> int:
    return read_card(device).generation


def multiprocessors(device: torch.device) -> int:
    return read_card(device).multiprocessors


def shared_memory(device: torch.device) -> int:
    return read_card(device).shared_memory


@cache
def early_launch(device: torch.device) -> dict[str, Any]:
    """The keywords for a launch that starts early, if the device can: EARLY says whether."""
    if generation(device) >= HOPPER:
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


@triton.jit
def prefetch(starts: tl.tensor, sizes: tl.tensor, EARLY: tl.constexpr) -> None:
    """Ask the L2 cache for so many bytes from each start, in multiples of 16, or for none."""
    if EARLY:
        tl.inline_asm_elementwise(PREFETCH, "=r,l,r", [starts, sizes], tl.int32, False, 1)


@triton.jit
def prefetch_line(cells: tl.tensor, wanted: tl.tensor) -> None:
    """Ask the L2 cache for the lines that hold the wanted cells."""
    flags = wanted.to(tl.int32)
    tl.inline_asm_elementwise(PREFETCH_LINE, "=r,l,r", [cells, flags], tl.int32, False, 1)


def dot_side(size: int) -> int:
    """The smallest side of a `tl.dot` that holds so many."""
    return max(1 << (size - 1).bit_length(), SMALLEST_DOT_SIDE)
