"""Makes the spec of a model that transformers will run.

The frontend runs this as a program, to stay free of torch. Its last line of output is the spec,
or the reason for a refusal, in JSON.
"""

import sys
from typing import Any

import msgspec
import torch
import transformers

from ...checkpoint.config import FULL, SLIDING, refuse
from ...common.errors import StartupError
from ..specs.attention import AttentionSpec
from ..specs.mlp import MlpSpec
from ..specs.model import LayerSpec, ModelSpec
from .hooks import find_decoder

# Kinds of attention that we lack, by the setting that turns each on.
UNUSUAL_ATTENTION = {
    "attention_chunk_size": "chunked",
    "kv_lora_rank": "latent",
    "attn_temperature_tuning": "tuned",  # It goes by a token's place in the step, not its position.
}


def describe(folder: str, trust_remote_code: bool) -> ModelSpec:
    transformers.logging.set_verbosity_error()
    whole, model = _build_without_weights(folder, trust_remote_code)
    try:
        _check_is_plain_decoder(whole, model)
        return _spec(whole, model)
    except StartupError:
        raise
    except Exception as error:  # A setting differs by layer, or sits where no other family has it.
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        refuse(f"has a shape that could not be read ({whole.model_type}: {cause})")


def _build_without_weights(folder: str, trust: bool) -> tuple[Any, Any]:
    """The whole config, and the model; None for one with an encoder."""
    auto: Any = transformers.AutoModelForCausalLM
    try:
        whole = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
        if whole.is_encoder_decoder:
            return whole, None
        with torch.device("meta"):
            return whole, auto.from_config(whole, trust_remote_code=trust)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise StartupError(
                "The model needs code from its repository. "
                "If you trust that, set trust_remote_code. (--trust-remote-code)"
            ) from error
        first_line, _, _ = str(error).strip().partition("\n")
        version = transformers.__version__
        message = f"transformers {version} has no causal model for this: {first_line[:300]}"
        raise StartupError(message) from error


def _check_is_plain_decoder(whole: Any, model: Any) -> None:
    config = whole.get_text_config()
    family = whole.model_type
    is_like_bert = hasattr(config, "type_vocab_size") and not getattr(config, "is_decoder", True)
    if model is None or is_like_bert:
        refuse(f"is an encoder, or has one ({family})")
    names = whole.architectures
    if names and type(model).__name__ not in names:
        refuse(f"is a {names[0]}", f"Use a {type(model).__name__}.")
    if not takes_our_attention(model):
        refuse(f"does not use transformers' attention interface ({family})")
    if getattr(config, "use_bidirectional_attention", False) in (True, "all"):
        refuse(f"attends in both directions ({family})")
    for name, kind in UNUSUAL_ATTENTION.items():
        if _setting(config, name):
            refuse(f"has {kind} attention ({family})")
    other_types = sorted(set(_layer_types(config)) - {FULL, SLIDING})
    if other_types:
        refuse(f"has layers of the type {other_types[0]} ({family})")
    for name in ("num_attention_heads", "max_position_embeddings"):
        if not _setting(config, name):
            refuse(f"has no attention heads, or no longest length ({family})")


def takes_our_attention(model: Any) -> bool:
    """Whether a model calls the attention that it is given.

    Many do without saying so, which only a private method tells. It is in transformers 5.17 to
    5.27, and a test names it.
    """
    return bool(model.is_backend_compatible() or model._can_set_attn_implementation())


def _spec(whole: Any, model: Any) -> ModelSpec:
    config = whole.get_text_config()
    mlp = MlpSpec(hidden=config.hidden_size, units=_widest_mlp(config))
    return ModelSpec(
        family=whole.model_type,
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        positions=_fixed_positions(config),
        layers=tuple(LayerSpec(_attention(config, kind), mlp) for kind in _layer_types(config)),
        layer_parameters=_layer_parameters(config, model),
        parameters=sum(weight.numel() for weight in model.parameters()),
        stored_dtype=str(whole.dtype).removeprefix("torch.") if whole.dtype else None,
    )


def _setting(config: Any, *names: str) -> Any:
    """The first of these settings that the config gives, or None."""
    for name in names:
        if value := getattr(config, name, None):
            return value
    return None


def _layer_types(config: Any) -> list[str]:
    usual = SLIDING if _setting(config, "sliding_window") else FULL
    types: list[str] = _setting(config, "layer_types") or [usual] * config.num_hidden_layers
    return types


def _attention(config: Any, layer_type: str) -> AttentionSpec:
    heads = config.num_attention_heads
    kv_heads = 1 if _setting(config, "multi_query") else _setting(config, "num_key_value_heads")
    window = _setting(config, "sliding_window") if layer_type == SLIDING else None
    return AttentionSpec(
        hidden=config.hidden_size,
        heads=heads,
        kv_heads=kv_heads or heads,
        head_size=_setting(config, "head_dim") or config.hidden_size // heads,
        window=window or 0,
        softcap=_setting(config, "attn_logit_softcapping") or 0.0,
    )


def _widest_mlp(config: Any) -> int:
    """The units of a dense MLP that needs as much memory as this model's widest."""
    hidden: int = config.hidden_size
    given = _setting(config, "intermediate_size", "n_inner", "ffn_dim") or 4 * hidden
    dense: int = max(given) if isinstance(given, list) else given
    experts = _experts_per_token(config)
    if experts == 1:
        return dense
    expert_units: int = _setting(config, "moe_intermediate_size") or dense
    return max(dense, experts * (expert_units + hidden))


def _experts_per_token(config: Any) -> int:
    return _setting(config, "num_experts_per_tok") or 1


def _layer_parameters(config: Any, model: Any) -> int:
    embedding = model.get_input_embeddings().weight
    count = 0
    for weight in find_decoder(model).parameters():
        if weight is embedding or weight.ndim <= 1:
            continue
        if weight.ndim == 3:  # A stack of experts, of which a token uses only some.
            count += weight.numel() // len(weight) * _experts_per_token(config)
        else:
            count += weight.numel()
    return count


def _fixed_positions(config: Any) -> int:
    """The longest context. LongRoPE's ends early: past that, every cached key would change."""
    longest: int = config.max_position_embeddings
    rope = _setting(config, "rope_parameters") or {}
    for settings in (rope, *rope.values()):  # They may be given for each layer type.
        if isinstance(settings, dict) and settings.get("rope_type") == "longrope":
            longest = min(longest, settings["original_max_position_embeddings"])
    return longest


def main(folder: str, trust_remote_code: str) -> None:
    answer: ModelSpec | str
    try:
        answer = describe(folder, trust_remote_code == "True")
    except StartupError as refusal:
        answer = str(refusal)
    # On a line of its own, whatever a model's code has printed.
    print("\n" + msgspec.json.encode(answer).decode())


if __name__ == "__main__":
    main(*sys.argv[1:])
