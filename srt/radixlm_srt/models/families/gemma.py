"""What Gemma 3 and 4 share: a norm on each side of each block, and a text half in a larger file."""

from msgspec.structs import replace

from ...checkpoint.config import FULL, SLIDING, refuse
from ..specs.mlp import MlpSpec
from ..specs.model import DecoderSpec
from .base import Family, Flag

OTHER_SENSES = r"^(model\.)?((vision|audio)_\w+|embed_(vision|audio)|multi_modal_projector)\."


class Gemma(Family, kw_only=True):
    # A multimodal checkpoint may leave out any setting that is at its default.
    hidden_size: int = 2304
    intermediate_size: int = 9216
    num_attention_heads: int = 8
    num_key_value_heads: int | None = 4
    head_dim: int | None = 256
    max_position_embeddings: int = 131072
    tie_word_embeddings: Flag = True
    attention_bias: Flag = False
    hidden_activation: str = "gelu_pytorch_tanh"
    sliding_window_pattern: int = 6  # Every so many layers see all keys.
    final_logit_softcapping: float | None = None
    use_bidirectional_attention: Flag | str = None  # "vision" leaves text causal.

    multimodal = True
    renames = (
        (r"^language_model\.lm_head\.", "lm_head."),
        (r"^(model\.)?language_model\.(model\.)?", "model."),
    )

    def decoder(self) -> DecoderSpec:
        if self.use_bidirectional_attention and self.use_bidirectional_attention != "vision":
            refuse(f"attends in both directions ({self.model_type})")
        return replace(
            super().decoder(),
            embedding_scale=self.hidden_size**0.5,
            logit_cap=self.final_logit_softcapping or 0.0,
            overflows_float16=True,
            ignored=(OTHER_SENSES,),
        )

    def layer_type(self, index: int) -> str:
        slides = self.slides(index, default=(index + 1) % self.sliding_window_pattern > 0)
        return SLIDING if slides else FULL

    def gelu_mlp(self, units: int, scaled: bool = False) -> MlpSpec:
        if self.hidden_activation != "gelu_pytorch_tanh":
            refuse(f"uses the activation {self.hidden_activation!r}")
        hidden = self.hidden_size
        return MlpSpec(hidden=hidden, units=units, gelu=True, out_norm=True, scaled=scaled)
