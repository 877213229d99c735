"""Qwen2: biases on queries, keys and values, and optionally a window in the later layers."""

from ...checkpoint.rope import Rope
from ..specs.model import LayerSpec
from .base import Family, Flag


class Qwen2(Family, kw_only=True):
    max_position_embeddings: int = 32768
    num_key_value_heads: int | None = 32
    use_sliding_window: Flag = False
    sliding_window: int | None = 4096
    max_window_layers: int | None = 28  # the first layers, which have no window

    def layer(self, index: int, rope: Rope) -> LayerSpec:
        mixer = self.attention(rope, window=self.window(index), qkv_bias=True)
        return LayerSpec(mixer=mixer, mlp=self.mlp())

    def window(self, index: int) -> int:
        if not self.use_sliding_window or not self.sliding_window:
            return 0
        is_late = index >= (self.max_window_layers or 0)
        return self.sliding_window if self.slides(index, default=is_late) else 0
