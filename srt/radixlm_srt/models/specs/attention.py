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
    rope: Rope | None = None  # None where transformers' code rotates the heads
    qkv_bias: bool = False
    out_bias: bool = False
    head_norms: bool = False  # whether each query and key head is normed before it is rotated
    shares_with: int | None = None  # an earlier layer, whose keys and values this one reads

    @property
    def qkv(self) -> tuple[Matrix, ...]:
        def projection(name: str, heads: int) -> Matrix:
            outputs = heads * self.head_size
            return Matrix(name, outputs, self.hidden, self.qkv_bias, split="outputs", units=heads)

        return (
            projection("self_attn.q_proj", self.heads),
            projection("self_attn.k_proj", self.kv_heads),
            projection("self_attn.v_proj", self.kv_heads),
        )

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
