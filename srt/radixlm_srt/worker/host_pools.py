"""The tier's memory on the host, and the copies between it and the device's pools.

On the host, all that a slot holds in every layer is one row of bytes. A copy goes through a
buffer of such rows on the device, so that each run of neighbouring host slots is one transfer.
"""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import cycle, pairwise
from math import gcd
from mmap import PAGESIZE

import numpy as np
import torch
from torch import Tensor

from radixlm_kernels.arrays import Ints, upload
from radixlm_kernels.choose import MoveRows

from ..common.errors import StartupError
from ..common.messages import Limits
from ..models.base import Model
from ..scheduler.step import Copy, Ended, Moves
from .host_sizes import LOAD_LANES, STORE_LANES, staged_rows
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
        if device.type == "cuda" and width:
            self.rows = _pinned((size + 1) * width * word.itemsize).view(word).view(-1, width)
            weakref.finalize(self, _unpin, self.rows).atexit = False
        else:
            self.rows = torch.empty(size + 1, width, dtype=word)
        self._chunk_rows = min(staged_rows(width * word.itemsize), max(size, 1))
        shape = (self._chunk_rows, width)
        self._outgoing = torch.empty(STORE_LANES, *shape, dtype=word, device=device)
        self._incoming = torch.empty(LOAD_LANES, *shape, dtype=word, device=device)
        if width:
            self._compile()

    def chunks(self, moves: Moves) -> Iterator[Moves]:
        """The moves in the order of the host's slots, as many at a time as a buffer holds."""
        if not self._tensors or not len(moves.host):
            return
        order = np.argsort(moves.host)
        for start in range(0, len(order), self._chunk_rows):
            some = order[start : start + self._chunk_rows]
            yield Moves(moves.device[some], moves.host[some])

    def store(self, chunk: Moves, lane: int) -> None:
        slots = upload(chunk.device.astype(np.int64), self._device)
        buffer = self._outgoing[lane, : len(slots)]
        self._move_rows(self._tensors, slots, buffer, True)
        for in_buffer, on_host in self._runs(buffer, chunk.host):
            on_host.copy_(in_buffer, non_blocking=True)

    def load(self, chunk: Moves, lane: int) -> None:
        # The slots go first, so that nothing but the rows stands between the bus and the kernel.
        slots = upload(chunk.device.astype(np.int64), self._device)
        buffer = self._incoming[lane, : len(slots)]
        for in_buffer, on_host in self._runs(buffer, chunk.host):
            in_buffer.copy_(on_host, non_blocking=True)
        self._move_rows(self._tensors, slots, buffer, False)

    def _compile(self) -> None:
        """Move slot 0 there and back, so that no step waits for a kernel to compile."""
        slot = torch.zeros(1, dtype=torch.int64, device=self._device)
        for to_buffer in (True, False):
            self._move_rows(self._tensors, slot, self._outgoing[0, :1], to_buffer)

    def _runs(self, buffer: Tensor, host_slots: Ints) -> Iterator[tuple[Tensor, Tensor]]:
        """The buffer's rows and the host's, for each run of neighbouring slots."""
        breaks = np.flatnonzero(np.diff(host_slots) != 1) + 1
        for start, end in pairwise([0, *breaks.tolist(), len(host_slots)]):
            first = int(host_slots[start])
            yield buffer[start:end], self.rows[first : first + end - start]


def _pinned(size: int) -> Tensor:
    """So many bytes, in whole pages that are locked in place.

    torch's ``pin_memory`` would round the size up to a power of two. numpy asks for huge pages.
    """
    memory = torch.from_numpy(np.empty(size + PAGESIZE, np.uint8))
    tensor = memory.narrow(0, -memory.data_ptr() % PAGESIZE, size)
    error = torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)
    if int(error):
        raise StartupError(
            f"{tensor.nbytes / 2**30:.1f} GiB of the host's memory could not be pinned ({error}). "
            "Lower host_kv_tokens."
        )
    return tensor


def _unpin(tensor: Tensor) -> None:
    """Memory that is freed while locked would stay so, under whatever next gets its addresses."""
    torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())


class Direction:
    """The copies of one direction. Their chunks take turns on its lanes' streams."""

    def __init__(self, device: torch.device, lanes: int) -> None:
        """A CPU has no streams, and its copies end at once."""
        on_gpu = device.type == "cuda"
        self._streams = [torch.cuda.Stream(device) for _ in range(lanes)] if on_gpu else []
        self._turns = cycle(range(lanes))
        self._events: deque[list[torch.cuda.Event]] = deque()  # of each copy under way

    @contextmanager
    def copying(self) -> Iterator[None]:
        """What is queued within is one copy, which runs after the steps queued so far."""
        for stream in self._streams:
            stream.wait_stream(torch.cuda.current_stream())
        yield
        self._events.append([stream.record_event() for stream in self._streams])

    @contextmanager
    def next_lane(self) -> Iterator[int]:
        lane = next(self._turns)
        with torch.cuda.stream(self._streams[lane]) if self._streams else nullcontext():
            yield lane

    def count_ended(self) -> int:
        for count, events in enumerate(self._events):
            if not all(event.query() for event in events):
                return count
        return len(self._events)

    def retire(self, count: int) -> None:
        """Have later steps, and so later copies, wait for the oldest ``count`` copies."""
        for _ in range(count):
            for event in self._events.popleft():
                torch.cuda.current_stream().wait_event(event)


class HostPools:
    """Runs the scheduler's copies beside the steps."""

    def __init__(self, model: Model, limits: Limits, pools: Pools) -> None:
        device = model.device
        move_rows = model.kernels.move_rows
        self.main = HostPool(pools.main, limits.host_tokens, device, move_rows)
        self.extras = HostPool(pools.second, limits.host_extras, device, move_rows)
        self._stores = Direction(device, STORE_LANES)
        self._loads = Direction(device, LOAD_LANES)

    def start(self, copy: Copy) -> None:
        """Queue a copy, to run after all the steps that have been queued."""
        direction = self._stores if copy.to_host else self._loads
        move = HostPool.store if copy.to_host else HostPool.load
        with direction.copying():
            for pool, moves in ((self.main, copy.main), (self.extras, copy.extras)):
                for chunk in pool.chunks(moves):
                    with direction.next_lane() as lane:
                        move(pool, chunk, lane)

    def take_ended(self) -> Ended:
        ended = Ended(self._stores.count_ended(), self._loads.count_ended())
        self.retire(ended)
        return ended

    def retire(self, ended: Ended) -> None:
        """Act on what rank 0 has seen end. Another rank's own copies may take a little longer."""
        self._stores.retire(ended.stores)
        self._loads.retire(ended.loads)
