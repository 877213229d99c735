"""Reads a model's shape from config.json, and refuses what the runtime would compute wrongly."""

import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from ..common.errors import StartupError
from ..common.processes import child_environment
from .hub import read_json
from .quantization import Quantization, read_quantization

# The families of our own decoder, with what transformers assumes where config.json is silent.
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


class LlamaConfig(msgspec.Struct, frozen=True):
    """What our own decoder needs beyond the shape."""

    eps: float
    rope: Rope
    tied: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    head_norms: bool


class ModelConfig(msgspec.Struct, frozen=True):
    family: str
    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    positions: int
    windows: tuple[int, ...]  # how many keys each layer's queries see, or 0 for all; by config.json
    layer_parameters: int  # the weights in the layers' matrices that one token meets
    parameters: int
    stored_dtype: str | None
    capped: bool = False  # whether attention scores are soft-capped
    quantization: Quantization | None = None
    llama: LlamaConfig | None = None  # Without it, transformers runs the model.

    @property
    def kv_values(self) -> int:
        """The numbers that one token keeps in the KV pool."""
        return 2 * self.layers * self.kv_heads * self.head_size

    def bytes_per_weight(self, itemsize: int, quantize: str | None) -> float:
        """In the layers' matrices."""
        return self.quantization.bytes_per_weight if self.quantization else 1 if quantize else itemsize

    def windows_within(self, context_length: int) -> list[int]:
        """With 0 for a window that no request could outgrow."""
        return [window if window < context_length else 0 for window in self.windows]

    def shard(self, ranks: int) -> "ModelConfig":
        """The shape of each rank's part. The vocabulary and the hidden states are whole wherever they are seen."""
        if ranks == 1:
            return self
        if not self.llama:
            raise StartupError(f"tp takes only {', '.join(FAMILY_DEFAULTS)} models, and this one is a {self.family}.")

        def obstacle(count: int) -> str | None:
            widths = {"query heads": self.heads, "MLP units": self.intermediate, "hidden units": self.hidden}
            if self.kv_heads % count and count % self.kv_heads:
                widths["KV heads"] = self.kv_heads
            return next((f"{width} {name}" for name, width in widths.items() if width % count), None)

        if cause := obstacle(ranks):
            counts = ", ".join(str(count) for count in range(1, self.heads + 1) if not obstacle(count))
            raise StartupError(f"The model's {cause} do not divide among {ranks} ranks. tp may be one of {counts}.")
        heads, kv_heads, inner = self.heads // ranks, max(self.kv_heads // ranks, 1), self.intermediate // ranks
        in_layers = _layer_parameters(self.layers, self.hidden, (heads + kv_heads) * self.head_size, inner)
        parameters = in_layers + (self.parameters - self.layer_parameters) // ranks
        narrower = {"heads": heads, "kv_heads": kv_heads, "intermediate": inner, "layer_parameters": in_layers}
        return msgspec.structs.replace(self, parameters=parameters, **narrower)

    def context_length(self, wanted: int | None) -> int:
        if wanted is not None and wanted > self.positions:
            raise StartupError(f"context_length is {wanted}, and this model allows at most {self.positions}.")
        return wanted or self.positions


def read_model_config(folder: Path, trust_remote_code: bool = False) -> ModelConfig:
    path = folder / "config.json"
    if not path.is_file():
        raise StartupError(f"{folder} has no config.json. Give a model in Hugging Face's format.")
    raw = read_json(path)
    raw.setdefault("quantization_config", raw.get("compression_config"))  # its first name in compressed-tensors
    if not raw["quantization_config"] and (older := read_json(folder / "quantize_config.json")):
        raw["quantization_config"] = {"quant_method": "gptq"} | older  # Early AutoGPTQ wrote only this file.
    try:
        if raw["model_type"] in FAMILY_DEFAULTS:
            return _convert(raw)
    except KeyError as error:
        raise StartupError(f"{path} lacks {error}. Repair it or download it again.") from error
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise StartupError(f"{path} holds a value of the wrong kind ({error}). Repair it.") from error
    if raw.get("quantization_config"):
        refuse(f"is a quantised {raw['model_type']}", f"Only these types may be: {', '.join(FAMILY_DEFAULTS)}.")
    return ask_transformers(folder, trust_remote_code)


