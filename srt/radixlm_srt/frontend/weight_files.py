"""The files that hold an engine's weights: those of a folder, or tensors written for the core."""

import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from ..checkpoint.hub import SINGLE_WEIGHTS, WEIGHTS_INDEX, read_json
from ..common.errors import RequestError, StartupError
from ..common.images import Sight, name_in_tower

SHARD_BYTES = 2**30  # So much is copied to the host at a time.

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]


class Scratch:
    """A temporary folder, which is deleted once nothing refers to it."""

    def __init__(self) -> None:
        self.name = tempfile.mkdtemp(prefix="radixlm-weights-")
        weakref.finalize(self, _delete, self.name, os.getpid())


def _delete(folder: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child, such as a data loader's, must leave it alone.
        shutil.rmtree(folder, ignore_errors=True)


class WeightFile(NamedTuple):
    """A file as it was when it was chosen."""

    path: str
    stamp: tuple[int, ...] | None
    keeper: Scratch | None = None  # the folder of a file that we wrote

    @classmethod
    def at(cls, path: str | Path) -> "WeightFile":
        return cls(str(path), _stamp(str(path)))

    @property
    def has_changed(self) -> bool:
        return _stamp(self.path) != self.stamp


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def files_in(folder: Path) -> list[WeightFile]:
    """The safetensors that a start would read. An index can name only the folder's own files."""
    names = [SINGLE_WEIGHTS]
    if not (folder / SINGLE_WEIGHTS).is_file():
        names = _indexed_names(folder) or names
    for name in names:
        if not (folder / name).is_file():
            raise StartupError(f"{folder} has no {name}. Only safetensors weights are read.")
    return [WeightFile.at(folder / name) for name in names]


def _indexed_names(folder: Path) -> list[str]:
    by_tensor = read_json(folder / WEIGHTS_INDEX).get("weight_map", {})
    if not isinstance(by_tensor, dict):
        raise StartupError(f"The weight_map in {WEIGHTS_INDEX} must be an object.")
    for name in by_tensor.values():
        if not (isinstance(name, str) and name.endswith(".safetensors") and "/" not in name):
            raise StartupError(
                f"{WEIGHTS_INDEX} names {name!r:.200}, which is not a safetensors file beside it."
            )
    return sorted(set(by_tensor.values()))


def laid_over(old: Sequence[WeightFile], new: Sequence[WeightFile]) -> list[WeightFile]:
    """``new``, after those of ``old`` that hold some tensor which no later file has."""
    kept = list(new)
    covered = {name for file in new for name in _tensor_names(file)}
    for file in reversed(old):
        if file.has_changed:
            raise StartupError(
                f"A partial update reads the other tensors from {file.path}, which has changed "
                "since it was loaded. Give every tensor."
            )
        names = _tensor_names(file)
        if not covered.issuperset(names):
            kept.insert(0, file)
            covered.update(names)
    return kept


def tower_tensors(
    old: Mapping[str, WeightFile], files: Sequence[WeightFile], sight: Sight | str
) -> dict[str, WeightFile]:
    """The file of each of a vision tower's tensors, the oldest first, once ``files`` are loaded."""
    if isinstance(sight, str):
        return {}
    tensors = dict(old)
    for file in files:
        for stored_name in _tensor_names(file):
            if name := name_in_tower(stored_name, sight.parts):
                tensors.pop(name, None)
                tensors[name] = file
    return tensors


def _tensor_names(file: WeightFile) -> list[str]:
    try:
        with safe_open(file.path, "numpy") as opened:
            return list(opened.keys())
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{file.path} is damaged ({error}).") from None


def write_tensors(tensors: NamedTensors) -> list[WeightFile]:
    """Write torch's tensors or numpy's arrays to temporary files."""
    keeper = Scratch()
    files = []
    for number, shard in enumerate(_shards(tensors)):
        path = os.path.join(keeper.name, f"{number}.safetensors")
        try:
            _save(shard, path)
        except (SafetensorError, OSError) as error:
            raise StartupError(f"{path} cannot be written ({error}). Set TMPDIR.") from None
        files.append(WeightFile(path, _stamp(path), keeper))
    if not files:
        raise RequestError("weights holds no tensor", "weights")
    return files


def _shards(tensors: NamedTensors) -> Iterator[dict[str, Any]]:
    """Copies on the host, some at a time. A shard has only arrays, or only tensors."""
    shard: dict[str, Any] = {}
    size = 0
    for name, tensor in _pairs(tensors):
        copy = _host_copy(name, tensor)
        if shard and (size > SHARD_BYTES or type(copy) is not type(next(iter(shard.values())))):
            yield shard
            shard = {}
            size = 0
        shard[name] = copy
        size += copy.nbytes
    if shard:
        yield shard


def _pairs(tensors: NamedTensors) -> Iterator[tuple[str, Any]]:
    wanted = "weights must be a folder, or names with their tensors"
    if not isinstance(tensors, Iterable):
        raise RequestError(f"{wanted}, not {type(tensors).__name__}", "weights")
    seen = set()
    for pair in tensors.items() if isinstance(tensors, Mapping) else tensors:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise RequestError(f"{wanted}, such as a state_dict()", "weights")
        name, tensor = pair
        if name in seen:
            raise RequestError(f"weights names {name} twice", "weights")
        seen.add(name)
        yield name, tensor


def _host_copy(name: str, tensor: Any) -> Any:
    """A copy shares no memory, as tied weights do, and a generator may reuse what it gave."""
    if isinstance(tensor, np.ndarray) and tensor.dtype.kind in "fiu":
        return np.array(tensor, order="C")
    torch = sys.modules.get("torch")  # Only a caller that has imported it can have its tensors.
    if torch is None or not isinstance(tensor, torch.Tensor):
        kind = type(tensor).__name__
        raise RequestError(f"{name} must be a tensor or an array of numbers, not {kind}", "weights")
    plain = tensor.detach()
    if type(plain) is not torch.Tensor or plain.is_meta or plain.layout != torch.strided:
        raise RequestError(f"{name} must be a whole, dense tensor. Gather it first.", "weights")
    return plain.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _save(shard: dict[str, Any], path: str) -> None:
    if isinstance(next(iter(shard.values())), np.ndarray):
        from safetensors.numpy import save_file as save_arrays

        save_arrays(shard, path)
    else:
        from safetensors.torch import save_file as save_tensors

        save_tensors(shard, path)
