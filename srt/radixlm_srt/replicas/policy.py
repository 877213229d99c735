"""Which replica takes a request: the one that holds its longest prefix, unless that one is overloaded.

What a replica holds is inferred from what it was sent. A wrong guess costs a prefill, never an answer.
"""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from operator import attrgetter

from .prompts import Prompt

# A replica is overloaded when its open rows reach the others' mean times the first, plus the second.
OVERLOAD_RATIO, OVERLOAD_MARGIN = 1.25, 8
# Once this many times its length in new text has followed a prefix, one more replica may as well compute it.
# Otherwise a system prompt would draw every document to one pool.
COPY_AFTER = 8
MARKS_PER_REPLICA = 2**14  # some 300 prompts of 8,000 tokens, which is more than a pool holds
MOST_PROGRAMS = 2**16


@dataclass(eq=False, slots=True)
class Replica:
    name: Hashable
    written: int  # bytes of new text; only the differences between replicas count
    load: int = 0  # the rows of its open requests
    alive: bool = True


@dataclass(slots=True)
class Prefix:
    holders: tuple[Replica, ...] = ()
    followed_by: int = 0  # bytes of new text, since it was last copied


class Policy:
    def __init__(self) -> None:
        self.replicas: dict[Hashable, Replica] = {}
        # Both have the least recently used first.
        self._prefixes: OrderedDict[int, Prefix] = OrderedDict()
        self._programs: OrderedDict[str, Replica] = OrderedDict()

    def set_replicas(self, names: Iterable[Hashable]) -> None:
        # A new one starts level, or it would be sent all new text until it had caught up with the others' past.
        old, level = self.replicas, min((replica.written for replica in self.replicas.values()), default=0)
        self.replicas = {name: old.pop(name, Replica(name, level)) for name in names}
        for gone in old.values():
            gone.alive = False

    def route(self, prompt: Prompt, avoid: Collection[Hashable] = ()) -> Replica:
        """Call `finish` with the result when the request has ended."""
        replica = self._programs.get(prompt.program)
        if replica is None or not replica.alive or replica.name in avoid:
            replica = self._choose(prompt, avoid)
        replica.load += prompt.rows
        self._remember(prompt, replica)
        return replica

    def finish(self, prompt: Prompt, replica: Replica) -> None:
        replica.load -= prompt.rows

    def _choose(self, prompt: Prompt, avoid: Collection[Hashable]) -> Replica:
        usable = [each for each in self.replicas.values() if each.name not in avoid] or list(self.replicas.values())
        # The rule above, solved for a replica's own load.
        share = OVERLOAD_RATIO / max(len(usable) - 1, 1)
        too_many = (share * sum(each.load for each in usable) + OVERLOAD_MARGIN) / (1 + share)
        free = {each: None for each in usable if each.load < too_many} or dict.fromkeys(usable)
        new_from = prompt.size  # The prompt parts from what is held somewhere between two marks.
        for length, key in reversed(prompt.marks):
            if (prefix := self._prefixes.get(key)) and (holders := [each for each in prefix.holders if each in free]):
                prefix.followed_by += prompt.size - new_from
                if prefix.followed_by < COPY_AFTER * length:
                    return min(holders, key=attrgetter("load", "written"))
                prefix.followed_by = 0
                break
            new_from = length
        # New text goes to the pool that has had the least, so that all of them fill alike.
        return min(free, key=attrgetter("written", "load") if prompt.marks else attrgetter("load"))

    def _remember(self, prompt: Prompt, replica: Replica) -> None:
        prefixes, held = self._prefixes, 0
        for length, key in prompt.marks:
            if (prefix := prefixes.get(key)) is None:
                prefixes[key] = Prefix((replica,))
                continue
            prefixes.move_to_end(key)
            if replica in prefix.holders:
                held = length
            else:
                prefix.holders = (*(each for each in prefix.holders if each.alive), replica)
        # A lead is kept short, or one busy spell would keep all new text from a replica for long after it.
        most = min(map(attrgetter("written"), self.replicas.values())) + 2 * prompt.size
        replica.written = max(replica.written, min(replica.written + prompt.size - held, most))
        while len(prefixes) > MARKS_PER_REPLICA * len(self.replicas):
            prefixes.popitem(last=False)
        if prompt.program:
            self._programs[prompt.program] = replica
            self._programs.move_to_end(prompt.program)
            if len(self._programs) > MOST_PROGRAMS:
                self._programs.popitem(last=False)
