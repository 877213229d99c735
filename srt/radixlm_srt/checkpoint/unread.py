"""Settings that change a model's logits somewhere, though the code that runs it here lacks them.

They come from other servers, or from the families that a config.json was converted from.
Passing over one would give wrong text without a word.
"""

from collections.abc import Container, Iterator
from typing import Any

from .config import Config, refuse

# Each with the value that changes nothing, beside null.
OF_OTHER_FAMILIES: dict[str, Any] = {
    # Attention
    "alibi": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": 0,
    "clip_qkv": None,
    "per_layer_config": {},
    "use_bidirectional_attention": False,
    # Positions
    "llama_4_scaling": None,
    "no_rope_layers": [],
    "rope_traditional": False,
    # The residual and the head
    "embedding_multiplier": 1,
    "final_logit_softcapping": 0,
    "logit_scale": 1,
    "logits_scaling": 1,
    "residual_multiplier": 1,
}
# Settings of RoPE that transformers does not read for any family.
ROPE_OF_OTHER_SERVERS: dict[str, Any] = {
    "attn_factor": 1,
    "extrapolation_factor": 1,
    "apply_yarn_scaling": True,
}


def check_for_family(config: Config, read: Container[str]) -> None:
    """Refuse what one of our own families would ignore. It reads the settings in ``read``."""
    unread = {name: value for name, value in OF_OTHER_FAMILIES.items() if name not in read}
    refuse_unless_neutral(_text_half(config), unread)


def check_for_transformers(config: Config) -> None:
    """Refuse what transformers' code would ignore."""
    for rope in _ropes(_text_half(config)):
        refuse_unless_neutral(rope, ROPE_OF_OTHER_SERVERS)


def check_is_causal(config: Config) -> None:
    if _text_half(config).get("is_causal") is False:
        refuse("attends in both directions (is_causal)")


def longest_without_chunks(config: Config) -> int | None:
    """How far dual chunk attention, if the model has it, is the same as ordinary attention."""
    dual = _text_half(config).get("dual_chunk_attention_config")
    if not dual:
        return None
    first_chunk: int = dual["chunk_size"] - dual["local_size"]
    if first_chunk <= 0:
        raise ValueError("dual chunk attention's chunk_size must be more than its local_size")
    # Past the trained length it also scales its scores.
    return min(first_chunk, dual.get("original_max_position_embeddings") or first_chunk)


def refuse_unless_neutral(settings: Config, neutral: dict[str, Any]) -> None:
    for name, value in neutral.items():
        if settings.get(name) not in (None, value):
            refuse(f"sets {name} to {settings[name]!r:.80}")


def _text_half(config: Config) -> Config:
    return config | (config.get("text_config") or {})


def _ropes(config: Config) -> Iterator[Config]:
    """RoPE's settings in either layout, and those for each type of layer."""
    for name in ("rope_scaling", "rope_parameters"):
        rope = config.get(name) or {}
        yield rope
        yield from (value for value in rope.values() if isinstance(value, dict))
