"""Loads new weights for a model that transformers runs. All of them pass through host memory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...checkpoint.hub import read_json
from ...common.errors import StartupError
from ..weights.checkpoint import check_finite
from ..weights.in_place import Visit
from .load import load_files

# Parts of the names of settings that do not change what a loaded model computes.
INERT_SETTINGS = ("dtype", "drop", "token_id", "use_cache", "version", "architectures", "auto_map")


def load_again(model: Any, files: Sequence[str], folder: str, visit: Visit) -> None:
    """Visit each tensor of transformers' ``model``. ``folder`` may hold a config.json to check."""
    if folder:
        _check_settings(model.config, Path(folder))
    new = load_files(model, files, model.dtype).state_dict()
    first_at: dict[int, str] = {}  # by the id of a tensor, its first name
    for name, old in model.state_dict(keep_vars=True).items():
        first = first_at.setdefault(id(old), name)
        if first == name:
            check_finite(name, new[name])
            visit(name, old, new[name])
        else:
            _check_still_tied(first, name, new)


def _check_still_tied(first: str, second: str, new: dict[str, Tensor]) -> None:
    if not torch.equal(new[first], new[second]):
        raise StartupError(f"{second} is tied to {first} in this engine, so they must be equal.")


def _check_settings(config: Any, folder: Path) -> None:
    """Read config.json with the class that is loaded already, so that no code comes with it."""
    given = read_json(folder / "config.json")
    if not given:
        return
    if given.get("model_type") != config.model_type:  # The model may be its text half.
        given = given.get("text_config", given)
    new = _effective(type(config).from_dict(given).to_dict())
    for name, value in _effective(config.to_dict()).items():
        if new.get(name, value) != value:
            raise StartupError(f"config.json changes {name}, which takes a new engine.")


def _effective(settings: dict[Any, Any]) -> dict[Any, Any]:
    return {
        name: _effective(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if not str(name).startswith("_") and not any(part in str(name) for part in INERT_SETTINGS)
    }
