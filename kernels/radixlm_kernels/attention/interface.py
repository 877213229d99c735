"""What an attention kernel is told about a step."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from ..arrays import Ints

LONG_SPAN = 128  # tokens. FlashInfer's prefill kernel works in tiles of this many, and wastes what they lack.
GATHERED_TOKENS = 2**16  # bounds its copy of one layer's keys and values

# (end, parent, rows): those rows have the same first `end` tokens. A parent is an earlier group that holds them, or -1.
Groups = Sequence[tuple[int, int, tuple[int, ...]]]


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


class Spans(NamedTuple):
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

    def plan(self, batch: Spans, groups: Groups, tokens: int) -> None:
        """Prepare one step. Any ``tokens`` beyond the batch's are a graph's padding."""

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, variant: Variant = PLAIN) -> None:
        """Attend ``q[token, head, :]`` causally over one layer's ``keys[slot, head, :]`` and ``values``."""
