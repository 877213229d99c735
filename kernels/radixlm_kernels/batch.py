"""What an attention kernel is told about a step, and how host arrays reach the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

LONG_SPAN = 128  # tokens. FlashInfer's prefill kernel works in tiles of this many, and wastes what they lack.
GATHERED_TOKENS = 2**16  # bounds its copy of one layer's keys and values

Ints = NDArray[np.int32]
# (end, parent, rows): those rows have the same first `end` tokens. A parent is an earlier group that holds them, or -1.
Groups = Sequence[tuple[int, int, tuple[int, ...]]]


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


class Batch(NamedTuple):
    """Span i computes positions ``starts[i]:ends[i]`` of row ``rows[i]``. The shortest come first."""

    rows: Ints
    starts: Ints
    ends: Ints


class Variant(NamedTuple):
    """How one layer attends. Zero turns either off."""

    window: int = 0  # A query sees the last so many keys, its own among them.
    softcap: float = 0.0  # Scores become softcap * tanh(score / softcap).


PLAIN = Variant()


class Attention(Protocol):
    """It is made with the table in which ``[row, position]`` is a KV slot."""

    plan_reads_table: bool  # Otherwise a step's new slots need not be there before the call.

    def plan(self, batch: Batch, groups: Groups, tokens: int) -> None:
        """Prepare one step. Any ``tokens`` beyond the batch's are a graph's padding."""

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, variant: Variant = PLAIN) -> None:
        """Attend ``q[token, head, :]`` causally over one layer's ``keys[slot, head, :]`` and ``values``."""


def offsets(lengths: NDArray[Any]) -> Ints:
    result = np.zeros(len(lengths) + 1, np.int32)
    lengths.cumsum(out=result[1:])
    return result


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """Each ``range(start, start + length)``, end to end."""
    bounds = offsets(lengths)
    result = np.arange(bounds[-1], dtype=np.int32)
    result += (starts - bounds[:-1]).repeat(lengths)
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
