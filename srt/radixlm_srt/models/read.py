"""Reads a model's spec from its folder, and refuses what the runtime would compute wrongly."""

from pathlib import Path

import msgspec

from ..checkpoint import unread
from ..checkpoint.config import Config, blaming_config, read_config, refuse
from ..common.config import W8A8, EngineConfig
from ..common.errors import StartupError
from .bridge.programs import ask_transformers
from .families import FAMILIES
from .families.base import read_family
from .specs.model import ModelSpec

OWN_FAMILIES = ", ".join(name for name in FAMILIES if not name.endswith("_text"))


def read_spec(folder: Path, trust_remote_code: bool = False) -> ModelSpec:
    """By the model's family if it is one of ours, and otherwise by transformers."""
    config = read_config(folder)
    with blaming_config(folder):
        unread.check_is_causal(config)
        longest = unread.longest_without_chunks(config)
    spec = _read_spec(folder, config, trust_remote_code)
    return msgspec.structs.replace(spec, positions=min(spec.positions, longest or spec.positions))


def _read_spec(folder: Path, config: Config, trust_remote_code: bool) -> ModelSpec:
    has_own_code = trust_remote_code and config.get("auto_map")

    def bridged() -> ModelSpec:
        if not has_own_code:
            with blaming_config(folder):
                unread.check_for_transformers(config)
        return ask_transformers(folder, trust_remote_code)

    with blaming_config(folder):
        model_type = config["model_type"]
        family = FAMILIES.get(model_type)
    is_quantized = bool(config["quantization_config"])
    if family is None:
        if is_quantized:
            refuse(f"is a quantised {model_type}", f"Only these types may be: {OWN_FAMILIES}.")
        return bridged()

    has_bridge = family.has_bridge and not is_quantized
    if has_bridge and has_own_code:
        return bridged()
    with blaming_config(folder):  # transformers' code for the family ignores these too.
        unread.check_for_family(config, read=family.__struct_fields__)
    try:
        with blaming_config(folder):
            return read_family(family, config)
    except StartupError:
        if not has_bridge:
            raise
    return bridged()  # It may know the setting that we do not.


def check_options(spec: ModelSpec, config: EngineConfig) -> None:
    """Refuse the engine's options that this model cannot take."""
    if config.quantize == W8A8 and spec.quantization:
        if not spec.quantization.is_fp8:
            raise StartupError(
                f"quantize '{W8A8}' takes only 16-bit and FP8 models, "
                "and this one is quantised in another way."
            )
    elif config.quantize and (spec.quantization or not spec.decoder):
        cause = "is quantised already" if spec.quantization else _bridged(spec)
        raise StartupError(
            f"quantize takes only 16-bit {OWN_FAMILIES} models, and this one {cause}."
        )
    if config.tp > 1 and not spec.decoder:
        raise StartupError(f"tp takes only {OWN_FAMILIES} models, and this one {_bridged(spec)}.")
    if config.speculate and spec.states:
        raise StartupError(
            f"speculate does not work with a {spec.family} model, whose recurrent layers "
            "cannot take back a wrong guess. Leave it at 0."
        )
    spec.shard(config.tp)  # Raises if it does not divide among so many ranks.
    spec.context_length(config.context_length)  # Raises if that is more than it allows.


def check_takes_adapters(spec: ModelSpec) -> None:
    if not spec.decoder:
        raise StartupError(
            f"Adapters take only {OWN_FAMILIES} models, and this one {_bridged(spec)}."
        )


def _bridged(spec: ModelSpec) -> str:
    if spec.family in FAMILIES:
        return "has a setting that only transformers' code can run"
    return f"is a {spec.family}"
