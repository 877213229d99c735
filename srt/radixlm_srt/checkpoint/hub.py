"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

from ..common.errors import StartupError

SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
]


def find_folder(name: str, quiet: bool, files: list[str] = SMALL_FILES) -> Path:
    """The folder ``name``, or the Hub's cache of that repository with those of ``files`` that it has."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise StartupError(f"{name} is not a folder. Give the folder that holds config.json, or a Hub name.")

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import (  # type: ignore[attr-defined]
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    if hush := quiet and not are_progress_bars_disabled():
        disable_progress_bars()
    try:
        return Path(snapshot_download(name, allow_patterns=files))
    except Exception as error:  # The Hub's client lets its HTTP library's errors through.
        raise StartupError(
            f"{name} is not a folder, and could not be fetched from the Hugging Face Hub. Check the name and "
            f"the network; for a gated model, set HF_TOKEN. ({type(error).__name__}: {error})"
        ) from error
    finally:
        if hush:
            enable_progress_bars()


def find_weights(name: str, folder: Path, quiet: bool) -> list[Path]:
    """Fetches only the files that the index lists: some repositories hold a second copy of the weights."""
    index = read_json(folder / "model.safetensors.index.json")
    files = sorted(set(index.get("weight_map", {}).values()))
    # As in transformers, a single file wins: saving one over a sharded model leaves the old index behind.
    if not files or (folder / "model.safetensors").is_file():
        files = ["model.safetensors"]
    if not all((folder / file).is_file() for file in files):
        folder = find_folder(name, quiet, files)
    for file in files:
        if not (folder / file).is_file():
            raise StartupError(
                f"{name} has no {file}. Only safetensors weights are read: download the model again, or "
                "convert it with transformers' save_pretrained()."
            )
    return [folder / file for file in files]


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read as JSON ({error}). Repair it or download it again.") from error
    if not isinstance(value, dict):
        raise StartupError(f"{path} must hold a JSON object. Repair it or download it again.")
    return value
