"""The tier's memory on the host, and the copies between it and the device's pools.

On the host, all that a slot holds in every layer is one row of bytes. A copy goes through a
buffer of such rows on the device, so that each run of neighbouring host slots is one transfer.
"""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import pairwise
from math import gcd

import numpy as np
import torch
from torch import Tensor

from radixlm_kernels.arrays import Ints, upload
from radixlm_kernels.choose import MoveRows

from ..common.errors import StartupError
from ..common.messages import Limits
from ..models.base import Model
from ..scheduler.step import Copy, Ended, Moves
from .host_sizes import staged_rows
from .pools import Pools

WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}  # by their bytes


class HostPool:
    """The host's slots for one of the device's pools."""

    def __init__(
        self, tensors: Sequence[Tensor], size: int, device: torch.device, move_rows: MoveRows
    ) -> None:
        """Each of the device's ``tensors`` is contiguous, and indexed by slot first."""
        # Copies are faster by wide words, and do not care what they hold.
        word = WORDS[gcd(max(WORDS), *(each[0].nbytes for each in tensors))]
        self._tensors = [each.view(len(each), -1).view(word) for each in tensors]
        self._device = device
        self._move_rows = move_rows
        width = sum(each.shape[1] for each in self._tensors)
        self.rows = torch.empty(size + 1, width, dtype=word)
        if device.type == "cuda" and width:
            _pin(self.rows)
            weakref.finalize(self, _unpin, self.rows).atexit = False
        shape = (min(staged_rows(width * word.itemsize), max(size, 1)), width)
        self._outgoing = torch.empty(shape, dtype=word, device=device)
        self._incoming = torch.empty(shape, dtype=word, device=device)
        if width:
            self._compile()

    def store(self, moves: Moves) -> None:
        for slots, host_slots, buffer in self._chunks(moves, self._outgoing):
            self._move_rows(self._tensors, slots, buffer, True)
            for in_buffer, on_host in self._runs(buffer, host_slots):
                on_host.copy_(in_buffer, non_blocking=True)

    def load(self, moves: Moves) -> None:
        for slots, host_slots, buffer in self._chunks(moves, self._incoming):
            for in_buffer, on_host in self._runs(buffer, host_slots):
                in_buffer.copy_(on_host, non_blocking=True)
            self._move_rows(self._tensors, slots, buffer, False)

    def _compile(self) -> None:
        """Move slot 0 there and back, so that no step waits for a kernel to compile."""
        slot = torch.zeros(1, dtype=torch.int64, device=self._device)
        for to_buffer in (True, False):
            self._move_rows(self._tensors, slot, self._outgoing[:1], to_buffer)

    def _chunks(self, moves: Moves, buffer: Tensor) -> Iterator[tuple[Tensor, Ints, Tensor]]:
        """The device's slots, the host's and the buffer's rows, as many at a time as that has."""
        if not self._tensors or not len(moves.host):
            return
        order = np.argsort(moves.host)
        host_slots = moves.host[order]
        slots = upload(moves.device[order].astype(np.int64), self._device)
        for start in range(0, len(order), len(buffer)):
            some = slice(start, start + len(buffer))
            yield slots[some], host_slots[some], buffer[: len(host_slots[some])]

    def _runs(self, buffer: Tensor, host_slots: Ints) -> Iterator[tuple[Tensor, Tensor]]:
        """The buffer's rows and the host's, for each run of neighbouring slots."""
        breaks = np.flatnonzero(np.diff(host_slots) != 1) + 1
        for start, end in pairwise([0, *breaks.tolist(), len(host_slots)]):
            first = int(host_slots[start])
            yield buffer[start:end], self.rows[first : first + end - start]


def _pin(tensor: Tensor) -> None:
    """Lock memory in place. torch's ``pin_memory`` would round its size up to a power of two."""
    error = torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)
    if int(error):
        raise StartupError(
            f"{tensor.nbytes / 2**30:.1f} GiB of the host's memory could not be pinned ({error}). "
            "Lower host_kv_tokens."
        )


def _unpin(tensor: Tensor) -> None:
    """Memory that is freed while locked would stay so, under whatever next gets its addresses."""
    torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())


class Direction:
    """The copies of one direction, which run in turn on a stream of their own."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._events: deque[torch.cuda.Event | None] = deque()  # None where copies do not wait

    def record(self) -> None:
        self._events.append(self.stream.record_event() if self.stream else None)

    def count_ended(self) -> int:
        for count, event in enumerate(self._events):
            if event and not event.query():
                return count
        return len(self._events)

    def retire(self, count: int) -> None:
        """Have later steps, and so later copies, wait for the oldest ``count`` copies."""
        for _ in range(count):
            if event := self._events.popleft():
                torch.cuda.current_stream().wait_event(event)


class HostPools:
    """Runs the scheduler's copies beside the steps."""

    def __init__(self, model: Model, limits: Limits, pools: Pools) -> None:
        device = model.device
        move_rows = model.kernels.move_rows
        self.main = HostPool(pools.main, limits.host_tokens, device, move_rows)
        self.extras = HostPool(pools.second, limits.host_extras, device, move_rows)
        self._stores = Direction(device)
        self._loads = Direction(device)

    def start(self, copy: Copy) -> None:
        """Queue a copy, to run after all the steps that have been queued."""
        direction = self._stores if copy.to_host else self._loads
        stream = direction.stream
        if stream:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream) if stream else nullcontext():
            move = HostPool.store if copy.to_host else HostPool.load
            move(self.main, copy.main)
            move(self.extras, copy.extras)
        direction.record()

    def take_ended(self) -> Ended:
        ended = Ended(self._stores.count_ended(), self._loads.count_ended())
        self.retire(ended)
        return ended

    def retire(self, ended: Ended) -> None:
        """Act on what rank 0 has seen end. Another rank's own copies may take a little longer."""
        self._stores.retire(ended.stores)
        self._loads.retire(ended.loads)
