"""What an attention kernel is told about a step, and how host arrays reach the device."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int32]


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


class Batch(NamedTuple):
    """Span i computes positions ``starts[i]:ends[i]`` of row ``rows[i]``. One-token spans come first."""

    rows: Ints
    starts: Ints
    ends: Ints


class Attention(Protocol):
    def plan(self, batch: Batch, table: Tensor) -> None:
        """Prepare one step. ``table[row, position]`` is a KV slot, and already holds the step's new ones."""

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend ``q[token, head, :]`` causally over one layer's ``keys[slot, head, :]`` and ``values``."""


def offsets(lengths: Ints) -> Ints:
    result = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=result[1:])
    return result


def staged(array: NDArray[Any], device: torch.device) -> Tensor:
    """A host tensor that can be copied to ``device`` without blocking.

    Each call takes its own pinned block, which torch does not hand out again until the copy has ended.
    """
    if device.type != "cuda":
        return torch.from_numpy(array)
    pinned = torch.empty(array.shape, dtype=torch.from_numpy(array).dtype, pin_memory=True)
    pinned.numpy()[...] = array  # torch's own copy would wake its thread pool, whose threads then spin.
    return pinned


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)
