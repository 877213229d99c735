"""The pool of the layers that read only a window of tokens.

Every computed token has a slot in the main pool, and the tree knows only those. A token may also
have a window slot. A running request holds those of its last tokens. Others stay, tied to the
tree's slots, until the space is needed. So a request can resume at any cached position whose
window is still there.
"""

from array import array
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from .radix_tree import Node, Slots, view
from .request import HeldKV

NO_SLOT = 0  # It is the padding's, and never handed out.
# So many more tokens than the window are kept, since the next request often parts a little earlier.
MARGIN = 128
SLIDE_EVERY = 32  # tokens, so that few steps pay for it
EVICTED_SHARE = 1 / 32  # of the pool at least, since each eviction searches all of it

# Added to a slot's rank. The lowest rank is evicted first.
AT_RESUME_POINT = 2**50
UNDER_LEASE = 2**51


def most_held(window: int) -> int:
    """The most window slots that a request holds between steps."""
    return window + MARGIN + SLIDE_EVERY


class WindowPool:
    """The window slots 1 to ``size``. Each is free, held by requests, or cached and evictable."""

    def __init__(self, size: int, window: int, main_size: int) -> None:
        self.size = size
        self.window = window
        self.available = size  # free, or evictable
        self.free = array("i", range(size, NO_SLOT, -1))
        # A free slot already counts its next holder, which spares a decoding step the write.
        self.holders = np.ones(size + 1, np.int32)
        self.main_of = np.zeros(size + 1, np.int32)  # the tree's slot for the same token
        self.window_of = np.zeros(main_size + 1, np.int32)  # and the other way round
        self.leased_nodes: Callable[[], Iterable[Node]] = tuple  # where programs will go on
        self.times_freed = np.zeros(size + 1, np.int32)  # by which a store sees that it is spoiled
        self._ranks = np.zeros(size + 1, np.int64)
        self._clock = 0
        self._most_held = most_held(window)
        self._overlong: dict[HeldKV, None] = {}  # those that hold more than that

    def resumable_length(self, cached_slots: "array[int]") -> int:
        """The length of the longest beginning of a cached prefix whose last window is whole."""
        return self.resumable_with(self.window_of[view(cached_slots)])

    def resumable_with(self, window_slots: Slots) -> int:
        """The same for a prefix whose tokens have these window slots, in either tier."""
        holes = np.flatnonzero(window_slots == NO_SLOT)
        if not len(holes):
            return len(window_slots)
        run_ends = np.append(holes[1:], len(window_slots))  # of the run after each hole
        run_lengths = run_ends - holes - 1
        long_enough = run_ends[run_lengths >= self.window - 1]
        return int(long_enough[-1] if len(long_enough) else holes[0])

    def resumes_from(self, length: int) -> int:
        """The first position whose window slot a request needs, to go on after ``length``."""
        return max(length - self.window + 1, 0)

    def attach(self, kv: HeldKV) -> None:
        """Hold the window at the end of a request's cached prefix, which must be resumable."""
        kv.window_start = self.resumes_from(len(kv.slots))
        slots = self.window_of[view(kv.slots[kv.window_start :])]
        self.available -= int(np.count_nonzero(self.holders[slots] == 0))
        self.holders[slots] += 1
        kv.window_slots = array("i", slots.tobytes())

    def grow(self, kv: HeldKV, count: int) -> None:
        """Give a request ``count`` more slots, which must be available."""
        kv.window_slots += self._take(count)
        if len(kv.window_slots) > self._most_held:
            self._overlong[kv] = None

    def publish(self, kv: HeldKV, start: int, tree_slots: "array[int]") -> None:
        """Tie a request's window slots to the tree's slots of the positions from ``start`` on.

        This is also how a path whose windows were evicted gets them back.
        """
        dropped = max(kv.window_start - start, 0)
        main = view(tree_slots[dropped:])
        first = start + dropped - kv.window_start
        slots = view(kv.window_slots[first : first + len(main)])
        self._ranks[slots] = self._ranks[self.window_of[main]]
        self._untie(main)
        self.window_of[main] = slots
        self.main_of[slots] = main

    def slide(self) -> bool:
        """Let go of what has left the requests' windows. Returns whether a prefill made room.

        Call it between steps: a slot that a step reads must be held while that step is planned.
        """
        made_room = False
        for kv in self._overlong:
            count = len(kv.window_slots) - self.window - MARGIN
            if count > 0:
                self._let_go_of_oldest(kv, count)
                made_room = made_room or count > 2 * SLIDE_EVERY
        self._overlong.clear()
        return made_room

    def trim(self, kv: HeldKV) -> None:
        """Let go of the slots past a request's last position: those of wrong guesses."""
        length = len(kv.slots) - kv.window_start
        self._let_go(view(kv.window_slots[length:]), is_kept=False)
        del kv.window_slots[length:]

    def release(self, kv: HeldKV) -> None:
        """Let go of all that a request holds. Its end is where a next turn would resume."""
        self._let_go(view(kv.window_slots), is_kept=True)
        kv.window_slots = array("i")
        kv.window_start = 0

    def forget(self, main_slots: "array[int]") -> None:
        """Drop the windows of tokens that have left the main pool."""
        self._untie(view(main_slots))

    def worth_storing(self, kv: HeldKV, tree_slots: Slots) -> Slots:
        """For each token of a request's path: its window slot if a resume point needs it, or 0."""
        slots = self.window_of[tree_slots]
        is_needed = self._ranks[slots] >= AT_RESUME_POINT
        for point in (*kv.resume_points, len(slots)):
            is_needed[max(point - self.window - MARGIN, 0) : point] = True
        return np.where(is_needed, slots, NO_SLOT)

    def take_for_load(self, count: int) -> Slots:
        """Hold so many slots, which must be available, until `finish_load`."""
        return view(self._take(count)) if count else np.empty(0, np.int32)

    def finish_load(self, slots: Slots, tree_slots: Slots | None) -> None:
        """Tie loaded slots to those of the tree's that have none, and let go of them."""
        if tree_slots is not None:
            is_new = self.window_of[tree_slots] == NO_SLOT
            self.window_of[tree_slots[is_new]] = slots[is_new]
            self.main_of[slots[is_new]] = tree_slots[is_new]
        self._let_go(slots, is_kept=True)

    def give_back(self, slots: Slots) -> None:
        """Return slots to the free list. Every slot that is freed passes through here."""
        self.holders[slots] = 1
        self._ranks[slots] = 0
        self.times_freed[slots] += 1
        self.free.frombytes(slots.tobytes())

    def _take(self, count: int) -> "array[int]":
        if count > len(self.free):
            self._evict(count - len(self.free))
        slots = self.free[-count:]
        del self.free[-count:]
        self.available -= count
        return slots

    def _let_go_of_oldest(self, kv: HeldKV, count: int) -> None:
        is_kept = np.zeros(count, np.bool_)
        for point in kv.resume_points:
            end = point - kv.window_start
            is_kept[max(end - self.window - MARGIN, 0) : max(end, 0)] = True
        self._let_go(view(kv.window_slots[:count]), is_kept)
        del kv.window_slots[:count]
        kv.window_start += count
        kv.resume_points = {point for point in kv.resume_points if point > kv.window_start}

    def _let_go(self, slots: Slots, is_kept: bool | NDArray[np.bool_]) -> None:
        """Take one holder off each slot. One that ``is_kept`` is in a resume point's window."""
        times = self._clock + np.arange(len(slots))
        self._clock += len(slots)
        ranks = np.where(is_kept, times + AT_RESUME_POINT, times)
        self._ranks[slots] = np.maximum(self._ranks[slots], ranks)

        self.holders[slots] -= 1
        unheld = slots[self.holders[slots] == 0]
        self.available += len(unheld)
        self.give_back(unheld[self.main_of[unheld] == NO_SLOT])

    def _untie(self, main: Slots) -> None:
        slots = self.window_of[main]
        slots = slots[slots != NO_SLOT]
        self.window_of[main] = NO_SLOT
        self.main_of[slots] = NO_SLOT
        self.give_back(slots[self.holders[slots] == 0])

    def _evict(self, needed: int) -> None:
        """Free the oldest slots that prefills only passed, then resume points', then leases'."""
        cached = np.flatnonzero(self.holders == 0)
        count = min(max(needed, int(self.size * EVICTED_SHARE)), len(cached))
        ranks = self._ranks[cached]
        if np.count_nonzero(ranks < AT_RESUME_POINT) < count:
            ranks[self._is_leased()[cached]] += UNDER_LEASE
        lowest = np.argpartition(ranks, count - 1)[:count]
        self._untie(self.main_of[cached[lowest]])

    def _is_leased(self) -> NDArray[np.bool_]:
        """For each slot, whether it is in the window at the end of a lease's path."""
        is_leased = np.zeros(self.size + 1, np.bool_)
        for end in self.leased_nodes():
            missing = self.window + MARGIN
            for node in end.path():
                is_leased[self.window_of[view(node.slots[-missing:])]] = True
                missing -= len(node.slots)
                if missing <= 0:
                    break
        return is_leased
