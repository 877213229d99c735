"""Gives the device's memory back, and takes it again.

Every tensor stays the object that it was, and only its storage is emptied and filled. So views,
ties and plans all hold. Addresses change, which only CUDA graphs know, so they are captured again.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from radixlm_kernels.recurrent.interface import EMPTY_SLOT, States

from ..models.weights.in_place import tensors_in
from .device import free_memory
from .runner import ModelRunner

HOST = torch.device("cpu")
MOVED_FROM = ("cuda",)  # The weights of a model on a CPU are in the host's memory already.


class Sleep:
    """One sleep of a runner. The steps that may fail come apart, so that the ranks can agree."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._on_gpu = runner.device.type == "cuda"
        self._pools = _storages(runner.kv, runner.device)
        self._moved: dict[int, UntypedStorage] = {}
        if runner.device.type in MOVED_FROM:
            held = [runner.model, runner.tables, runner.attention, runner.recurrence, runner.images]
            found = _storages(held, runner.device)
            self._moved = {key: each for key, each in found.items() if key not in self._pools}
        storages = [*self._pools.values(), *self._moved.values()]
        self._sizes = [(storage, storage.nbytes()) for storage in storages]
        self._on_host: dict[int, UntypedStorage] = {}
        self._freed_bytes = 0  # on a GPU, with the graphs' own

    def save(self, ranks: int) -> None:
        """Copy all but the pools to the host, whose memory so many ranks share."""
        needed = ranks * sum(storage.nbytes() for storage in self._moved.values())
        _check_room(needed, HOST)
        for key, storage in self._moved.items():
            self._on_host[key] = UntypedStorage(storage.nbytes()).copy_(storage)

    def begin(self) -> None:
        reserved = self._reserved_bytes()
        self._runner.drop_graphs()
        self.release()
        self._freed_bytes = reserved - self._reserved_bytes()

    def release(self) -> None:
        for storage, _ in self._sizes:
            storage.resize_(0)
        free_memory(self._runner.device)

    def reserve(self) -> None:
        """Take the memory again. If that fails, `release` gives back what was taken."""
        _check_room(self._freed_bytes, self._runner.device)
        for storage, size in self._sizes:
            storage.resize_(size)

    def restore(self) -> None:
        for key, storage in self._moved.items():
            storage.copy_(self._on_host.pop(key))
        for cache in self._runner.kv:
            if isinstance(cache, States):
                for tensor in cache:
                    tensor[EMPTY_SLOT] = 0

    def memory_of(self, tensor: Tensor) -> Tensor:
        """The view of the host's copy that stands for a tensor, or the tensor if it has stayed."""
        saved = None if tensor.is_mkldnn else self._on_host.get(id(tensor.untyped_storage()))
        if saved is None:
            return tensor
        view = torch.empty(0, dtype=tensor.dtype)
        return view.set_(saved, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _reserved_bytes(self) -> int:
        if not self._on_gpu:
            return 0
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(self._runner.device)


def _storages(roots: Iterable[object], device: torch.device) -> dict[int, UntypedStorage]:
    """Those that can be emptied, by their ids. torch has one object for each while it is held."""
    tensors = [each for each in tensors_in(roots) if each.device == device and not each.is_mkldnn]
    storages = [tensor.untyped_storage() for tensor in tensors]
    return {id(storage): storage for storage in storages if storage.resizable()}


def _check_room(needed: int, device: torch.device) -> None:
    free = free_memory(device)
    if free < needed:
        raise MemoryError(
            f"It takes {needed / 2**30:.2f} GiB on {device}, and {free / 2**30:.2f} GiB is free."
        )
