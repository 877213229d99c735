"""Keeps the prefixes of live programs in the cache while they have no request running."""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from .radix_tree import Node, RadixTree

LEASED_SHARE = 0.5  # of the pool
REMEMBERED = 4096  # ended leases. A cancelled request may arrive after its program's release.


@dataclass(eq=False)
class Lease:
    nodes: dict[Node, None] = field(default_factory=dict)  # the ends of the paths that it locks, the oldest first
    ended: bool = False  # A request that outlives its program must not renew it.


class Leases:
    def __init__(self, tree: RadixTree, pool_size: int, seconds: float, clock: Callable[[], float]) -> None:
        self.tokens = 0  # Shared text counts once.
        self.deadlines: OrderedDict[Lease, float] = OrderedDict()  # the soonest first
        self._tree, self._most, self._seconds, self._clock = tree, pool_size * LEASED_SHARE, seconds, clock
        self._by_name: WeakValueDictionary[str, Lease] = WeakValueDictionary()
        self._ended: deque[Lease] = deque(maxlen=REMEMBERED)

    def find(self, name: str) -> Lease | None:
        return self._by_name.setdefault(name, Lease()) if name and self._seconds else None

    def hold(self, lease: Lease, node: Node) -> None:
        """Renew a lease, and add the path to ``node`` if there is room. Those that came first keep theirs."""
        if lease.ended:
            return
        self.deadlines[lease] = self._clock() + self._seconds
        self.deadlines.move_to_end(lease)
        path = list(node.path())
        on_path = set(path)
        while self.tokens + (added := sum(len(each.slots) for each in path if not each.leases)) > self._most:
            # Its own old branches make way: they are often forks that the program has discarded.
            if (oldest := next((each for each in lease.nodes if each not in on_path), None)) is None:
                return
            self._let_go(lease, oldest)
        self.tokens += added
        for each in path:
            each.leases += 1
            each.locks += 1  # The request has it locked too, so it is not among the evictable.
        for covered in on_path.intersection(lease.nodes):
            self._let_go(lease, covered)
        if path:
            lease.nodes[node] = None

    def end(self, name: str) -> None:
        if lease := self.find(name):
            lease.ended = True
            self._ended.append(lease)
            self._drop(lease)

    def drop_oldest(self) -> None:
        self._drop(next(iter(self.deadlines)))

    def expire(self) -> bool:
        count, now = len(self.deadlines), self._clock()
        while self.deadlines and next(iter(self.deadlines.values())) <= now:
            self.drop_oldest()
        return len(self.deadlines) < count

    def _drop(self, lease: Lease) -> None:
        self.deadlines.pop(lease, None)
        for node in list(lease.nodes):
            self._let_go(lease, node)

    def _let_go(self, lease: Lease, node: Node) -> None:
        del lease.nodes[node]
        for each in node.path():
            each.leases -= 1
            self.tokens -= 0 if each.leases else len(each.slots)
        self._tree.unlock(node)
