"""Gemma 3: five layers with a window to each without, and RoPE of its own for either kind."""

from msgspec.structs import replace

from ...checkpoint.config import SLIDING, Config
from ...checkpoint.rope import Rope, read_rope
from ..specs.model import DecoderSpec, LayerSpec
from .gemma import Gemma


class Gemma3(Gemma, kw_only=True):
    vocab_size: int = 262_208
    num_hidden_layers: int = 26
    sliding_window: int | None = 4096
    query_pre_attn_scalar: float = 256
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4

    has_bridge = True

    def decoder(self) -> DecoderSpec:
        decoder = replace(super().decoder(), norm_offset=1.0)
        # transformers caps the logits only of a model that has nothing but text.
        return decoder if self.model_type == "gemma3_text" else replace(decoder, logit_cap=0.0)

    def rope(self, config: Config, index: int) -> Rope:
        kind = self.layer_type(index)
        given = (config.get("rope_parameters") or {}).get(kind) or {}
        if kind == SLIDING:
            theta = self.rope_local_base_freq
        else:
            theta = self.rope_theta
            given = given | (config.get("rope_scaling") or {})
        return read_rope({"rope_parameters": given}, self.max_position_embeddings, theta)

    def layer(self, index: int, rope: Rope) -> LayerSpec:
        bias = bool(self.attention_bias)
        window = self.sliding_window if self.layer_type(index) == SLIDING else None
        mixer = self.attention(
            rope,
            window=window or 0,
            scale=self.query_pre_attn_scalar**-0.5,
            qkv_bias=bias,
            out_bias=bias,
            head_norms=True,
            out_norm=True,
        )
        return LayerSpec(mixer, self.gelu_mlp(self.intermediate_size))
