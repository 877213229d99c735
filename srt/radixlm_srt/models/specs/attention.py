"""The spec of a causal attention block."""

from typing import Self

import msgspec

from ...checkpoint.rope import Rope
from .base import KvCache, Matrix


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
    shares_with: int | None = None  # an earlier layer, whose keys and values this one reads

    @property
    def qkv(self) -> tuple[Matrix, ...]:
        def projection(name: str, heads: int) -> Matrix:
            outputs = heads * self.head_size
            return Matrix(name, outputs, self.hidden, self.qkv_bias, split="outputs", units=heads)

        queries = projection("self_attn.q_proj", self.heads)
        if self.shares_with is not None:
            return (queries,)
        keys = projection("self_attn.k_proj", self.kv_heads)
        if not self.own_values:
            return (queries, keys)
        return (queries, keys, projection("self_attn.v_proj", self.kv_heads))

    @property
    def out(self) -> Matrix:
        inputs = self.heads * self.head_size
        return Matrix(
            "self_attn.o_proj", self.hidden, inputs, self.out_bias, split="inputs", units=self.heads
        )

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (*self.qkv, self.out)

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
