"""Mixtral: Mistral with experts in every layer."""

from ...checkpoint.rope import Rope
from ..specs.model import LayerSpec
from .base import Family


class Mixtral(Family, kw_only=True):
    max_position_embeddings: int = 131072
    num_key_value_heads: int | None = 8
    rms_norm_eps: float = 1e-5
    sliding_window: int | None = None
    num_local_experts: int = 8
    num_experts_per_tok: int = 2

    default_theta = 1e6
    has_bridge = True
    renames = (
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w2\.", ".down_proj."),
        (r"\.w3\.", ".up_proj."),
    )

    def layer(self, index: int, rope: Rope) -> LayerSpec:
        self.require_silu()
        return LayerSpec(
            mixer=self.attention(rope, window=self.sliding_window or 0),
            mlp=self.experts(
                self.intermediate_size, self.num_local_experts, self.num_experts_per_tok
            ),
        )
