"""The spec of a causal attention block."""

from typing import Self

import msgspec

from ...checkpoint.rope import Rope
from .base import KvCache, Matrix, Within


class AttentionSpec(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    window: int = 0  # how many keys a query sees, or 0 for all
    softcap: float = 0.0  # the bound that scores are squeezed under, or 0 for none
    scale: float = 0.0  # of the scores, or 0 for one over the root of the head size
    sinks: bool = False  # whether each head has a score of its own that takes weight from the keys
    rope: Rope | None = None  # None where transformers' code rotates the heads
    qkv_bias: bool = False
    out_bias: bool = False
    head_norms: bool = False  # whether each query and key head is normed before it is rotated
    value_norm: bool = False  # whether each value head is normed
    own_values: bool = True  # If not, the keys' projection gives the values too.
    out_norm: bool = False  # whether the result is normed before it is added
    gated: bool = False  # whether the queries' projection also gives a gate for the result
    shares_with: int | None = None  # an earlier layer, whose keys and values this one reads

    @property
    def qkv(self) -> tuple[Matrix, ...]:
        queries = self._projection("q_proj", self.heads, self.head_order, has_gates=self.gated)
        if self.shares_with is not None:
            return (queries,)
        keys = self._projection("k_proj", self.kv_heads, self.head_order)
        if not self.own_values:
            return (queries, keys)
        return (queries, keys, self._projection("v_proj", self.kv_heads))

    @property
    def gate(self) -> Matrix:
        """Each head's gates are stored after its queries."""
        after_queries = tuple(range(self.head_size, 2 * self.head_size))
        return self._projection("q_proj", self.heads, after_queries, has_gates=True)

    @property
    def head_order(self) -> tuple[int, ...]:
        """The order in which a query or key head's numbers are loaded, or none for the stored one.

        Kernels pair a head's two halves. So where RoPE takes only a part, each half of that part
        leads a half of the head. Scores are the same in any order that queries and keys share.
        """
        size = self.head_size
        rotated = self.rope.rotated(size) if self.rope else size
        if rotated == size:
            return ()
        middle = (rotated + size) // 2  # of the numbers that are not rotated
        low = (*range(rotated // 2), *range(rotated, middle))
        high = (*range(rotated // 2, rotated), *range(middle, size))
        return low + high

    @property
    def out(self) -> Matrix:
        inputs = self.heads * self.head_size
        return Matrix(
            "self_attn.o_proj", self.hidden, inputs, self.out_bias, split="inputs", units=self.heads
        )

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (*self.qkv, self.gate, self.out) if self.gated else (*self.qkv, self.out)

    @property
    def cache(self) -> KvCache:
        return KvCache(self.kv_heads, self.head_size, self.window)

    def window_within(self, context_length: int) -> int:
        """The window, or 0 if no request could outgrow it."""
        return self.window if self.window < context_length else 0

    def indivisible(self, ranks: int) -> str | None:
        if self.heads % ranks:
            return f"{self.heads} query heads"
        # With fewer KV heads than ranks, neighbouring ranks hold copies of one.
        if self.kv_heads % ranks and ranks % self.kv_heads:
            return f"{self.kv_heads} KV heads"
        return None

    def shard(self, ranks: int) -> Self:
        kv_heads = max(self.kv_heads // ranks, 1)
        return msgspec.structs.replace(self, heads=self.heads // ranks, kv_heads=kv_heads)

    def _projection(
        self, name: str, heads: int, order: tuple[int, ...] = (), has_gates: bool = False
    ) -> Matrix:
        stride = 2 * self.head_size if has_gates else self.head_size
        within = Within(heads * stride, 0, stride, order) if order or has_gates else None
        outputs = heads * self.head_size
        name = f"self_attn.{name}"
        return Matrix(name, outputs, self.hidden, self.qkv_bias, "outputs", heads, within)
