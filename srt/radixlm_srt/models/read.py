"""Reads a model's spec from its folder, and refuses what the runtime would compute wrongly."""

import subprocess
import sys
from pathlib import Path

import msgspec

from ..checkpoint.config import blaming_config, read_config, refuse
from ..common.config import W8A8, EngineConfig
from ..common.errors import StartupError
from ..common.processes import child_environment
from .families import FAMILIES
from .families.base import read_family
from .specs.model import ModelSpec

OWN_FAMILIES = ", ".join(name for name in FAMILIES if not name.endswith("_text"))


def read_spec(folder: Path, trust_remote_code: bool = False) -> ModelSpec:
    """By the model's family if it is one of ours, and otherwise by transformers."""
    config = read_config(folder)
    with blaming_config(folder):
        model_type = config["model_type"]
        family = FAMILIES.get(model_type)
    is_quantized = bool(config["quantization_config"])
    if family is None:
        if is_quantized:
            refuse(f"is a quantised {model_type}", f"Only these types may be: {OWN_FAMILIES}.")
        return ask_transformers(folder, trust_remote_code)

    has_bridge = family.has_bridge and not is_quantized
    if has_bridge and trust_remote_code and config.get("auto_map"):
        return ask_transformers(folder, trust_remote_code)
    try:
        with blaming_config(folder):
            return read_family(family, config)
    except StartupError:
        if not has_bridge:
            raise
    return ask_transformers(folder, trust_remote_code)  # It may know the setting that we do not.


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


def ask_transformers(folder: Path, trust_remote_code: bool) -> ModelSpec:
    """Have transformers describe the model, in another process, so that this one loads no torch."""
    module = "radixlm_srt.models.bridge.describe"
    done = subprocess.run(
        [sys.executable, "-P", "-m", module, str(folder), str(trust_remote_code)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=child_environment(),
    )
    if done.returncode:
        cause = done.stderr.strip()[-500:]
        raise StartupError(f"transformers could not describe the model: {cause}")
    last_line = done.stdout.splitlines()[-1]
    answer: ModelSpec | str = msgspec.json.decode(last_line, type=ModelSpec | str)
    if isinstance(answer, str):
        raise StartupError(answer)
    return answer
