"""Gemma 4: Gemma 3 with normed values, and larger heads in the layers that see all keys.

The larger models take those layers' values from their keys, and one has experts beside each MLP.
The smaller ones give each layer an input of its own, and their last layers keep no keys.
"""

import msgspec
from msgspec.structs import replace

from ...checkpoint.config import FULL, SLIDING, Config, refuse
from ...checkpoint.rope import Rope, read_rope
from ..specs.attention import AttentionSpec
from ..specs.experts import MlpAndExpertsSpec
from ..specs.layer_input import LayerInputSpec
from ..specs.model import DecoderSpec, LayerSpec
from .base import Flag
from .gemma import Gemma

DEFAULT_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
HEAD_SETTINGS = {"head_dim", "num_key_value_heads"}


class Gemma4(Gemma, kw_only=True):
    vocab_size: int = 262_144
    num_hidden_layers: int = 30
    sliding_window: int = 512
    global_head_dim: int = 512
    num_global_key_value_heads: int | None = None
    per_layer_config: dict[str, Config] | None = None  # where newer files keep those two
    attention_k_eq_v: Flag = False
    num_kv_shared_layers: int = 0
    use_double_wide_mlp: Flag = False  # in the layers that share
    hidden_size_per_layer_input: int | None = 256
    vocab_size_per_layer_input: int = 262_144
    enable_moe_block: Flag = False
    num_experts: int | None = None
    top_k_experts: int | None = None
    moe_intermediate_size: int | None = None

    def decoder(self) -> DecoderSpec:
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input != self.vocab_size:
            refuse("has a vocab_size_per_layer_input that is not its vocab_size")
        # Checkpoints keep these for the layers that share, which never use them.
        sharing = range(self.num_hidden_layers - self.num_kv_shared_layers, self.num_hidden_layers)
        unused = [rf"^model\.layers\.{index}\.self_attn\.[kv]_(proj|norm)\." for index in sharing]
        decoder = super().decoder()
        return replace(decoder, ignored=(*decoder.ignored, *unused))

    def layer_type(self, index: int) -> str:
        return FULL if index == self.num_hidden_layers - 1 else super().layer_type(index)

    def rope(self, config: Config, index: int) -> Rope:
        given = (config.get("rope_parameters") or DEFAULT_ROPES)[self.layer_type(index)]
        return read_rope({"rope_parameters": given}, self.max_position_embeddings)

    def layer(self, index: int, rope: Rope) -> LayerSpec:
        mixer = self._attention(index, rope)
        is_wide = self.use_double_wide_mlp and mixer.shares_with is not None
        width = self.hidden_size_per_layer_input
        own_input = LayerInputSpec(hidden=self.hidden_size, width=width) if width else None
        mlp = self.gelu_mlp(self.intermediate_size * (2 if is_wide else 1), scaled=not own_input)
        if not self.enable_moe_block:
            return LayerSpec(mixer, mlp, own_input)
        experts = self.experts(
            self.moe_intermediate_size or 0,
            self.num_experts or 0,
            self.top_k_experts or 0,
            gate="gelu_tanh",
        )
        return LayerSpec(mixer, MlpAndExpertsSpec(mlp=mlp, experts=experts), own_input)

    def _attention(self, index: int, rope: Rope) -> AttentionSpec:
        bias = bool(self.attention_bias)
        slides = self.layer_type(index) == SLIDING
        return replace(self, **self._own_heads(index)).attention(
            rope,
            window=self.sliding_window if slides else 0,
            scale=1.0,
            qkv_bias=bias,
            out_bias=bias,
            head_norms=True,
            value_norm=True,
            own_values=slides or not self.attention_k_eq_v,
            shares_with=self._source_of_keys(index),
            out_norm=True,
        )

    def _own_heads(self, index: int) -> dict[str, int]:
        """The settings in which a layer's heads differ from the model's."""
        if self.per_layer_config is not None:
            by_index = {int(key): settings for key, settings in self.per_layer_config.items()}
            own = by_index.get(index, {})
            for name in sorted(own.keys() - HEAD_SETTINGS):
                refuse(f"sets {name} for each layer")
            return msgspec.convert(own, dict[str, int])
        if self.layer_type(index) == SLIDING:
            return {}
        own = {"head_dim": self.global_head_dim}
        if self.attention_k_eq_v and self.num_global_key_value_heads:
            own["num_key_value_heads"] = self.num_global_key_value_heads
        return own

    def _source_of_keys(self, index: int) -> int | None:
        """For a layer that shares, the last one of its type that does not."""
        keeping = range(self.num_hidden_layers - self.num_kv_shared_layers)
        if index in keeping:
            return None
        alike = [other for other in keeping if self.layer_type(other) == self.layer_type(index)]
        if not alike or self._own_heads(alike[-1]) != self._own_heads(index):
            refuse("shares keys that none of its layers makes (num_kv_shared_layers)")
        return alike[-1]


class Gemma4Unified(Gemma4, kw_only=True):
    """The 12B, which has no towers. Its text half is a dense Gemma 4 with other defaults."""

    max_position_embeddings: int = 262_144
    sliding_window: int = 1024
    hidden_size_per_layer_input: int | None = 0
