"""Qwen3-Next: a hybrid with experts in all or some of the layers."""

from ...checkpoint.rope import Rope
from ..specs.model import LayerSpec
from .base import Flag
from .qwen_hybrid import QwenHybrid


class Qwen3Next(QwenHybrid, kw_only=True):
    num_experts: int = 512
    num_experts_per_tok: int = 10
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: int = 512
    norm_topk_prob: Flag = True
    decoder_sparse_step: int = 1  # Every so many layers have experts,
    mlp_only_layers: list[int] | None = None  # but for these.

    interleaved = True

    def layer(self, index: int, rope: Rope) -> LayerSpec:
        mixer = self.mixer(index, rope)
        is_skipped = (index + 1) % self.decoder_sparse_step or index in (self.mlp_only_layers or [])
        if is_skipped or not self.num_experts:
            return LayerSpec(mixer, self.mlp())
        experts = self.shared_and_routed(
            self.shared_expert_intermediate_size,
            self.moe_intermediate_size,
            self.num_experts,
            self.num_experts_per_tok,
            renormalize=bool(self.norm_topk_prob),
        )
        return LayerSpec(mixer, experts)
