"""The spec of a Gated DeltaNet block, which keeps a state in place of keys and values."""

from itertools import accumulate
from typing import Self

import msgspec

from .base import Matrix, StateCache, Within


class DeltaNetSpec(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """A key head goes to one rank, together with the value heads that it serves."""

    hidden: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # the tokens that its convolution reads
    interleaved: bool = False  # whether two matrices hold all projections, key head by key head

    @property
    def qkvz(self) -> tuple[Matrix, ...]:
        """The queries, the keys, the values, and the gates of the result."""
        keys = self.key_heads * self.key_size
        values = self.value_heads * self.value_size
        if self.interleaved:
            return self._parts("in_proj_qkvz", keys, keys, values, values)
        return (*self._parts("in_proj_qkv", keys, keys, values), *self._parts("in_proj_z", values))

    @property
    def ba(self) -> tuple[Matrix, ...]:
        """For each value head, how strongly a token is written and how fast the state decays."""
        heads = self.value_heads
        if self.interleaved:
            return self._parts("in_proj_ba", heads, heads)
        return (*self._parts("in_proj_b", heads), *self._parts("in_proj_a", heads))

    @property
    def out(self) -> Matrix:
        inputs = self.value_heads * self.value_size
        return Matrix("linear_attn.out_proj", self.hidden, inputs, False, "inputs", self.key_heads)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (*self.qkvz, *self.ba, self.out)

    @property
    def cache(self) -> StateCache:
        return StateCache(
            self.key_heads, self.value_heads, self.key_size, self.value_size, self.taps
        )

    def indivisible(self, ranks: int) -> str | None:
        return f"{self.key_heads} recurrent key heads" if self.key_heads % ranks else None

    def shard(self, ranks: int) -> Self:
        return msgspec.structs.replace(
            self, key_heads=self.key_heads // ranks, value_heads=self.value_heads // ranks
        )

    def _parts(self, stored_name: str, *widths: int) -> tuple[Matrix, ...]:
        """The matrices, of so many outputs each, that are stored as one."""
        name = f"linear_attn.{stored_name}"
        heads = self.key_heads
        stored = sum(widths)
        parts = []
        for width, start in zip(widths, accumulate(widths, initial=0), strict=False):
            if self.interleaved:
                within = Within(stored, first=start // heads, stride=stored // heads)
            else:
                within = Within(stored, first=start, stride=width // heads)
            parts.append(Matrix(name, width, self.hidden, False, "outputs", heads, within))
        return tuple(parts)
