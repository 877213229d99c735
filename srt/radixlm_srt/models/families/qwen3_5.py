"""Qwen3.5: the text half of a multimodal hybrid, with an MLP or with experts in every layer."""

from ...checkpoint.rope import Rope
from ..specs.model import LayerSpec
from .qwen_hybrid import QwenHybrid


class Qwen35(QwenHybrid, kw_only=True):
    num_key_value_heads: int | None = 4

    multimodal = True
    renames = ((r"^model\.language_model\.", "model."),)

    def layer(self, index: int, rope: Rope) -> LayerSpec:
        return LayerSpec(self.mixer(index, rope), self.mlp())


class Qwen35Moe(Qwen35, kw_only=True):
    intermediate_size: int = 0  # No layer has a plain MLP.
    num_key_value_heads: int | None = 2
    num_experts: int = 256
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: int = 512

    def layer(self, index: int, rope: Rope) -> LayerSpec:
        experts = self.shared_and_routed(
            self.shared_expert_intermediate_size,
            self.moe_intermediate_size,
            self.num_experts,
            self.num_experts_per_tok,
        )
        return LayerSpec(self.mixer(index, rope), experts)
