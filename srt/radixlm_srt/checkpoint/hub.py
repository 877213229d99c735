"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

from ..common.errors import StartupError

SINGLE_WEIGHTS = "model.safetensors"
PICKLED_WEIGHTS = "pytorch_model.bin"
INDEX_SUFFIX = ".index.json"
WEIGHTS_INDEX = SINGLE_WEIGHTS + INDEX_SUFFIX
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


def is_folder(name: str) -> bool:
    return Path(name).expanduser().is_dir()


def find_folder(
    name: str, quiet: bool, files: list[str] = SMALL_FILES, revision: str | None = None
) -> Path:
    """The folder ``name``, or the Hub's cache of that repository at ``revision``.

    Of a repository, only those of ``files`` that it has are fetched. The first is its config.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder.resolve()
    is_path = folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1
    if is_path:
        raise StartupError(
            f"{name} is not a folder. Give the folder that holds {files[0]}, or a Hub name."
        )
    return _download(name, files, quiet, revision)


def fetch_into(folder: Path, name: str, files: list[str], quiet: bool) -> None:
    """Add any of ``files`` that a repository has to the folder that `find_folder` gave for it.

    That folder is named after its commit. So all files are of one commit, even if a branch moves.
    """
    if not is_folder(name) and _missing(folder, files):
        _download(name, files, quiet, revision=folder.name)


def find_weights(name: str, folder: Path, quiet: bool, allow_pickle: bool = False) -> list[Path]:
    """The files that hold the weights: safetensors or else, with ``allow_pickle``, torch's own.

    Only those that the index lists are fetched: some repositories hold a second copy.
    """
    wanted = []
    for single in [SINGLE_WEIGHTS, PICKLED_WEIGHTS] if allow_pickle else [SINGLE_WEIGHTS]:
        if single == PICKLED_WEIGHTS:
            fetch_into(folder, name, [single + INDEX_SUFFIX], quiet)
        files = _weight_files(folder, single)
        fetch_into(folder, name, files, quiet)
        missing = _missing(folder, files)
        if not missing:
            return [folder / file for file in files]
        wanted.append(missing[0])
        if missing != files:  # The other format may hold older weights.
            break
    raise StartupError(
        f"{name} has no {' and no '.join(wanted)}. Download the model again, or save it with "
        "transformers' save_pretrained()."
    )


def is_pickled(file: str) -> bool:
    """Whether one of the files that `find_weights` gave is in torch's format."""
    return file.endswith(".bin")


def _weight_files(folder: Path, single: str) -> list[str]:
    """The files of one format, whose name is ``single`` where it has only one."""
    index = folder / (single + INDEX_SUFFIX)
    shards = read_json(index).get("weight_map", {})
    # A single file wins, as in transformers: saving one over a sharded model leaves the old index.
    if not shards or (folder / single).is_file():
        return [single]
    if not isinstance(shards, dict) or not all(type(file) is str for file in shards.values()):
        raise StartupError(f"{index} must give the name of each tensor's file. Download it again.")
    files = sorted(set(shards.values()))
    for file in files:
        if is_pickled(file) != is_pickled(single):
            raise StartupError(f"{index} lists {file}, which is of another format.")
    return files


def _missing(folder: Path, files: list[str]) -> list[str]:
    return [file for file in files if not (folder / file).is_file()]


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


def _download(name: str, files: list[str], quiet: bool, revision: str | None) -> Path:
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
        return Path(snapshot_download(name, revision=revision, allow_patterns=files))
    except Exception as error:  # The Hub's client lets its HTTP library's errors through.
        at = f" at the revision {revision}" if revision else ""
        raise StartupError(
            f"{name} is not a folder, and could not be fetched from the Hugging Face Hub{at}. "
            "Check the name and the network; for a gated model, set HF_TOKEN. "
            f"({type(error).__name__}: {error})"
        ) from error
    finally:
        if hides_progress:
            enable_progress_bars()
