"""Copies requests' text to the host, so that evicting it from the device later costs nothing.

A store locks nothing on the device, so no running request waits for it. If a slot is freed while
it is being read, that token's copy is spoiled, and is not kept.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .host_cache import NO_SLOT, Fill, HostCache
from .kv_cache import KVCache
from .radix_tree import Node, Slots, view
from .request import Request
from .step import Copy, Moves


class Reads(NamedTuple):
    """Moves to the host, and how often each one's device slot had been freed as it was planned."""

    moves: Moves
    times_freed: Slots

    def are_sound(self, times_freed_now: Slots) -> np.typing.NDArray[np.bool_]:
        return np.equal(times_freed_now[self.moves.device], self.times_freed)


@dataclass
class Store:
    """All that one step sends to the host."""

    main: list[Reads] = field(default_factory=list)
    extras: list[Reads] = field(default_factory=list)
    locked: list[Node] = field(default_factory=list)  # in the host's tree


class Stores:
    """The store being gathered, and those under way, which end in the order of their starts."""

    def __init__(self, cache: KVCache, host: HostCache) -> None:
        self._cache = cache
        self._host = host
        self._times_freed = cache.count_frees()
        self.gathering = Store()
        self.under_way: deque[Store] = deque()

    def add(self, request: Request) -> Node:
        """Store what the host lacks of a request's path. Returns its end in the host's tree.

        That stays locked at least until the end of the step.
        """
        kv = request.kv
        host = self._host
        node, host_slots = host.add(request.tokens.known[: kv.shared], request.job.cache_salt)
        self.gathering.locked.append(node)
        device_slots = view(kv.node.path_slots())[: len(host_slots)]

        missing = np.flatnonzero(host.fill[host_slots] == Fill.EMPTY)
        if len(missing):
            moves = Moves(device_slots[missing], host_slots[missing])
            host.fill[moves.host] = Fill.ARRIVING
            self.gathering.main.append(Reads(moves, self._times_freed[moves.device]))
        if pool := self._cache.second_pool:
            self._add_extras(pool.worth_storing(kv, device_slots), host_slots)
        return node

    def _add_extras(self, device_extras: Slots, host_slots: Slots) -> None:
        """Both have an entry for each token of a path."""
        pool = self._cache.second_pool
        assert pool is not None
        extras = self._host.extras
        wanted = np.flatnonzero(device_extras)
        present = extras.extra_of[host_slots[wanted]]
        extras.touch(present)
        missing = wanted[present == NO_SLOT]
        targets = extras.take_for(host_slots[missing])
        if len(targets):
            sources = device_extras[missing[-len(targets) :]]
            self.gathering.extras.append(Reads(Moves(sources, targets), pool.times_freed[sources]))

    def take_copy(self) -> Copy | None:
        """Hand over what has been gathered. The steps that write it must have been queued."""
        store = self.gathering
        if not store.locked:
            return None
        self.gathering = Store()
        if not (store.main or store.extras):
            self._unlock(store)
            return None
        self.under_way.append(store)
        return Copy(to_host=True, main=_joined(store.main), extras=_joined(store.extras))

    def finish_oldest(self) -> None:
        store = self.under_way.popleft()
        for reads in store.main:
            are_sound = reads.are_sound(self._times_freed)
            self._host.fill[reads.moves.host] = np.where(are_sound, Fill.FILLED, Fill.EMPTY)

        extras = self._host.extras
        for reads in store.extras:
            assert self._cache.second_pool is not None
            are_sound = reads.are_sound(self._cache.second_pool.times_freed)
            slots = reads.moves.host
            extras.copies[slots] -= 1
            extras.is_filled[slots] = are_sound
            extras.untie(extras.main_of[slots[~are_sound]])
        self._unlock(store)

    def _unlock(self, store: Store) -> None:
        for node in store.locked:
            self._host.tree.unlock(node)


def _joined(reads: list[Reads]) -> Moves:
    if not reads:
        return Moves()
    device = np.concatenate([each.moves.device for each in reads])
    host = np.concatenate([each.moves.host for each in reads])
    return Moves(device, host)
