"""The shape of a model that transformers will run. The caller's process runs this in another, to stay free of torch."""

import sys
from typing import Any

import msgspec
import torch
import transformers

from ..checkpoint.config import ModelConfig, refuse
from ..common.errors import StartupError
from .transformers_model import find_decoder

ORDINARY_LAYERS = ("full_attention", "sliding_attention")
# By the setting that turns each on. The last goes by a token's place in the step, not by its position.
UNUSUAL_ATTENTION = {"attention_chunk_size": "chunked", "kv_lora_rank": "latent", "attn_temperature_tuning": "tuned"}


def describe(folder: str, trust: bool) -> ModelConfig:
    transformers.logging.set_verbosity_error()
    auto: Any = transformers.AutoModelForCausalLM
    try:
        whole = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
        with torch.device("meta"):
            model = None if whole.is_encoder_decoder else auto.from_config(whole, trust_remote_code=trust)
    except Exception as error:
        if "trust_remote_code" in str(error):
            message = "The model needs code from its repository. If you trust that, set trust_remote_code."
            raise StartupError(f"{message} (--trust-remote-code)") from error
        cause = str(error).strip().partition("\n")[0][:300]
        raise StartupError(f"transformers {transformers.__version__} has no causal model for this: {cause}") from error
    try:
        return _shape(whole, model)
    except StartupError:
        raise
    except Exception as error:  # A setting that differs by layer, or sits where no other family has it.
        refuse(f"has a shape that could not be read ({whole.model_type}: {type(error).__name__}: {str(error)[:200]})")


def _shape(whole: Any, model: Any) -> ModelConfig:
    config, family = whole.get_text_config(), whole.model_type
    if model is None or (not getattr(config, "is_decoder", True) and hasattr(config, "type_vocab_size")):
        refuse(f"is an encoder, or has one ({family})")
    if (names := whole.architectures) and type(model).__name__ not in names:
        refuse(f"is a {names[0]}", f"Use a {type(model).__name__}.")
    if not (model.is_backend_compatible() or model._can_set_attn_implementation()):
        refuse(f"does not use transformers' attention interface ({family})")
    if getattr(config, "use_bidirectional_attention", False) in (True, "all"):
        refuse(f"attends in both directions ({family})")
    for name, kind in UNUSUAL_ATTENTION.items():
        if getattr(config, name, None):
            refuse(f"has {kind} attention ({family})")

    def setting(*names: str) -> Any:
        return next((value for name in names if (value := getattr(config, name, None))), None)

    window = setting("sliding_window") or 0
    kinds = setting("layer_types") or [ORDINARY_LAYERS[bool(window)]] * config.num_hidden_layers
    if others := sorted(set(kinds).difference(ORDINARY_LAYERS)):
        refuse(f"has layers of the type {others[0]} ({family})")
    if not setting("num_attention_heads") or not setting("max_position_embeddings"):
        refuse(f"has no attention heads, or no longest length ({family})")

    matrices = [weight for weight in find_decoder(model).parameters() if weight.ndim > 1]
    matrices = [weight for weight in matrices if weight is not model.get_input_embeddings().weight]
    chosen = setting("num_experts_per_tok") or 1
    heads, hidden = config.num_attention_heads, config.hidden_size
    inner = setting("intermediate_size", "n_inner", "ffn_dim") or 4 * hidden
    inner = max(inner) if isinstance(inner, list) else inner
    return ModelConfig(
        family=family,
        vocab=config.vocab_size,
        hidden=hidden,
        intermediate=max(inner, chosen * ((setting("moe_intermediate_size") or inner) + hidden) * (chosen > 1)),
        layers=config.num_hidden_layers,
        heads=heads,
        kv_heads=1 if setting("multi_query") else setting("num_key_value_heads") or heads,
        head_size=setting("head_dim") or hidden // heads,
        positions=_fixed_positions(config),
        windows=tuple(window * (kind == "sliding_attention") for kind in kinds),
        capped=bool(setting("attn_logit_softcapping")),
        # A stack of experts has three dimensions, and a token uses only some of them.
        layer_parameters=sum(each[0].numel() * chosen if each.ndim == 3 else each.numel() for each in matrices),
        parameters=sum(weight.numel() for weight in model.parameters()),
        stored_dtype=str(whole.dtype).removeprefix("torch.") if whole.dtype else None,
    )


def _fixed_positions(config: Any) -> int:
    """Past its first length, LongRoPE changes every position's angles, and with them the keys that are cached."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [each for each in (rope, *rope.values()) if isinstance(each, dict) and each.get("rope_type") == "longrope"]
    lengths: list[int] = [config.max_position_embeddings, *(each["original_max_position_embeddings"] for each in kinds)]
    return min(lengths)


if __name__ == "__main__":
    try:
        answer: ModelConfig | str = describe(sys.argv[1], sys.argv[2] == "True")
    except StartupError as refusal:
        answer = str(refusal)
    print("\n" + msgspec.json.encode(answer).decode())  # On the last line, whatever a model's code has printed.
