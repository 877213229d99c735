"""What an attention kernel is told about a step."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from ..arrays import Ints

# Tokens. FlashInfer's prefill kernel works in tiles of this many, and wastes what they lack.
LONG_SPAN = 128
# The most keys and values of one layer that are copied side by side for that kernel.
GATHERED_TOKENS = 2**16
GATHER_FROM = 1024  # Copying them pays where spans have so many tokens, on average.
FLASHINFER_HEAD_SIZES = (64, 128, 256)
SHARED_TOKENS = 4096  # Tree attention has room for at least so many tokens in groups.

# Each group is (end, parent, rows): those rows have the same first `end` tokens. The parent is
# the index of an earlier group that holds them, or -1.
Groups = Sequence[tuple[int, int, tuple[int, ...]]]


def stays_on_triton(head_size: int, window: int) -> bool:
    """Whether FlashInfer has nothing to offer such a kind, so that its absence is no fault.

    A window leaves too little work to repay a build, and fa3 has no kernel for larger heads.
    """
    return window > 0 or head_size > max(FLASHINFER_HEAD_SIZES)


class Heads(NamedTuple):
    """How many query heads and KV heads a layer has, and the size of each."""

    query: int
    kv: int
    size: int

    @property
    def per_kv(self) -> int:
        """How many query heads read one KV head."""
        return self.query // self.kv


class Spans(NamedTuple):
    """Span i computes positions ``starts[i]:ends[i]`` of row ``rows[i]``, the shortest first."""

    rows: Ints
    starts: Ints
    ends: Ints

    def oldest(self, window: int) -> Ints:
        """The position of the first key that each span sees."""
        if not window:
            return np.zeros_like(self.starts)
        return np.maximum(self.starts - (window - 1), 0)


class Variant(NamedTuple):
    """How one layer attends. Zero turns a window or a cap off."""

    window: int = 0  # A query sees the last so many keys, its own among them.
    softcap: float = 0.0  # Scores become softcap * tanh(score / softcap).
    scale: float = 0.0  # of the products of queries and keys. Zero means size ** -0.5.
    # A float32 logit for each query head, which joins the softmax's denominator and has no value.
    sinks: Tensor | None = None

    def scale_for(self, size: int) -> float:
        return self.scale or float(size**-0.5)


PLAIN = Variant()


class Attention(Protocol):
    """Attention over the KV pool: planned once a step, then called once a layer.

    It is made with the table in which ``[row, position]`` is a KV slot. If it is made with a
    window too, every call's variant has that window, and a row's cells are valid only from
    ``span.start - window + 1`` on. Earlier ones may point anywhere, and are never followed.
    """

    # Whether a step's new slots must be in the table before `plan`, not only before the call.
    plan_reads_table: bool

    def plan(self, spans: Spans, groups: Groups, tokens: int) -> None:
        """Prepare one step. Any ``tokens`` beyond those of the spans are a graph's padding."""

    def __call__(
        self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, variant: Variant = PLAIN
    ) -> None:
        """Attend ``q[token, head]`` causally over a layer's ``keys[slot, head]`` and ``values``."""
