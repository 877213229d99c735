"""What Qwen3-Next and Qwen3.5 share: three recurrent layers to each with gated attention."""

from typing import ClassVar

from msgspec.structs import replace

from ...checkpoint.config import FULL, RECURRENT, Config, refuse
from ...checkpoint.rope import Rope, read_rope
from ..specs.attention import AttentionSpec
from ..specs.delta_net import DeltaNetSpec
from ..specs.experts import SharedAndRoutedSpec
from ..specs.mlp import MlpSpec
from ..specs.model import DecoderSpec
from .base import Family, Flag

DRAFT_HEAD = r"^(model\.)?mtp\."
VISION = r"^(model\.)?visual\."


class QwenHybrid(Family, kw_only=True):
    max_position_embeddings: int = 32768
    num_key_value_heads: int | None = 2
    head_dim: int | None = 256
    attention_bias: Flag = False
    full_attention_interval: int = 4  # Every so many layers have attention.
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_conv_kernel_dim: int = 4
    output_gate_type: str | None = None  # a recurrent layer's, as vLLM reads it

    interleaved: ClassVar[bool] = False  # as in `DeltaNetSpec`

    def decoder(self) -> DecoderSpec:
        self.require_silu()
        if all(self._is_recurrent(index) for index in range(self.num_hidden_layers)):
            refuse(f"has no layer of the type {FULL}")
        return replace(super().decoder(), norm_offset=1.0, ignored=(DRAFT_HEAD, VISION))

    def rope(self, config: Config, index: int) -> Rope:
        # Its three axes of position, for images, are all equal in text.
        return read_rope(config, self.max_position_embeddings, default_share=0.25)

    def mixer(self, index: int, rope: Rope) -> AttentionSpec | DeltaNetSpec:
        if self._is_recurrent(index):
            return self._delta_net()
        bias = bool(self.attention_bias)
        mixer = self.attention(rope, qkv_bias=bias, out_bias=bias, head_norms=True, gated=True)
        rotated = rope.rotated(mixer.head_size)
        if rotated % 2 or not 0 < rotated <= mixer.head_size:
            refuse(f"rotates {rotated} of a head's {mixer.head_size} numbers")
        return mixer

    def shared_and_routed(
        self, shared_units: int, units: int, count: int, top: int, renormalize: bool = True
    ) -> SharedAndRoutedSpec:
        if shared_units <= 0:
            refuse(f"has a shared expert of {shared_units} units")
        shared = MlpSpec(hidden=self.hidden_size, units=shared_units, name="mlp.shared_expert")
        routed = self.experts(units, count, top, renormalize=renormalize)
        return SharedAndRoutedSpec(mlp=shared, experts=routed)

    def _is_recurrent(self, index: int) -> bool:
        if not self.layer_types:
            return (index + 1) % self.full_attention_interval > 0
        return self.given_layer_type(index, known=(FULL, RECURRENT)) == RECURRENT

    def _delta_net(self) -> DeltaNetSpec:
        key_heads = self.linear_num_key_heads
        value_heads = self.linear_num_value_heads
        if value_heads % key_heads:
            refuse(f"has {value_heads} recurrent value heads to {key_heads} key heads")
        if self.linear_conv_kernel_dim < 2:
            refuse(f"has a linear_conv_kernel_dim of {self.linear_conv_kernel_dim}")
        if self.output_gate_type not in (None, "silu", "swish"):
            refuse(f"sets output_gate_type to {self.output_gate_type!r}")
        return DeltaNetSpec(
            hidden=self.hidden_size,
            key_heads=key_heads,
            value_heads=value_heads,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
            interleaved=self.interleaved,
        )
