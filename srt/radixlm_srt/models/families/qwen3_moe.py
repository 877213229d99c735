"""Qwen3-MoE: Qwen3's attention, and experts in all or some of the layers."""

from ...checkpoint.rope import Rope
from ..specs.model import LayerSpec
from .base import Family, Flag


class Qwen3Moe(Family, kw_only=True):
    max_position_embeddings: int = 32768
    num_key_value_heads: int | None = 4
    attention_bias: Flag = False
    use_sliding_window: Flag = False
    sliding_window: int | None = 4096
    num_experts: int = 128
    num_local_experts: int | None = None  # its newer name
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 768
    norm_topk_prob: Flag = False
    decoder_sparse_step: int = 1  # Every so many layers have experts,
    mlp_only_layers: list[int] | None = None  # but for these.

    has_bridge = True

    def layer(self, index: int, rope: Rope) -> LayerSpec:
        bias = bool(self.attention_bias)
        window = self.sliding_window if self.use_sliding_window else None
        mixer = self.attention(
            rope, window=window or 0, qkv_bias=bias, out_bias=bias, head_norms=True
        )
        count = self.num_experts if self.num_local_experts is None else self.num_local_experts
        is_skipped = (index + 1) % self.decoder_sparse_step or index in (self.mlp_only_layers or [])
        if is_skipped or not count:
            return LayerSpec(mixer, self.mlp())
        self.require_silu()
        experts = self.experts(
            self.moe_intermediate_size,
            count,
            self.num_experts_per_tok,
            renormalize=bool(self.norm_topk_prob),
        )
        return LayerSpec(mixer, experts)
