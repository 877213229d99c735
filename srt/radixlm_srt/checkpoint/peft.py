"""Reads the settings of a LoRA adapter that PEFT saved, and refuses those that we do not apply."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from ..common.errors import StartupError
from .hub import read_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

# Settings that only describe the training, or say which tensors the file has.
HARMLESS = frozenset(
    {
        "auto_mapping",
        "base_model_name_or_path",
        "ensure_weight_tying",
        "eva_config",
        "exclude_modules",
        "fan_in_fan_out",
        "inference_mode",
        "layers_pattern",
        "layers_to_transform",
        "lora_dropout",
        "megatron_config",
        "megatron_core",
        "peft_version",
        "qalora_group_size",
        "revision",
        "runtime_config",
        "target_modules",
        "task_type",
        # These take effect only through `init_lora_weights`.
        "astra_config",
        "corda_config",
        "loftq_config",
        "lora_ga_config",
    }
)
# Any other start takes the adapter's first values out of the base model's weights.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# What the better known of the refused settings stand for.
MEANINGS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "lora_bias": "a bias beside lora_B",
    "modules_to_save": "modules that are trained whole",
    "trainable_token_indices": "trained embeddings",
    "target_parameters": "LoRA on stacked experts",
    "layer_replication": "repeated layers",
}

Rank = Annotated[int, msgspec.Meta(gt=0)]
T = TypeVar("T")


class LoraSettings(msgspec.Struct, frozen=True):
    """What we read of adapter_config.json. The defaults are PEFT's."""

    peft_type: str = "LORA"
    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}
    bias: str = "none"
    init_lora_weights: bool | str = True

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, default=self.r)

    def scale(self, module: str) -> float:
        """What a module's addition is multiplied by."""
        alpha = _by_pattern(self.alpha_pattern, module, default=self.lora_alpha)
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_lora_settings(folder: Path) -> LoraSettings:
    path = folder / ADAPTER_CONFIG
    if not path.is_file():
        raise StartupError(f"There is no {ADAPTER_CONFIG}. Give a folder that PEFT saved.")
    given = {name: value for name, value in read_json(path).items() if value is not None}
    if given.get("peft_type", "LORA") != "LORA":
        raise StartupError(f"Its peft_type is {given['peft_type']}, and only LORA is supported.")
    try:
        settings = msgspec.convert(given, LoraSettings)
        for pattern in (*settings.rank_pattern, *settings.alpha_pattern):
            _matches(pattern, "")
    except (msgspec.ValidationError, re.error) as error:
        raise StartupError(f"{ADAPTER_CONFIG} is not valid: {error}.") from None
    _refuse_unsupported(settings, given)
    return settings


def base_model_of(folder: Path) -> str | None:
    """The model that an adapter was trained on, if the folder holds an adapter and no model."""
    if (folder / "config.json").is_file() or not (folder / ADAPTER_CONFIG).is_file():
        return None
    name = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise StartupError(
            f"{folder} holds an adapter that names no base model. "
            "Give the base as the model, and the adapter in lora."
        )
    return name


def _refuse_unsupported(settings: LoraSettings, given: dict[str, Any]) -> None:
    """A setting that we do not know may change the logits, so it is refused unless it is off."""
    for name, value in given.items():
        if value and name not in HARMLESS and name not in LoraSettings.__struct_fields__:
            meaning = f" ({MEANINGS[name]})" if name in MEANINGS else ""
            raise StartupError(
                f"It sets {name}{meaning}, which is not supported. "
                "Merge it into its base with PEFT's merge_and_unload(), and serve that."
            )
    if settings.bias != "none":
        raise StartupError(f"Its bias is {settings.bias!r}, and only 'none' is supported.")
    if settings.init_lora_weights not in PLAIN_STARTS:
        raise StartupError(
            f"Its init_lora_weights is {settings.init_lora_weights!r}, which changes the base "
            "model too. Save it with PEFT's path_initial_model_for_weight_conversion."
        )


def _by_pattern(values: dict[str, T], module: str, default: T) -> T:
    """The value of the first pattern that a module's name ends with."""
    matching = (value for pattern, value in values.items() if _matches(pattern, module))
    return next(matching, default)


def _matches(pattern: str, module: str) -> bool:
    return re.search(rf"(?:^|\.)(?:{pattern})$", module) is not None
