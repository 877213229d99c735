"""Reads the settings of rotary position embedding (RoPE), in any of config.json's layouts."""

import msgspec

from .config import Config, refuse
from .unread import refuse_unless_neutral

DEFAULT_THETA = 10000.0
TRAINED_LENGTH = "original_max_position_embeddings"
SHARE = "partial_rotary_factor"
# The supported types, and the settings that each must give.
REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "proportional": (),
}
# What may stand beside the fields of `Rope`, and changes nothing in text.
INERT = {"type", "finetuned", "max_position_embeddings", "mrope_section", "mrope_interleaved"}
NEUTRAL = {"extrapolation_factor": 1, "apply_yarn_scaling": True, "llama_4_scaling_beta": 0}


class Rope(msgspec.Struct, frozen=True):
    """The settings under transformers' names."""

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
    attn_factor: float = 1.0  # not transformers': YaRN's own code multiplies its scale by this
    mscale: float | None = None
    mscale_all_dim: float | None = None
    partial_rotary_factor: float = 1.0

    def rotated(self, head_size: int) -> int:
        """How many of a head's first numbers RoPE takes. Their two halves make its pairs."""
        if self.rope_type == "proportional":  # It takes them all, and leaves some pairs still.
            return head_size
        return int(head_size * self.partial_rotary_factor)

    @property
    def stretched_length(self) -> int:
        """The context that YaRN gives, which may pass the config's own; 0 for other types."""
        if self.rope_type != "yarn":
            return 0
        return int(self.factor * self.original_max_position_embeddings)


def read_rope(
    config: Config,
    longest: int,
    default_theta: float = DEFAULT_THETA,
    default_share: float | None = None,
) -> Rope:
    """The model's RoPE. ``longest`` is its `max_position_embeddings`.

    Only a family with a ``default_share`` may rotate a part of each head.
    """
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {name: value for name, value in given.items() if value is not None}
    rope.setdefault("rope_type", rope.get("type", "default"))
    newer = config.get("rope_parameters") or {}
    _check_supported(rope)
    if default_share:
        rope.setdefault(SHARE, config.get(SHARE) or newer.get(SHARE, default_share))
    else:
        _check_whole_heads(rope, config)

    rope[TRAINED_LENGTH] = config.get(TRAINED_LENGTH) or rope.get(TRAINED_LENGTH) or longest
    rope.setdefault("factor", longest / rope[TRAINED_LENGTH])
    # A rope_scaling added by hand to a newer file leaves the theta in rope_parameters.
    theta = config.get("rope_theta") or newer.get("rope_theta", default_theta)
    rope.setdefault("rope_theta", theta)
    return msgspec.convert(rope, Rope)


def _check_supported(rope: Config) -> None:
    if any(isinstance(value, dict) for value in rope.values()):
        refuse("sets RoPE per layer type")
    kind = rope["rope_type"]
    if kind not in REQUIRED:
        refuse(f"uses the RoPE type {kind!r}", f"The supported types are {', '.join(REQUIRED)}.")
    for name in REQUIRED[kind]:
        if name not in rope:
            raise KeyError(f"{name} in its RoPE scaling")
    unknown = dict.fromkeys(sorted(rope.keys() - {*Rope.__struct_fields__, *INERT}))
    refuse_unless_neutral(rope, unknown | NEUTRAL)
    if kind != "yarn":
        refuse_unless_neutral(rope, {"attn_factor": 1})


def _check_whole_heads(rope: Config, config: Config) -> None:
    is_read = rope["rope_type"] == "proportional" and SHARE in rope
    if rope.get(SHARE, config.get(SHARE)) not in (None, 1) and not is_read:
        refuse(f"rotates only part of each head ({SHARE})")
