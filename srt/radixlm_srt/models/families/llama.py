"""Llama: attention over all keys, and a gated MLP."""

from ...checkpoint.rope import Rope
from ..specs.model import LayerSpec
from .base import Family, Flag


class Llama(Family, kw_only=True):
    max_position_embeddings: int = 2048
    attention_bias: Flag = False
    mlp_bias: Flag = False

    def layer(self, index: int, rope: Rope) -> LayerSpec:
        bias = bool(self.attention_bias)
        return LayerSpec(
            mixer=self.attention(rope, qkv_bias=bias, out_bias=bias),
            mlp=self.mlp(bias=bool(self.mlp_bias)),
        )
