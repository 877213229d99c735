"""Host arrays: building them, and copying them to the device."""

from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int32]
Counts = TypeVar("Counts", int, Ints)


def ceil_div(dividend: Counts, divisor: Counts | int) -> Counts:
    return -(-dividend // divisor)


def offsets(lengths: NDArray[Any]) -> Ints:
    """Where each length starts when they are laid end to end, and then where the last one ends."""
    result = np.zeros(len(lengths) + 1, np.int32)
    lengths.cumsum(out=result[1:])
    return result


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """Each ``range(start, start + length)``, end to end."""
    if len(starts) == 1:  # A lone request waits for the host, and this is several times as fast.
        start = starts.item()
        return np.arange(start, start + lengths.item(), dtype=np.int32)
    bounds = offsets(lengths)
    result = np.arange(bounds[-1], dtype=np.int32)
    result += (starts - bounds[:-1]).repeat(lengths)
    return result


def staged(array: NDArray[Any], device: torch.device) -> Tensor:
    """A host tensor that can be copied to ``device`` without blocking.

    Each call takes its own pinned block, which torch does not hand out again until the copy has
    ended.
    """
    if device.type != "cuda":
        return torch.from_numpy(array)
    pinned = torch.empty(array.shape, dtype=torch.from_numpy(array).dtype, pin_memory=True)
    # Copy with numpy: torch's own copy would wake its thread pool, whose threads then spin.
    pinned.numpy()[...] = array
    return pinned


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Queue a copy to ``device``, without waiting for it."""
    return staged(array, device).to(device, non_blocking=True)
