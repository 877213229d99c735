"""The settings that all families share, and how they become a spec."""

from typing import Any, ClassVar

import msgspec

from ...checkpoint.config import FULL, SLIDING, Config, refuse
from ...checkpoint.quantization import Quantization, read_quantization
from ...checkpoint.rope import DEFAULT_THETA, Rope, read_rope
from ..specs.attention import AttentionSpec
from ..specs.experts import ExpertsSpec
from ..specs.mlp import MlpSpec
from ..specs.model import (
    DecoderSpec,
    LayerSpec,
    ModelSpec,
    count_met,
    count_own_inputs,
    count_stored,
)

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

    default_theta: ClassVar[float] = DEFAULT_THETA
    has_bridge: ClassVar[bool] = False  # whether transformers' code may run what ours cannot
    multimodal: ClassVar[bool] = False  # whether all but its `_text` kind hold other senses too
    renames: ClassVar[tuple[tuple[str, str], ...]] = ()  # as in `DecoderSpec`

    @classmethod
    def text_settings(cls, config: Config) -> Config:
        """The language model's settings, where config.json describes more than that."""
        if not cls.multimodal or config["model_type"].endswith("_text"):
            return config
        outer = ("model_type", "dtype", "torch_dtype", "quantization_config", "tie_word_embeddings")
        given = {name: config[name] for name in outer if config.get(name) is not None}
        return (config.get("text_config") or {}) | given

    @classmethod
    def architectures(cls, model_type: str) -> list[str]:
        """transformers' classes with a language model's head, in lower case and without "_"."""
        name = model_type.removesuffix("_text").replace("_", "")
        heads = ["causallm", "conditionalgeneration"] if cls.multimodal else ["causallm"]
        return [f"{name}for{head}" for head in heads]

    def decoder(self) -> DecoderSpec:
        """What lies around the layers."""
        tied = bool(self.tie_word_embeddings)
        return DecoderSpec(self.rms_norm_eps, tied, renames=self.renames)

    def rope(self, config: Config, index: int) -> Rope:
        """The RoPE of one layer."""
        return read_rope(config, self.max_position_embeddings, self.default_theta)

    def layer(self, index: int, rope: Rope) -> LayerSpec:
        """The blocks of one layer."""
        raise NotImplementedError

    def attention(self, rope: Rope, **options: Any) -> AttentionSpec:
        """An attention block of this model's sizes. ``options`` are the spec's other fields."""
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
            **options,
        )

    def mlp(self, bias: bool = False) -> MlpSpec:
        """A gated MLP of this model's sizes."""
        self.require_silu()
        return MlpSpec(hidden=self.hidden_size, units=self.intermediate_size, bias=bias)

    def experts(self, units: int, count: int, top: int, **options: Any) -> ExpertsSpec:
        """A block of routed experts. ``options`` are the spec's other fields."""
        if not 0 < top <= count or units <= 0:
            refuse(f"routes a token to {top} of {count} experts of {units} units")
        return ExpertsSpec(hidden=self.hidden_size, units=units, count=count, top=top, **options)

    def require_silu(self) -> None:
        if self.hidden_act not in ("silu", "swish"):
            refuse(f"uses the activation {self.hidden_act!r}")

    def slides(self, index: int, default: bool) -> bool:
        """Whether a layer has a window: as `layer_types` says, or else ``default``."""
        if not self.layer_types:
            return default
        return self.given_layer_type(index, known=(FULL, SLIDING)) == SLIDING

    def given_layer_type(self, index: int, known: tuple[str, ...]) -> str:
        if not self.layer_types or len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have an entry for each layer")
        kind = self.layer_types[index]
        if kind not in known:
            refuse(f"has layers of the type {kind} ({self.model_type})")
        return kind


def read_family(family: type[Family], whole: Config) -> ModelSpec:
    """The spec of a model of this family. A missing setting raises KeyError."""
    _check_architecture(family, whole)
    config = family.text_settings(whole)
    for field in msgspec.structs.fields(family):
        if field.required and field.name not in config:
            raise KeyError(field.name)
    settings = msgspec.convert(config, family)
    decoder = settings.decoder()
    ropes = [settings.rope(config, index) for index in range(settings.num_hidden_layers)]
    layers = tuple(settings.layer(index, rope) for index, rope in enumerate(ropes))

    embedding = settings.vocab_size * settings.hidden_size
    head = 0 if decoder.tied else embedding
    for_inputs = (settings.vocab_size + settings.hidden_size) * count_own_inputs(layers)
    return ModelSpec(
        family=settings.model_type,
        vocab=settings.vocab_size,
        hidden=settings.hidden_size,
        positions=max(settings.max_position_embeddings, *(rope.stretched_length for rope in ropes)),
        layers=layers,
        layer_parameters=count_met(layers),
        parameters=embedding + for_inputs + count_stored(layers) + head,
        stored_dtype=settings.dtype or settings.torch_dtype,
        quantization=_read_quantization(settings, layers),
        decoder=decoder,
    )


def _read_quantization(settings: Family, layers: tuple[LayerSpec, ...]) -> Quantization | None:
    if not settings.quantization_config:
        return None
    scheme = read_quantization(settings.quantization_config)
    if scheme is None:
        return None
    has_experts = any(layer.mlp.experts for layer in layers)
    if scheme.only_experts and not has_experts:
        refuse(f"is quantised with {scheme.method} and has no experts")
    if scheme.is_fp4 and has_experts and not scheme.only_experts:
        refuse(f"has experts, and is quantised by {scheme.method} with 4-bit floats")
    return scheme


def _check_architecture(family: type[Family], config: Config) -> None:
    """Refuse a model with another head than a language model's, such as a classifier's."""
    names = config.get("architectures")
    expected = family.architectures(config["model_type"])
    if names and not any(name.lower().replace("_", "") in expected for name in names):
        refuse(f"is a {names[0]}", "Use the family's plain ForCausalLM model.")
