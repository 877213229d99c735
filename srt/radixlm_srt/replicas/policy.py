"""Chooses a request's replica: the one that holds its longest prefix, unless it is overloaded.

What a replica holds is inferred from what it was sent. A wrong guess costs a prefill, never an
answer.
"""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from operator import attrgetter

from .routing_key import RoutingKey

# A replica is overloaded when its load reaches the others' mean times the ratio, plus the margin.
OVERLOAD_RATIO = 1.25
OVERLOAD_MARGIN = 8
# Once this many times its length in new text has followed a prefix, one more replica may as well
# compute it. Otherwise a system prompt would draw every document to one pool.
COPY_AFTER = 8
# The most by which a prompt may put its replica ahead of the least written, in that prompt's sizes.
LONGEST_LEAD = 2
MARKS_PER_REPLICA = 2**14  # some 300 prompts of 8,000 tokens, which is more than a pool holds
MOST_PROGRAMS = 2**16


@dataclass(eq=False, slots=True)
class Replica:
    """The policy's record of one replica."""

    name: Hashable
    written: int  # bytes of new text; only the differences between replicas count
    load: int = 0  # the rows of its open requests
    alive: bool = True


@dataclass(slots=True)
class Prefix:
    """The policy's record of one prefix that it has seen."""

    holders: tuple[Replica, ...] = ()  # those that were sent it
    followed_by: int = 0  # bytes of new text, since it was last copied


class Policy:
    """Routes requests, and remembers where their prefixes and programs went."""

    def __init__(self) -> None:
        self.replicas: dict[Hashable, Replica] = {}
        # Both have the least recently used first.
        self._prefixes: OrderedDict[int, Prefix] = OrderedDict()  # by a mark's digest
        self._programs: OrderedDict[str, Replica] = OrderedDict()

    def set_replicas(self, names: Iterable[Hashable]) -> None:
        """Say which replicas there are. Those that were there before keep their records."""
        # A new one starts level with the others, or it would be sent all new text until it had
        # caught up with their past.
        level = self._least_written()
        old = self.replicas
        self.replicas = {}
        for name in names:
            self.replicas[name] = old.pop(name, Replica(name, written=level))
        for gone in old.values():
            gone.alive = False

    def route(
        self, key: RoutingKey, avoid: Collection[Hashable] = (), only: Hashable = None
    ) -> Replica:
        """Choose a replica, and count the request in its load until `finish` is called.

        One that is named in ``avoid`` is chosen only if all are. ``only`` names the one replica
        that can answer, if there is such a one: it is chosen however it fares.
        """
        replica = self._programs.get(key.program)
        if only is not None:
            replica = self.replicas[only]
        elif replica is None or not replica.alive or replica.name in avoid:
            replica = self._choose(key, avoid)
        replica.load += key.rows
        held = self._remember_prefixes(key, replica)
        self._count_new_text(key, replica, held)
        if key.program:
            self._remember_program(key.program, replica)
        return replica

    def finish(self, key: RoutingKey, replica: Replica) -> None:
        """Take a request that has ended out of its replica's load."""
        replica.load -= key.rows

    def _choose(self, key: RoutingKey, avoid: Collection[Hashable]) -> Replica:
        usable = [replica for replica in self.replicas.values() if replica.name not in avoid]
        if not usable:
            usable = list(self.replicas.values())
        free = _not_overloaded(usable)

        holders = self._holders_to_follow(key, set(free))
        if holders:
            return min(holders, key=attrgetter("load", "written"))
        if key.marks:
            # New text goes to the pool that has had the least, so that all of them fill alike.
            return min(free, key=attrgetter("written", "load"))
        return min(free, key=attrgetter("load"))

    def _holders_to_follow(self, key: RoutingKey, free: set[Replica]) -> list[Replica]:
        """The free replicas that hold the longest prefix, or none if it is time to copy it.

        The prompt's new text is counted as having followed that prefix.
        """
        # The prompt leaves what is held somewhere between two marks. Only the text after the
        # later one is sure to be new.
        new_from = key.size
        for mark in reversed(key.marks):
            prefix = self._prefixes.get(mark.digest)
            if prefix is not None:
                holders = [replica for replica in prefix.holders if replica in free]
                if holders:
                    prefix.followed_by += key.size - new_from
                    if prefix.followed_by < COPY_AFTER * mark.length:
                        return holders
                    prefix.followed_by = 0
                    return []
            new_from = mark.length
        return []

    def _remember_prefixes(self, key: RoutingKey, replica: Replica) -> int:
        """Record that a replica holds a prompt. Returns how many of its bytes it held already."""
        held = 0
        for mark in key.marks:
            prefix = self._prefixes.get(mark.digest)
            if prefix is None:
                self._prefixes[mark.digest] = Prefix(holders=(replica,))
                continue
            self._prefixes.move_to_end(mark.digest)
            if replica in prefix.holders:
                held = mark.length
            else:
                living = [holder for holder in prefix.holders if holder.alive]
                prefix.holders = (*living, replica)
        while len(self._prefixes) > MARKS_PER_REPLICA * len(self.replicas):
            self._prefixes.popitem(last=False)
        return held

    def _count_new_text(self, key: RoutingKey, replica: Replica, held: int) -> None:
        """Add the bytes that a replica did not hold to what it has written.

        Its lead is kept short, or one busy spell would keep all new text from it for long after.
        """
        ceiling = self._least_written() + LONGEST_LEAD * key.size
        if replica.written < ceiling:
            replica.written = min(replica.written + key.size - held, ceiling)

    def _remember_program(self, program: str, replica: Replica) -> None:
        self._programs[program] = replica
        self._programs.move_to_end(program)
        if len(self._programs) > MOST_PROGRAMS:
            self._programs.popitem(last=False)

    def _least_written(self) -> int:
        return min(map(attrgetter("written"), self.replicas.values()), default=0)


def _not_overloaded(replicas: list[Replica]) -> list[Replica]:
    """Those that are not overloaded, or all of them if each one is."""
    # This is `load < RATIO * (total - load) / others + MARGIN`, solved for `load`.
    total = sum(replica.load for replica in replicas)
    others = max(len(replicas) - 1, 1)
    share = OVERLOAD_RATIO / others
    too_many = (share * total + OVERLOAD_MARGIN) / (1 + share)
    free = [replica for replica in replicas if replica.load < too_many]
    return free if free else replicas
