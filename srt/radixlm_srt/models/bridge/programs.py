"""Runs the bridge's programs in other processes, so that the caller's loads no torch."""

import subprocess
import sys
from pathlib import Path

import msgspec

from ...common.errors import StartupError
from ...common.processes import child_environment
from ..specs.model import ModelSpec


def ask_transformers(folder: Path, trust_remote_code: bool) -> ModelSpec:
    """Have transformers describe a model."""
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
