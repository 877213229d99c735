"""Records what the tier in host memory holds.

It has a radix tree of its own, over the host's slots. A token's window slot, or the state after
it, is an *extra*: a slot of a second host pool, which is tied to the token's and freed with it.
"""

from array import array
from enum import IntEnum

import numpy as np

from .radix_tree import Node, RadixTree, Slots, view

NO_SLOT = 0  # It is never handed out.
EVICTED_SHARE = 1 / 32  # of the extras at least, since each eviction searches all of them


class Fill(IntEnum):
    """What a slot that is in use holds. One whose copy was spoiled stays empty until the next."""

    EMPTY = 0
    ARRIVING = 1
    FILLED = 2


class HostCache:
    """The host's slots 1 to ``size``. Each is free or in the tree."""

    def __init__(self, size: int, extras: int) -> None:
        self.size = size
        self.tree = RadixTree()
        self.free = array("i", np.arange(size, NO_SLOT, -1, dtype=np.int32).tobytes())
        self.fill = np.zeros(size + 1, np.int8)
        self.extras = HostExtras(extras, size)

    def add(self, tokens: "array[int]", salt: str) -> tuple[Node, Slots]:
        """Lock a path for as many of the tokens as fit. Returns its end and its slots."""
        node, slots = self.tree.descend(self.tree.root, tokens, salt)
        start = len(slots)
        count = min(len(tokens) - start, len(self.free) + self.tree.evictable)
        if count:
            new_slots = self._take(count)
            node = self.tree.append(node, tokens[start : start + count], new_slots, salt)
            slots += new_slots
        return node, view(slots)

    def hide(self, tokens: "array[int]", salt: str) -> None:
        """Let nothing match again that begins as these tokens do."""
        node, _ = self.tree.descend(self.tree.root, tokens[:1], salt)
        self.tree.hide(node)
        self.tree.unlock(node)

    def flush(self) -> None:
        """Forget everything. What a copy has locked is hidden, and evicted in its turn."""
        self._give_back(self.tree.evict(self.tree.evictable))
        for top in list(self.tree.root.children.values()):
            self.tree.hide(top)

    def _take(self, count: int) -> "array[int]":
        """Slots in rising order, since a copy moves each run of neighbours at once."""
        if count > len(self.free):
            self._give_back(self.tree.evict(count - len(self.free)))
        slots = np.sort(view(self.free[-count:]))
        del self.free[-count:]
        return array("i", slots.tobytes())

    def _give_back(self, slots: "array[int]") -> None:
        self.free += slots
        self.fill[view(slots)] = Fill.EMPTY
        self.extras.untie(view(slots))


class HostExtras:
    """The extras 1 to ``size``. Each is free, or tied to a slot of the host's tree."""

    def __init__(self, size: int, main_size: int) -> None:
        self.size = size
        self.extra_of = np.zeros(main_size + 1, np.int32)
        self.main_of = np.zeros(size + 1, np.int32)
        self.is_filled = np.zeros(size + 1, np.bool_)
        self.copies = np.zeros(size + 1, np.int32)  # under way, which read or write it
        self.free = array("i", range(size, NO_SLOT, -1))
        self._last_used = np.zeros(size + 1, np.int64)
        self._clock = 0

    def filled_for(self, main: Slots) -> Slots:
        """Each token's extra, or NO_SLOT if it has none that can be read."""
        slots = self.extra_of[main]
        return np.where(self.is_filled[slots], slots, NO_SLOT)

    def take_for(self, main: Slots) -> Slots:
        """Tie new extras, for a copy to write, to as many of the last of these tokens as fit."""
        if len(main) > len(self.free):
            self._evict(len(main) - len(self.free))
        count = min(len(main), len(self.free))
        first = len(self.free) - count
        slots = np.sort(view(self.free[first:]))
        del self.free[first:]
        main = main[len(main) - count :]
        self.extra_of[main] = slots
        self.main_of[slots] = main
        self.copies[slots] += 1
        self.touch(slots)
        return slots

    def touch(self, slots: Slots) -> None:
        self._clock += 1
        self._last_used[slots] = self._clock

    def untie(self, main: Slots) -> None:
        """Free the extras of these tokens. No copy may be using them."""
        slots = self.extra_of[main]
        slots = slots[slots != NO_SLOT]
        self.extra_of[main] = NO_SLOT
        self.main_of[slots] = NO_SLOT
        self.is_filled[slots] = False
        self.free.frombytes(slots.tobytes())

    def _evict(self, needed: int) -> None:
        """Free the least recently used that no copy is using."""
        idle = np.flatnonzero((self.main_of != NO_SLOT) & (self.copies == 0))
        count = min(max(needed, int(self.size * EVICTED_SHARE)), len(idle))
        if count:
            oldest = np.argpartition(self._last_used[idle], count - 1)[:count]
            self.untie(self.main_of[idle[oldest]])