def ask_transformers(folder: Path, trust_remote_code: bool) -> ModelConfig:
    command = [sys.executable, "-P", "-m", "radixlm_srt.models.describe", str(folder), str(trust_remote_code)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=child_environment())
    if done.returncode:
        raise StartupError(f"transformers could not describe the model: {done.stderr.strip()[-500:]}")
    answer: ModelConfig | str = msgspec.json.decode(done.stdout.splitlines()[-1], type=ModelConfig | str)
    if isinstance(answer, str):
        raise StartupError(answer)
    return answer


def refuse(what: str, remedy: str = "Use another model.") -> NoReturn:
    raise StartupError(f"The model {what}, which radixlm does not support. {remedy}")


def _convert(raw: dict[str, Any]) -> ModelConfig:
    family = raw["model_type"]
    raw = FAMILY_DEFAULTS[family] | raw
    expected = f"{family}forcausallm"
    if (names := raw.get("architectures")) and expected not in [name.lower() for name in names]:
        refuse(f"is a {names[0]}", "Use the family's plain ForCausalLM model.")
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        refuse(f"uses the activation {raw['hidden_act']!r}")
    heads, rope = raw["num_attention_heads"], _rope(raw)
    attention_bias = family in ("llama", "qwen3") and bool(raw.get("attention_bias"))
    stretched = int(rope.factor * rope.original_max_position_embeddings) if rope.rope_type == "yarn" else 0
    hidden, inner, layers, vocab = (
        msgspec.convert(raw[name], int)
        for name in ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")
    )
    kv_heads, size = raw.get("num_key_value_heads") or heads, raw.get("head_dim") or hidden // heads
    in_layers = _layer_parameters(layers, hidden, (heads + kv_heads) * size, inner)
    tied = bool(raw.get("tie_word_embeddings"))
    fields = {
        "family": family,
        "vocab": vocab,
        "hidden": hidden,
        "intermediate": inner,
        "layers": layers,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_size": size,
        "positions": max(raw["max_position_embeddings"], stretched),
        "windows": _windows(raw),
        "layer_parameters": in_layers,
        "parameters": in_layers + (2 - tied) * vocab * hidden,
        "stored_dtype": raw.get("dtype") or raw.get("torch_dtype"),
        "quantization": read_quantization(given) if (given := raw.get("quantization_config")) else None,
        "llama": {
            "eps": raw.get("rms_norm_eps", 1e-6),
            "rope": rope,
            "tied": tied,
            "qkv_bias": attention_bias or family == "qwen2",
            "out_bias": attention_bias,
            "mlp_bias": family == "llama" and bool(raw.get("mlp_bias")),
            "head_norms": family == "qwen3",
        },
    }
    config = msgspec.convert(fields, ModelConfig)
    if config.heads % config.kv_heads or config.head_size % 2:
        refuse(f"has {heads} query heads and {config.kv_heads} KV heads of size {config.head_size}")
    return config


def _layer_parameters(layers: int, hidden: int, head_units: int, inner: int) -> int:
    return layers * hidden * (2 * head_units + 3 * inner)


def _rope(raw: dict[str, Any]) -> Rope:
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope = {name: value for name, value in given.items() if value is not None}
    if any(isinstance(value, dict) for value in rope.values()):
        refuse("sets RoPE per layer type")
    kind = rope.setdefault("rope_type", rope.get("type", "default"))
    if kind not in ROPE_NEEDS:
        refuse(f"uses the RoPE type {kind!r}", f"The supported types are {', '.join(ROPE_NEEDS)}.")
    if rope.get("partial_rotary_factor", raw.get("partial_rotary_factor")) not in (None, 1):
        refuse("rotates only part of each head (partial_rotary_factor)")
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


def _windows(raw: dict[str, Any]) -> list[int]:
    layers = range(raw["num_hidden_layers"])
    family = raw["model_type"]
    if family == "llama" or not (family == "mistral" or raw.get("use_sliding_window")):
        sliding = [False for _ in layers]
    elif kinds := raw.get("layer_types"):
        sliding = [kind == "sliding_attention" for kind, _ in zip(kinds, layers, strict=True)]
    else:
        sliding = [family == "mistral" or layer >= raw.get("max_window_layers", 28) for layer in layers]
    return [(slides and raw["sliding_window"]) or 0 for slides in sliding]
