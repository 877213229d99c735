"""Reads a model's spec from its folder, and refuses what the runtime would compute wrongly."""

import subprocess
import sys
from pathlib import Path

import msgspec

from ..checkpoint import unread
from ..checkpoint.config import Config, blaming_config, read_config, refuse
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
        unread.check_is_causal(config)
        longest = unread.longest_without_chunks(config)
    spec = _read_spec(folder, config, trust_remote_code)
    return msgspec.structs.replace(spec, positions=min(spec.positions, longest or spec.positions))


def _read_spec(folder: Path, config: Config, trust_remote_code: bool) -> ModelSpec:
    def bridged() -> ModelSpec:
        if not has_own_code:
            with blaming_config(folder):
                unread.check_for_transformers(config)
        return ask_transformers(folder, trust_remote_code)

    has_own_code = trust_remote_code and config.get("auto_map")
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


def ask_transformers(folder: Path, trust_remote_code: bool) -> ModelSpec:
    """Have transformers describe the model, in another process, so that this one loads no torch."""
    done = _run_bridge("describe", folder, trust_remote_code)
    if done.returncode:
        cause = done.stderr.strip()[-500:]
        raise StartupError(f"transformers could not describe the model: {cause}")
    last_line = done.stdout.splitlines()[-1]
    answer: ModelSpec | str = msgspec.json.decode(last_line, type=ModelSpec | str)
    if isinstance(answer, str):
        raise StartupError(answer)
    return answer


def convert_tokenizer(folder: Path, trust_remote_code: bool) -> str:
    """Have transformers make the text of a tokenizer.json from a tokenizer's older files."""
    done = _run_bridge("convert_tokenizer", folder, trust_remote_code)
    if done.returncode:
        _, _, cause = done.stderr.strip().rpartition("\n")
        raise StartupError(
            f"{folder} has no tokenizer.json, and transformers could not make one of its other "
            f"files ({cause}). Name a model that has one with the `tokenizer` option."
        )
    return done.stdout.rpartition("\n")[2]


def _run_bridge(name: str, folder: Path, trust: bool) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        [sys.executable, "-P", "-m", f"radixlm_srt.models.bridge.{name}", str(folder), str(trust)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=child_environment(),
    )
