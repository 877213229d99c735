"""What a training loop asks of an engine: new weights, sleep and waking."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from numbers import Integral
from pathlib import Path
from typing import Any

import msgspec

from ..checkpoint.config import blaming_config, read_config
from ..common.checks import check_flag, check_text
from ..common.errors import RequestError, StartupError
from ..models.families import FAMILIES
from ..models.families.base import read_family
from ..models.specs.model import ModelSpec
from .core_client import CoreClient, Weights
from .weight_files import (
    NamedTensors,
    WeightFile,
    files_in,
    laid_over,
    tower_tensors,
    write_tensors,
)

MAX_VERSION_LENGTH = 256


class Training:
    """Any thread may call. Changes are made one at a time, each on the state that the last left."""

    def __init__(self, core: CoreClient, model: ModelSpec) -> None:
        self._core = core
        self._model = model
        self._turn = threading.Lock()

    def update_weights(
        self,
        weights: str | os.PathLike[str] | NamedTensors,
        version: str | int | None = None,
        partial: bool = False,
    ) -> str:
        """Replace the weights, and return their version."""
        check_flag(partial, "partial")
        name = None if version is None else _check_version(version)
        self._core.check_alive()
        try:
            if isinstance(weights, str | os.PathLike):
                folder = str(self._check_folder(Path(weights)))
                files = files_in(Path(folder))
            else:
                folder = ""
                files = write_tensors(weights)
            new_version: str = self._in_turn(lambda: self._update(files, folder, name, partial))
        except (StartupError, OSError) as error:
            raise RequestError(f"The weights were not updated. {error}", "weights") from None
        return new_version

    def sleep(self) -> None:
        self._in_turn(self._core.sleep)

    def wake(self) -> None:
        self._in_turn(self._core.wake)

    def _in_turn(self, start: Callable[[], Future[Any]]) -> Any:
        """The turn ends when the core answers, even if Ctrl-C has ended the wait for that."""
        self._core.check_owner()
        self._turn.acquire()
        try:
            future = start()
        except BaseException:
            self._turn.release()
            raise
        future.add_done_callback(lambda _: self._turn.release())
        return future.result()

    def _update(
        self, files: list[WeightFile], folder: str, version: str | None, partial: bool
    ) -> Future[Any]:
        old = self._core.weights
        if partial and not self._model.decoder:
            raise StartupError(
                f"transformers runs this {self._model.family} model, "
                "which takes no partial update. Give every tensor."
            )
        if partial:
            files = laid_over(old.files, files)
        updates = old.updates + 1
        tower = tower_tensors(old.tower, files, self._core.ready.sight)
        new = Weights(files, version or str(updates), updates, tower)
        return self._core.update_weights(new, folder)

    def _check_folder(self, given: Path) -> Path:
        """Refuse a config.json of another model. The core checks one that transformers runs."""
        folder = given.expanduser().resolve()
        if not folder.is_dir():
            raise StartupError(f"{given} is not a folder.")
        if self._model.decoder and (folder / "config.json").is_file():
            _check_same_model(self._model, folder)
        return folder


def _check_same_model(old: ModelSpec, folder: Path) -> None:
    config = read_config(folder)
    with blaming_config(folder):
        family = FAMILIES.get(config["model_type"])
        if family is None:
            raise StartupError(f"config.json is of a {config['model_type']}, not a {old.family}.")
        new = read_family(family, config)
    new = msgspec.structs.replace(new, stored_dtype=old.stored_dtype, family=old.family)
    if difference := _first_difference(msgspec.to_builtins(old), msgspec.to_builtins(new)):
        raise StartupError(f"config.json changes {difference}, which takes a new engine.")


def _first_difference(old: Any, new: Any, path: tuple[str, ...] = ()) -> str | None:
    """Say where the first value that differs is and, if it is a plain one, how it has changed."""
    if old == new:
        return None
    if isinstance(old, list | tuple) and isinstance(new, list | tuple) and len(old) == len(new):
        old = dict(enumerate(old))
        new = dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if inner := _first_difference(value, new.get(key), (*path, str(key))):
                return inner
    setting = ".".join(path)
    return f"{setting} from {old} to {new}" if isinstance(old, int | float | str) else setting


def _check_version(version: object) -> str:
    if isinstance(version, Integral) and not isinstance(version, bool):
        version = str(version)
    text = check_text(version, "version")
    if not 0 < len(text) <= MAX_VERSION_LENGTH:
        raise RequestError(f"version must have 1 to {MAX_VERSION_LENGTH} characters", "version")
    return text
