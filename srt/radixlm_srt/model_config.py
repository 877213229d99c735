"""Reads a model's shape from config.json, and refuses what the runtime would compute wrongly."""

from pathlib import Path
from typing import Any, NoReturn

import msgspec

from .errors import StartupError
from .hub import read_json

# What transformers assumes for each family where config.json is silent.
FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
}
ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
}


class Rope(msgspec.Struct, frozen=True):
    rope_type: str
    rope_theta: float
    original_max_position_embeddings: int
    factor: float = 1.0
    low_freq_factor: float = 0.0
    high_freq_factor: float = 0.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None


class ModelConfig(msgspec.Struct, frozen=True):
    family: str
    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    rope: Rope
    positions: int
    window: int | None  # of sliding attention, which equals full attention up to this length
    tied: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    head_norms: bool
    stored_dtype: str | None

    @property
    def layer_parameters(self) -> int:
        """The weights in all the layers' matrices."""
        return self.layers * self.hidden * (2 * (self.heads + self.kv_heads) * self.head_size + 3 * self.intermediate)

    @property
    def kv_values(self) -> int:
        """The numbers that one token keeps in the KV pool."""
        return 2 * self.layers * self.kv_heads * self.head_size

    def context_length(self, wanted: int | None) -> int:
        longest = min(self.positions, self.window or self.positions)
        if wanted is not None and wanted > longest:
            cause = "its trained length" if longest == self.positions else "its sliding window, which is not supported"
            raise StartupError(f"context_length is {wanted}, past {cause}. This model allows at most {longest}.")
        return wanted or longest


def read_model_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    if not path.is_file():
        raise StartupError(f"{folder} has no config.json. Give a model in Hugging Face's format.")
    try:
        return _convert(read_json(path))
    except KeyError as error:
        raise StartupError(f"{path} lacks {error}. Repair it or download it again.") from error
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise StartupError(f"{path} holds a value of the wrong kind ({error}). Repair it.") from error


def _refuse(what: str, remedy: str = "Use another model.") -> NoReturn:
    raise StartupError(f"The model {what}, which radixlm does not support. {remedy}")


def _convert(raw: dict[str, Any]) -> ModelConfig:
    family = raw.get("model_type")
    if family not in FAMILY_DEFAULTS:
        _refuse(f"is of type {family!r}", f"Use one of these types: {', '.join(FAMILY_DEFAULTS)}.")
    raw = FAMILY_DEFAULTS[family] | raw
    expected = f"{family}forcausallm"
    if (names := raw.get("architectures")) and expected not in [name.lower() for name in names]:
        _refuse(f"is a {names[0]}", "Use the family's plain ForCausalLM model.")
    if quantized := raw.get("quantization_config"):
        _refuse(f"is quantised ({quantized.get('quant_method')})", "Use its 16-bit original.")
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        _refuse(f"uses the activation {raw['hidden_act']!r}")
    heads, rope = raw["num_attention_heads"], _rope(raw)
    attention_bias = family in ("llama", "qwen3") and bool(raw.get("attention_bias"))
    stretched = int(rope.factor * rope.original_max_position_embeddings) if rope.rope_type == "yarn" else 0
    fields = {
        "family": family,
        "vocab": raw["vocab_size"],
        "hidden": raw["hidden_size"],
        "intermediate": raw["intermediate_size"],
        "layers": raw["num_hidden_layers"],
        "heads": heads,
        "kv_heads": raw.get("num_key_value_heads") or heads,
        "head_size": raw.get("head_dim") or raw["hidden_size"] // heads,
        "eps": raw.get("rms_norm_eps", 1e-6),
        "rope": rope,
        "positions": max(raw["max_position_embeddings"], stretched),
        "window": _window(raw),
        "tied": bool(raw.get("tie_word_embeddings")),
        "qkv_bias": attention_bias or family == "qwen2",
        "out_bias": attention_bias,
        "mlp_bias": family == "llama" and bool(raw.get("mlp_bias")),
        "head_norms": family == "qwen3",
        "stored_dtype": raw.get("dtype") or raw.get("torch_dtype"),
    }
    config = msgspec.convert(fields, ModelConfig)
    if config.heads % config.kv_heads or config.head_size % 2:
        _refuse(f"has {heads} query heads and {config.kv_heads} KV heads of size {config.head_size}")
    return config


def _rope(raw: dict[str, Any]) -> Rope:
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope = {name: value for name, value in given.items() if value is not None}
    if any(isinstance(value, dict) for value in rope.values()):
        _refuse("sets RoPE per layer type")
    kind = rope.setdefault("rope_type", rope.get("type", "default"))
    if kind not in ROPE_NEEDS:
        _refuse(f"uses the RoPE type {kind!r}", f"The supported types are {', '.join(ROPE_NEEDS)}.")
    if rope.get("partial_rotary_factor", raw.get("partial_rotary_factor")) not in (None, 1):
        _refuse("rotates only part of each head (partial_rotary_factor)")
    for name in ROPE_NEEDS[kind]:
        if name not in rope:
            raise KeyError(f"{name} in its RoPE scaling")
    longest, original = raw["max_position_embeddings"], "original_max_position_embeddings"
    rope[original] = raw.get(original) or rope.get(original) or longest
    # A rope_scaling added by hand to a newer file leaves the theta in rope_parameters.
    rope.setdefault(
        "rope_theta", raw.get("rope_theta") or (raw.get("rope_parameters") or {}).get("rope_theta", 10000.0)
    )
    rope.setdefault("factor", longest / rope[original])
    return msgspec.convert(rope, Rope)


def _window(raw: dict[str, Any]) -> Any:
    if raw["model_type"] == "mistral":
        return raw["sliding_window"]
    if raw["model_type"] == "llama" or not raw.get("use_sliding_window"):
        return None
    if layer_types := raw.get("layer_types"):
        return raw["sliding_window"] if "sliding_attention" in layer_types else None
    return raw["sliding_window"] if raw.get("max_window_layers", 28) < raw["num_hidden_layers"] else None
