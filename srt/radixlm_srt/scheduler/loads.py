"""Brings a waiting request's text back from the host.

The request is parked while the copy runs. Its tokens then enter the device's tree, where it finds
them as it would any others.
"""

from array import array
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from .host_cache import Fill, HostCache
from .kv_cache import KVCache
from .radix_tree import Node, Slots, view
from .request import Request
from .step import Copy, Moves

LEAST_GAIN = 64  # tokens. Fewer are computed sooner than a request gets another turn.


@dataclass(eq=False)
class Load:
    tokens: "array[int]"  # from the root to where the request will resume
    salt: str
    node: Node  # locked in the device's tree, as far as that has the tokens
    host_node: Node  # locked in the host's
    copy: Copy  # It owns the device's slots.
    last_host_slot: int
    waiters: list[Request] = field(default_factory=list)


class Loads:
    """The loads under way, which end in the order of their starts."""

    def __init__(self, cache: KVCache, host: HostCache) -> None:
        self._cache = cache
        self._host = host
        self.under_way: deque[Load] = deque()
        self._unsent: list[Copy] = []

    def fetch(self, request: Request) -> bool:
        """Whether an attached request is to wait for a load. The rest of its prompt must fit.

        It starts one load at most for each admission, so that requests whose loads evict one
        another still get on.
        """
        if request.kv.loaded is not None:
            return False
        tokens = request.reusable()
        salt = request.job.cache_salt
        cached = len(request.kv.slots)
        if self._host.tree.match_length(tokens, salt) < cached + LEAST_GAIN:
            return False

        host_slots = self._resumable_slots(tokens, salt)
        if len(host_slots) < cached + LEAST_GAIN:
            return False
        load = self._load_that_brings(host_slots[cached:])
        if load is None:
            load = self._start(tokens[: len(host_slots)], salt, host_slots)
            if load is None:
                return False
            request.kv.loaded = range(cached, len(host_slots))
        load.waiters.append(request)
        return True

    def _resumable_slots(self, tokens: "array[int]", salt: str) -> Slots:
        """The host's slots of the longest prefix at which the two tiers let every layer resume."""
        slots = view(self._host.tree.match_slots(tokens, salt))
        on_device = self._cache.tree.match_length(tokens, salt)
        holes = np.flatnonzero(self._host.fill[slots[on_device:]] != Fill.FILLED)
        if len(holes):
            slots = slots[: on_device + holes[0]]
        if pool := self._cache.second_pool:
            slots = slots[: pool.resumable_with(self._host.extras.filled_for(slots))]
        return slots

    def _load_that_brings(self, host_slots: Slots) -> Load | None:
        """A load under way that ends among these slots, or passes through the first of them."""
        for load in self.under_way:
            if load.last_host_slot in host_slots or host_slots[0] in load.copy.main.host:
                return load
        return None

    def _start(self, tokens: "array[int]", salt: str, host_slots: Slots) -> Load | None:
        """Plan a copy of what the device lacks, unless the second pool has no room."""
        cache = self._cache
        extras = Moves()
        if pool := cache.second_pool:
            sources = self._host.extras.extra_of[host_slots[pool.resumes_from(len(tokens)) :]]
            if len(sources) > pool.available:
                return None
            self._host.extras.copies[sources] += 1
            self._host.extras.touch(sources)
            extras = Moves(pool.take_for_load(len(sources)), sources)

        node, cached_slots = cache.tree.descend(cache.tree.root, tokens, salt)
        host_node, _ = self._host.tree.descend(self._host.tree.root, tokens, salt)
        sources = host_slots[len(cached_slots) :]
        main = Moves(view(cache.take(len(sources))), sources)
        copy = Copy(to_host=False, main=main, extras=extras)
        load = Load(tokens, salt, node, host_node, copy, last_host_slot=int(host_slots[-1]))
        self.under_way.append(load)
        self._unsent.append(copy)
        return load

    def take_copies(self) -> list[Copy]:
        copies = self._unsent
        self._unsent = []
        return copies

    def void_all(self) -> None:
        """For a flush: the prefixes that loads have locked on the device must not outlive it."""
        for load in self.under_way:
            self._cache.tree.hide(load.node)

    def finish_oldest(self) -> list[Request]:
        """Give the oldest load's slots to the device's tree. Returns those who waited for it."""
        load = self.under_way.popleft()
        cache = self._cache
        slots = array("i", load.copy.main.device.tobytes())
        extras = load.copy.extras

        # The cache was flushed meanwhile, or this text was found to be bad.
        is_void = load.host_node.is_hidden() or load.node.is_hidden()
        if is_void:
            node = load.node
            cache.give_back(slots)
        else:
            node = cache.adopt(load.node, load.tokens[load.node.end :], slots, load.salt)
        if pool := cache.second_pool:
            path = view(node.path_slots())
            tree_slots = None if is_void else path[pool.resumes_from(len(path)) :]
            pool.finish_load(extras.device, tree_slots)
            self._host.extras.copies[extras.host] -= 1

        cache.tree.unlock(node)
        self._host.tree.unlock(load.host_node)
        return load.waiters
