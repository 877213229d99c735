"""Qwen3: Qwen2's windows, and a norm over each query and key head."""

from ...checkpoint.rope import Rope
from ..specs.model import LayerSpec
from .base import Flag
from .qwen2 import Qwen2


class Qwen3(Qwen2, kw_only=True):
    head_dim: int | None = 128
    attention_bias: Flag = False

    def layer(self, index: int, rope: Rope) -> LayerSpec:
        bias = bool(self.attention_bias)
        mixer = self.attention(
            rope, window=self.window(index), qkv_bias=bias, out_bias=bias, head_norms=True
        )
        return LayerSpec(mixer=mixer, mlp=self.mlp())
