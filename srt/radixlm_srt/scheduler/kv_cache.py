"""Tracks who owns each KV slot: the free list, the tree, or one request."""

from array import array

import numpy as np

from ..common.messages import Limits
from .radix_tree import Node, RadixTree, Slots, view
from .request import Request
from .states import StatePool
from .windows import WindowPool

PADDING_SLOT = 0  # written by the filler rows of a CUDA graph, and never handed out


class KVCache:
    """Moves the slots 1 to ``size`` between their owners. Without ``share`` the tree gets none.

    A model may have a second pool, of windows or of states, whose slots follow these.
    """

    def __init__(self, limits: Limits, share: bool) -> None:
        assert not (limits.window and limits.state_slots)
        size = limits.kv_tokens
        self.size = size
        self.windows = None
        if limits.window:
            self.windows = WindowPool(limits.window_tokens, limits.window, size)
        self.states = StatePool(limits.state_slots, size) if limits.state_slots else None
        self.second_pool = self.windows or self.states
        self.tree = RadixTree()
        # Slots are taken from the end, so the lowest go first.
        self.free = array("i", np.arange(size, PADDING_SLOT, -1, dtype=np.int32).tobytes())
        self._share = share
        self._times_freed: Slots | None = None

    def count_frees(self) -> Slots:
        """From now on, count how often each slot is freed. Returns the array of the counts."""
        self._times_freed = np.zeros(self.size + 1, np.int32)
        return self._times_freed

    @property
    def available(self) -> int:
        """The slots that are free, or that eviction would free."""
        return len(self.free) + self.tree.evictable

    @property
    def room(self) -> int:
        """How many more tokens could be computed, as far as both pools go."""
        return min(self.available, self.windows.available) if self.windows else self.available

    def match_length(self, request: Request) -> int:
        """How many of a request's tokens the tree has, which ranks it among the waiting.

        Not only the reusable ones count: a job that scores its prompt must not fall behind those
        that could share it.
        """
        return self.tree.match_length(request.tokens.known, request.job.cache_salt)

    def attach(self, request: Request) -> None:
        """Start a request from its longest cached prefix at which every layer can resume."""
        kv = request.kv
        self._lock_prefix(request, request.reusable())
        pool = self.second_pool
        if not pool:
            return
        matched = len(kv.slots)
        resumable = pool.resumable_length(kv.slots)
        if resumable < matched:
            self.tree.unlock(kv.node)
            self._lock_prefix(request, request.tokens.known[:resumable])
        pool.attach(kv)
        kv.resume_points = {resumable, matched}

    def _lock_prefix(self, request: Request, tokens: "array[int]") -> None:
        kv = request.kv
        kv.node, kv.slots = self.tree.descend(self.tree.root, tokens, request.job.cache_salt)
        kv.shared = len(kv.slots)

    def make_free(self, count: int) -> None:
        """Evict until ``count`` slots are free. So many must be available."""
        if count > len(self.free):
            self.give_back(self.tree.evict(count - len(self.free)))

    def grow(self, request: Request, count: int) -> "array[int]":
        """Give a request ``count`` more slots, which must be available, and return them."""
        if count > len(self.free):  # This spares most spans a call.
            self.make_free(count)
        slots = self.free[-count:]
        del self.free[-count:]
        request.kv.slots += slots
        if self.windows:
            self.windows.grow(request.kv, count)
        return slots

    def take(self, count: int) -> "array[int]":
        """Take so many slots, which must be available, for a load from the host."""
        self.make_free(count)
        first = len(self.free) - count
        slots = self.free[first:]
        del self.free[first:]
        return slots

    def adopt(self, node: Node, tokens: "array[int]", slots: "array[int]", salt: str) -> Node:
        """Hand the tree a load's slots, which follow ``node``, and move a lock to their end."""
        node, cached_slots = self.tree.descend(node, tokens, salt)
        first_new = len(cached_slots)  # A request may have computed some of them meanwhile.
        self.give_back(slots[:first_new])
        if first_new < len(tokens):
            node = self.tree.append(node, tokens[first_new:], slots[first_new:], salt)
        return node

    def publish(self, request: Request) -> Node:
        """Hand the tree the slots of a request's known tokens, and return the request's node.

        Their KV writes must be queued by the time that anyone reads them. Where the tree has some
        of the tokens already, the row still reads its own copies, so those stay until `release`.
        """
        kv = request.kv
        tokens = request.tokens.known
        salt = request.job.cache_salt
        start = kv.shared
        end = min(len(kv.slots), len(tokens), kv.valid_end)
        if not self._share or kv.bypasses_cache or start == end:
            return kv.node

        kv.node, cached_slots = self.tree.descend(kv.node, tokens[start:end], salt)
        first_new = start + len(cached_slots)
        kv.duplicates += kv.slots[start:first_new]
        if first_new < end:
            new_slots = kv.slots[first_new:end]
            kv.node = self.tree.append(kv.node, tokens[first_new:end], new_slots, salt)
        if self.windows:
            self.windows.publish(kv, start, cached_slots + kv.slots[first_new:end])
        kv.shared = end
        return kv.node

    def isolate(self, request: Request) -> None:
        """Hide a request's path from all others, and keep the request out of the cache.

        A NaN spreads backwards within a span, so nothing on that path can be trusted.
        """
        self.tree.hide(request.kv.node)
        request.kv.bypasses_cache = True

    def release(self, request: Request) -> None:
        """Unlock a request's path, and free the slots that are its own."""
        kv = request.kv
        self.tree.unlock(kv.node)
        if self.second_pool:
            self.second_pool.release(kv)
        self.give_back(kv.duplicates + kv.slots[kv.shared :])
        kv.node = self.tree.root
        kv.shared = 0
        kv.slots = array("i")
        kv.duplicates = array("i")

    def drop_guesses(self, request: Request, slots: "array[int]") -> None:
        """Free the slots of wrong guesses, which have been taken off the request's."""
        self.give_back(slots)
        if self.windows:
            self.windows.trim(request.kv)

    def flush(self) -> int:
        """Forget every prefix that nobody has locked, and return how many tokens that was."""
        count = self.tree.evictable
        self.give_back(self.tree.evict(count))
        return count

    def give_back(self, slots: "array[int]") -> None:
        """Return slots to the free list. Every slot that is freed passes through here."""
        self.free += slots
        if self._times_freed is not None:
            self._times_freed[view(slots)] += 1
        if self.second_pool:
            self.second_pool.forget(slots)
