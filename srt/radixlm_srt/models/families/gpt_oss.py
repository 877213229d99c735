"""gpt-oss: attention sinks, a window in every other layer, and experts with a clamped gate."""

from ...checkpoint.config import Config
from ...checkpoint.rope import Rope
from ..specs.model import LayerSpec
from .base import Family, Flag

DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOss(Family, kw_only=True):
    max_position_embeddings: int = 131072
    num_key_value_heads: int | None = 8
    head_dim: int | None = 64
    rms_norm_eps: float = 1e-5
    attention_bias: Flag = True
    sliding_window: int | None = 128
    num_local_experts: int = 128
    num_experts_per_tok: int = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0

    default_theta = 150_000.0
    renames = ((r"\.mlp\.router\.", ".mlp.gate."),)

    def rope(self, config: Config, index: int) -> Rope:
        given = config.get("rope_parameters") or DEFAULT_ROPE
        return super().rope(config | {"rope_parameters": given}, index)

    def layer(self, index: int, rope: Rope) -> LayerSpec:
        bias = bool(self.attention_bias)
        window = self.sliding_window if self.slides(index, default=index % 2 == 0) else None
        mixer = self.attention(rope, window=window or 0, qkv_bias=bias, out_bias=bias, sinks=True)
        experts = self.experts(
            self.intermediate_size,
            self.num_local_experts,
            self.num_experts_per_tok,
            gate="clamped",
            alpha=self.swiglu_alpha,
            limit=self.swiglu_limit,
            bias=True,
            interleaved=True,
        )
        return LayerSpec(mixer, experts)
