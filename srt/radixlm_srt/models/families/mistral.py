"""Mistral: Llama without biases, and with a sliding window."""

from ...checkpoint.rope import Rope
from ..specs.model import LayerSpec
from .base import Family


class Mistral(Family, kw_only=True):
    max_position_embeddings: int = 131072
    num_key_value_heads: int | None = 8
    sliding_window: int | None = 4096

    def layer(self, index: int, rope: Rope) -> LayerSpec:
        window = self.sliding_window if self.slides(index, default=True) else None
        return LayerSpec(mixer=self.attention(rope, window=window or 0), mlp=self.mlp())
