"""SmolVLM and Idefics3: a Llama, as the text half of a model that takes images."""

from msgspec.structs import replace

from ...checkpoint.config import Config, refuse
from ..specs.model import DecoderSpec
from .llama import Llama

VISION = r"^model\.(vision_model|connector)\."


class SmolVlm(Llama, kw_only=True):
    # Its checkpoints may leave out any setting that is at its default.
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32

    multimodal = True
    renames = ((r"^model\.text_model\.", "model."),)

    @classmethod
    def text_settings(cls, config: Config) -> Config:
        text_type = (config.get("text_config") or {}).get("model_type", "llama")
        if text_type != "llama":
            refuse(f"has a {text_type} for its text ({config['model_type']})")
        return super().text_settings(config)

    def decoder(self) -> DecoderSpec:
        return replace(super().decoder(), ignored=(VISION,))
