"""Computes the masks that a step draws under. This runs for every constrained token."""

import math
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from time import perf_counter

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from ..common.messages import MASK_WORD_BITS
from .compiled import Compiled
from .pace import MASK_SECONDS
from .remote import RemoteState
from .state import GrammarState

ALL_ALLOWED = -1  # as a word
LATE_SECONDS = 0.1  # the longest that a step waits for one lexer's masks
THREADS = 64  # started only as needed: one for each lane, and those that late masks still hold
INLINE_ROWS = 16  # Up to so many masks are computed without a hand-off to a thread.

# What a row may draw: whatever its grammar allows next, one given token, or a ready-made mask.
Allowed = GrammarState | RemoteState | int | bytes


class Group:
    """The rows of a step that share a lexer, and so can only take turns."""

    def __init__(self, compiled: Compiled) -> None:
        self.compiled = compiled
        self.rows: list[tuple[LLMatcher, int]] = []  # each with the index of its mask
        self.seconds: float | None = None  # set once every mask is there


class MaskFiller:
    """Computes a step's masks, with a thread for each lane, and does not wait for slow ones.

    A row that gets no mask may draw anything. Its grammar is then no longer `usable`, so the draw
    is thrown away, and the request goes on in a sandbox.
    """

    def __init__(self, lanes: int, vocab: int) -> None:
        self._lanes = lanes
        self._words = math.ceil(vocab / MASK_WORD_BITS)
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="radixlm-masks")
        self._own = threading.local()  # each thread's LLExecutor

    def fill(self, rows: Sequence[Allowed]) -> NDArray[np.int32]:
        """A mask for each row, with a bit set for each token that it may draw."""
        bits = np.zeros((len(rows), self._words), np.uint32)
        groups: dict[int, Group] = {}  # by the id of a `Compiled`
        for i, allowed in enumerate(rows):
            if isinstance(allowed, GrammarState) and not allowed.mask:
                key = id(allowed.compiled)
                if key not in groups:
                    groups[key] = Group(allowed.compiled)
                groups[key].rows.append((allowed.matcher, i))
            elif isinstance(allowed, int):
                bits[i, allowed // MASK_WORD_BITS] = 1 << (allowed % MASK_WORD_BITS)
            else:
                mask = allowed if isinstance(allowed, bytes) else allowed.mask
                # llguidance's own masks have a spare bit, which may take a word more.
                bits[i] = np.frombuffer(mask, np.uint32, count=self._words)
        masks = bits.view(np.int32)

        usable = [group for group in groups.values() if group.compiled.usable]
        if len(rows) > INLINE_ROWS and len(usable) > 1:
            masks = self._fill_in_threads(usable, masks)
        else:
            _fill_here(usable, masks)
        for group in groups.values():
            if group.seconds is not None and group.compiled.usable:
                group.compiled.pace.charge(group.seconds - MASK_SECONDS * len(group.rows))
            else:
                masks[[row for _, row in group.rows]] = ALL_ALLOWED
        return masks

    def _fill_in_threads(self, groups: list[Group], masks: NDArray[np.int32]) -> NDArray[np.int32]:
        """Returns the masks: a copy, if a late thread may still write to these."""
        queue = deque(groups)
        thread_count = min(self._lanes, len(groups))
        tasks = [self._threads.submit(self._work, queue, masks) for _ in range(thread_count)]
        # There are two waits, so that a pause of the whole process uses up only one.
        for _ in range(2):
            if not wait(tasks, timeout=LATE_SECONDS / 2).not_done:
                for task in tasks:
                    task.result()  # This raises what the thread did.
                return masks

        # No thread has reached these groups, which is not their fault.
        unstarted = []
        with suppress(IndexError):
            while True:
                unstarted.append(queue.popleft())
        _fill_here(unstarted, masks)
        wait(tasks, timeout=MASK_SECONDS)  # for a quick group that had only just begun
        for group in groups:
            if group.seconds is None:
                _give_up(group)
        return masks.copy()

    def _work(self, queue: deque[Group], masks: NDArray[np.int32]) -> None:
        if not hasattr(self._own, "executor"):
            self._own.executor = LLExecutor(num_threads=1)  # It releases the GIL while it works.
        while True:
            try:
                group = queue.popleft()
            except IndexError:
                return
            began = perf_counter()
            fill_next_token_bitmask_par(self._own.executor, group.rows, masks)
            group.seconds = perf_counter() - began


def _fill_here(groups: list[Group], masks: NDArray[np.int32]) -> None:
    """Compute masks one by one. llguidance's limits bound each, and a late group is cut short."""
    address = masks.ctypes.data
    row_bytes = masks.strides[0]
    for group in groups:
        began = perf_counter()
        for matcher, row in group.rows:
            if perf_counter() > began + LATE_SECONDS:
                _give_up(group)
                break
            matcher.unsafe_compute_mask_ptr(address + row * row_bytes, row_bytes)
        else:
            group.seconds = perf_counter() - began


def _give_up(group: Group) -> None:
    group.compiled.spoilt.set()
    group.compiled.pace.charge(LATE_SECONDS)
