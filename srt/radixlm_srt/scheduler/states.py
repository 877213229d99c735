"""The pool of the layers that keep a recurrent state in place of keys and values.

A running request has one state of its own. A checkpoint is a state that is tied to the tree's slot
of the last token that it has read, so a request can resume right after that token. Nothing is
copied: a span is cut into runs, each of which reads one slot and writes another.

A state cannot be rolled back. One that has read a token which was then taken back is dropped.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import chain

import numpy as np

from .radix_tree import Node, Slots, view
from .request import HeldKV
from .step import StateRun

EMPTY = 0  # the slot of zeros, from which a text begins. It is never written or handed out.
SAVE_EVERY = 4096  # tokens of a prompt, so that a miss far into one costs little
LEAST_GAIN = 16  # tokens that a branch must lie past the checkpoint before it
# A question that has yet to arrive will part from a prompt somewhere near its end. So a
# long prompt leaves spare checkpoints so many tokens before that.
SPARES_BACK = (64, 256, 1024)
UNNEEDED_SHARE = 1 / 16  # of the pool, in which the newest such checkpoints await a first use


class StatePool:
    """The state slots 1 to ``size``. Each is free, held by requests, or cached and evictable."""

    def __init__(self, size: int, main_size: int) -> None:
        self.size = size
        self.free = list(range(size, EMPTY, -1))
        self.holders = [0] * (size + 1)
        self.main_of: dict[int, int] = {}  # the tree's slot that each checkpoint is tied to
        self.state_of = np.zeros(main_size + 1, np.int32)  # and the other way round
        self.leased_nodes: Callable[[], Iterable[Node]] = tuple  # where programs will go on
        self.times_freed = np.zeros(size + 1, np.int32)  # by which a store sees that it is spoiled
        self.in_step: list[int] = []  # checkpoints that are held for the step being planned
        self._written: set[int] = set()  # those that it writes
        self._spare_points: dict[HeldKV, list[int]] = {}  # of the running requests
        # The evictable ones, the least recently used first. Those that nobody has been seen to
        # need go before the others, but for a few.
        self._unneeded: OrderedDict[int, None] = OrderedDict()
        self._needed: OrderedDict[int, None] = OrderedDict()
        self._is_needed = [False] * (size + 1)

    @property
    def available(self) -> int:
        return len(self.free) + len(self._unneeded) + len(self._needed)

    def resumable_length(self, cached_slots: "array[int]") -> int:
        """The length of the longest beginning of a cached prefix that ends at a checkpoint."""
        return self.resumable_with(self.state_of[view(cached_slots)])

    def resumable_with(self, checkpoints: Slots) -> int:
        """The same for a prefix whose tokens have these checkpoints, in either tier."""
        saved = np.flatnonzero(checkpoints)
        return int(saved[-1]) + 1 if len(saved) else 0

    def resumes_from(self, length: int) -> int:
        """The position whose checkpoint a request needs, to go on after ``length``."""
        return length - 1

    def attach(self, kv: HeldKV) -> None:
        """Hold the checkpoint at the end of a request's cached prefix, which must be resumable."""
        kv.state = int(self.state_of[kv.slots[-1]]) if kv.slots else EMPTY
        if kv.state != EMPTY:
            self._hold(kv.state)

    def is_unwritten(self, kv: HeldKV) -> bool:
        """Whether a request's checkpoint is written by this very step, too late to be read."""
        return kv.state in self._written

    def start(self, kv: HeldKV, exact_points: Iterable[int], end: int, spare: int | None) -> None:
        """Give a request its own state, which must be available, and settle where it saves.

        It saves at ``exact_points``, and at each resume point that is not just past another.
        Its prompt ends at ``end``. At ``spare`` it saves only if there are states to spare.
        """
        kv.own_state = self._take()
        start = len(kv.slots)
        spares = [end - back for back in SPARES_BACK if 2 * back <= end - start]
        self._spare_points[kv] = [*spares, spare] if spare else spares

        # A checkpoint that lay there by chance does not stand in for one at the branch itself.
        is_by_chance = kv.state != EMPTY and not self._is_needed[kv.state]
        last = 0 if is_by_chance else start
        self._is_needed[kv.state] = True
        points = set(exact_points)
        for point in sorted((points | kv.resume_points) - {start}):
            if point in points or point >= last + LEAST_GAIN:
                points.add(point)
                last = max(last, point)
        kv.resume_points = points

    def runs(self, kv: HeldKV, start: int, end: int) -> tuple[StateRun, ...]:
        """Cut a span at the checkpoints that it saves. Only tokens in the tree can have one."""
        runs = []
        if start < kv.shared:
            for position in self._save_points(kv, start, min(end, kv.shared)):
                main = _slot_before(kv.node, position)
                is_needed = position in kv.resume_points
                reserved = 0 if is_needed else len(kv.resume_points)
                if self.available > reserved and not self.state_of[main]:
                    checkpoint = self._take()
                    self._tie(checkpoint, main, is_needed)
                    self._written.add(checkpoint)
                    runs.append(self._run_to(kv, position, checkpoint))
        if not runs or runs[-1].end < end:
            runs.append(self._run_to(kv, end, kv.own_state))
        return tuple(runs)

    def begin_step(self) -> bool:
        """Let go of the checkpoints that only the last step needed. Returns whether it had any."""
        held = self.in_step
        self.in_step = []
        self._written.clear()
        for slot in held:
            self._let_go(slot)
        return bool(held)

    def keep_last(self, kv: HeldKV) -> None:
        """Make a checkpoint of a stopped request's state, if the tree has all that it has read."""
        if kv.state != kv.own_state or kv.shared != len(kv.slots):
            return
        main = kv.node.slots[-1]
        if not self.state_of[main]:
            self._tie(kv.own_state, main, is_needed=True)

    def release(self, kv: HeldKV) -> None:
        for slot in {kv.state, kv.own_state} - {EMPTY}:
            self._let_go(slot)
        kv.state = EMPTY
        kv.own_state = EMPTY
        self._spare_points.pop(kv, None)

    def forget(self, main_slots: "array[int]") -> None:
        """Drop the checkpoints of tokens that have left the main pool."""
        slots = self.state_of[view(main_slots)]
        for slot in slots[slots != EMPTY].tolist():
            self._untie(slot)

    def worth_storing(self, kv: HeldKV, tree_slots: Slots) -> Slots:
        """For each token of a request's path: its checkpoint, or 0 for none or an unused spare."""
        checkpoints = self.state_of[tree_slots]
        for index in np.flatnonzero(checkpoints).tolist():
            is_regular = (index + 1) % SAVE_EVERY == 0
            if not is_regular and not self._is_needed[checkpoints[index]]:
                checkpoints[index] = EMPTY
        return checkpoints

    def take_for_load(self, count: int) -> Slots:
        """Hold so many slots, which must be available, until `finish_load`."""
        return np.array([self._take() for _ in range(count)], np.int32)

    def finish_load(self, slots: Slots, tree_slots: Slots | None) -> None:
        """Tie a loaded state to the tree's slot, unless that has one, and let go of it."""
        (slot,) = slots.tolist()
        if tree_slots is not None and not self.state_of[tree_slots[0]]:
            self._tie(slot, int(tree_slots[0]), is_needed=True)
        self._let_go(slot)

    def give_back(self, slot: int) -> None:
        """Return a slot to the free list. Every slot that is freed passes through here."""
        self.free.append(slot)
        self.times_freed[slot] += 1

    def _save_points(self, kv: HeldKV, start: int, end: int) -> list[int]:
        """The positions after ``start``, up to ``end``, at which a request saves its state."""
        first_regular = (start // SAVE_EVERY + 1) * SAVE_EVERY
        regular = range(first_regular, end + 1, SAVE_EVERY)
        points = kv.resume_points.union(regular, self._spare_points[kv])
        return sorted(point for point in points if start < point <= end)

    def _run_to(self, kv: HeldKV, end: int, target: int) -> StateRun:
        source = kv.state
        if source not in (kv.own_state, EMPTY):
            self.in_step.append(source)  # The request's hold passes to the step.
        kv.state = target
        return StateRun(end, source, target)

    def _take(self) -> int:
        if not self.free:
            self._untie(self._least_useful())
        slot = self.free.pop()
        self.holders[slot] = 1
        return slot

    def _least_useful(self) -> int:
        if len(self._unneeded) > self.size * UNNEEDED_SHARE:
            return next(iter(self._unneeded))
        leased = {self._deepest_checkpoint(node) for node in self.leased_nodes()}
        unleased = (slot for slot in self._needed if slot not in leased)
        return next(chain(unleased, self._unneeded, self._needed))

    def _deepest_checkpoint(self, end: Node) -> int:
        for node in end.path():
            if length := self.resumable_length(node.slots):
                return int(self.state_of[node.slots[length - 1]])
        return EMPTY

    def _hold(self, slot: int) -> None:
        self.holders[slot] += 1
        self._unneeded.pop(slot, None)
        self._needed.pop(slot, None)

    def _let_go(self, slot: int) -> None:
        self.holders[slot] -= 1
        if self.holders[slot]:
            return
        if slot not in self.main_of:
            self.give_back(slot)
        elif self._is_needed[slot]:
            self._needed[slot] = None
        else:
            self._unneeded[slot] = None

    def _tie(self, slot: int, main: int, is_needed: bool) -> None:
        self.state_of[main] = slot
        self.main_of[slot] = main
        self._is_needed[slot] = is_needed

    def _untie(self, slot: int) -> None:
        self.state_of[self.main_of.pop(slot)] = EMPTY
        if not self.holders[slot]:
            self._unneeded.pop(slot, None)
            self._needed.pop(slot, None)
            self.give_back(slot)


def _slot_before(end: Node, position: int) -> int:
    """The tree's slot of the token before a position, on the path to ``end``."""
    node = next(node for node in end.path() if node.end - len(node.slots) < position)
    return node.slots[position - node.end - 1]
