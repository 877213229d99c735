"""The settings that all families share, and how they become a spec."""

from typing import Any

import msgspec

from ...checkpoint.config import Config, refuse
from ...checkpoint.quantization import read_quantization
from ...checkpoint.rope import Rope, read_rope
from ..specs.attention import AttentionSpec
from ..specs.mlp import MlpSpec
from ..specs.model import DecoderSpec, LayerSpec, ModelSpec, count_parameters

Flag = bool | int | None  # Some files write 0, 1 or null.


class Family(msgspec.Struct, kw_only=True):
    """A model's config.json, as far as its family reads it."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: Flag = False
    layer_types: list[str] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None  # its older name
    quantization_config: dict[str, Any] | None = None

    def layer(self, index: int, rope: Rope) -> LayerSpec:
        """The blocks of one layer."""
        raise NotImplementedError

    def attention(
        self,
        rope: Rope,
        *,
        window: int = 0,
        qkv_bias: bool = False,
        out_bias: bool = False,
        head_norms: bool = False,
    ) -> AttentionSpec:
        """An attention block of this model's sizes."""
        heads = self.num_attention_heads
        kv_heads = self.num_key_value_heads or heads
        size = self.head_dim or self.hidden_size // heads
        if heads % kv_heads or size % 2:
            refuse(f"has {heads} query heads and {kv_heads} KV heads of size {size}")
        return AttentionSpec(
            hidden=self.hidden_size,
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            rope=rope,
            window=window,
            qkv_bias=qkv_bias,
            out_bias=out_bias,
            head_norms=head_norms,
        )

    def mlp(self, bias: bool = False) -> MlpSpec:
        """A gated MLP of this model's sizes."""
        if self.hidden_act not in ("silu", "swish"):
            refuse(f"uses the activation {self.hidden_act!r}")
        return MlpSpec(hidden=self.hidden_size, units=self.intermediate_size, bias=bias)

    def slides(self, index: int, default: bool) -> bool:
        """Whether a layer has a window: as `layer_types` says, or else ``default``."""
        if not self.layer_types:
            return default
        if len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have an entry for each layer")
        return self.layer_types[index] == "sliding_attention"


def read_family(family: type[Family], config: Config) -> ModelSpec:
    """The spec of a model of this family. A missing setting raises KeyError."""
    _check_architecture(config)
    for field in msgspec.structs.fields(family):
        if field.required and field.name not in config:
            raise KeyError(field.name)
    settings = msgspec.convert(config, family)
    rope = read_rope(config, settings.max_position_embeddings)
    layers = tuple(settings.layer(index, rope) for index in range(settings.num_hidden_layers))

    tied = bool(settings.tie_word_embeddings)
    embedding = settings.vocab_size * settings.hidden_size
    head = 0 if tied else embedding
    in_layers = count_parameters(layers)
    quantization = settings.quantization_config
    return ModelSpec(
        family=settings.model_type,
        vocab=settings.vocab_size,
        hidden=settings.hidden_size,
        positions=max(settings.max_position_embeddings, rope.stretched_length),
        layers=layers,
        layer_parameters=in_layers,
        parameters=embedding + in_layers + head,
        stored_dtype=settings.dtype or settings.torch_dtype,
        quantization=read_quantization(quantization) if quantization else None,
        decoder=DecoderSpec(settings.rms_norm_eps, tied),
    )


def _check_architecture(config: Config) -> None:
    """Refuse a model with another head than a language model's, such as a classifier's."""
    names = config.get("architectures")
    expected = f"{config['model_type']}forcausallm"
    if names and expected not in [name.lower() for name in names]:
        refuse(f"is a {names[0]}", "Use the family's plain ForCausalLM model.")
