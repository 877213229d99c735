"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

from ..common.errors import StartupError

SINGLE_WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    *PROCESSOR_FILES,
    TOOL_TEMPLATE,
    WEIGHTS_INDEX,
]


def find_folder(name: str, quiet: bool, files: list[str] = SMALL_FILES) -> Path:
    """The folder ``name``, or the Hub's cache of that repository.

    Of a repository, only those of ``files`` that it has are fetched.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder.resolve()
    is_path = folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1
    if is_path:
        raise StartupError(
            f"{name} is not a folder. Give the folder that holds config.json, or a Hub name."
        )
    return _download(name, files, quiet)


def find_weights(name: str, folder: Path, quiet: bool) -> list[Path]:
    """The files that hold the weights.

    Only those that the index lists are fetched: some repositories hold a second copy.
    """
    index = read_json(folder / WEIGHTS_INDEX)
    files = sorted(set(index.get("weight_map", {}).values()))
    # A single file wins, as in transformers: saving one over a sharded model leaves the old index.
    if not files or (folder / SINGLE_WEIGHTS).is_file():
        files = [SINGLE_WEIGHTS]
    if not all((folder / file).is_file() for file in files):
        folder = find_folder(name, quiet, files)
    for file in files:
        if not (folder / file).is_file():
            raise StartupError(
                f"{name} has no {file}. Only safetensors weights are read: download the model "
                "again, or convert it with transformers' save_pretrained()."
            )
    return [folder / file for file in files]


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    remedy = "Repair it or download it again."
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read as JSON ({error}). {remedy}") from error
    if not isinstance(value, dict):
        raise StartupError(f"{path} must hold a JSON object. {remedy}")
    return value


def _download(name: str, files: list[str], quiet: bool) -> Path:
    # Imported here, since it is slow to load and a folder does not need it.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    hides_progress = quiet and not are_progress_bars_disabled()
    if hides_progress:
        disable_progress_bars()
    try:
        return Path(snapshot_download(name, allow_patterns=files))
    except Exception as error:  # The Hub's client lets its HTTP library's errors through.
        raise StartupError(
            f"{name} is not a folder, and could not be fetched from the Hugging Face Hub. "
            "Check the name and the network; for a gated model, set HF_TOKEN. "
            f"({type(error).__name__}: {error})"
        ) from error
    finally:
        if hides_progress:
            enable_progress_bars()
