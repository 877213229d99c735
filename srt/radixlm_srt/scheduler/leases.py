"""Keeps the prefixes of live programs in the cache while they have no request running."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from .radix_tree import Node, RadixTree

LEASED_SHARE = 0.5  # of the pool, at most
REMEMBERED = 4096  # ended leases. A cancelled request may arrive after its program's release.


@dataclass(eq=False)
class Lease:
    """One program's locks on the tree."""

    # The ends of the paths that it locks, the oldest first.
    nodes: dict[Node, None] = field(default_factory=dict)
    ended: bool = False  # A request that outlives its program must not renew it.


class Leases:
    """All programs' leases. Each lapses ``seconds`` after it was last renewed; 0 turns them off."""

    def __init__(
        self, tree: RadixTree, pool_size: int, seconds: float, clock: Callable[[], float]
    ) -> None:
        self.tokens = 0  # under a lease. Shared text counts once.
        # The leases in force, the first to lapse first.
        self.deadlines: OrderedDict[Lease, float] = OrderedDict()
        self._tree = tree
        self._most_tokens = pool_size * LEASED_SHARE
        self._seconds = seconds
        self._clock = clock
        # A name is forgotten once no request, deadline or entry of `_ended` refers to its lease.
        self._by_name: WeakValueDictionary[str, Lease] = WeakValueDictionary()
        self._ended: deque[Lease] = deque(maxlen=REMEMBERED)

    def find(self, name: str) -> Lease | None:
        """The lease of this name, new if need be. None without a name, or if leases are off."""
        if not name or not self._seconds:
            return None
        return self._by_name.setdefault(name, Lease())

    def hold(self, lease: Lease, node: Node) -> None:
        """Renew a lease, and add the path to ``node``, which a request has locked, if it fits.

        Other leases never make way: those that came first keep theirs.
        """
        if lease.ended:
            return
        self.deadlines[lease] = self._clock() + self._seconds
        self.deadlines.move_to_end(lease)

        path = set(node.path())
        if not self._make_room(lease, path):
            return
        for each in path:
            if not each.leases:
                self.tokens += len(each.slots)
            each.leases += 1
            each.locks += 1  # The request has it locked too, so it is not among the evictable.
        for covered in path.intersection(lease.nodes):
            self._let_go(lease, covered)
        if path:
            lease.nodes[node] = None

    def ends(self) -> Iterator[Node]:
        """The last node of each path that a lease locks."""
        for lease in self.deadlines:
            yield from lease.nodes

    def end(self, name: str) -> None:
        """Drop a lease for good: its program is over."""
        if lease := self.find(name):
            lease.ended = True
            self._ended.append(lease)
            self._drop(lease)

    def drop_oldest(self) -> None:
        """Unlock the paths of the lease that would lapse first. A later request may renew it."""
        self._drop(next(iter(self.deadlines)))

    def drop_all(self) -> None:
        while self.deadlines:
            self.drop_oldest()

    def expire(self) -> bool:
        """Drop the leases whose deadlines have passed. Returns whether there were any."""
        count = len(self.deadlines)
        now = self._clock()
        while self.deadlines and next(iter(self.deadlines.values())) <= now:
            self.drop_oldest()
        return len(self.deadlines) < count

    def _make_room(self, lease: Lease, path: set[Node]) -> bool:
        """Let go of a lease's other branches, the oldest first, until ``path`` fits. False if not.

        Those are often forks that the program has discarded.
        """
        while True:
            added = sum(len(node.slots) for node in path if not node.leases)
            if self.tokens + added <= self._most_tokens:
                return True
            oldest = next((node for node in lease.nodes if node not in path), None)
            if oldest is None:
                return False
            self._let_go(lease, oldest)

    def _drop(self, lease: Lease) -> None:
        self.deadlines.pop(lease, None)
        for node in list(lease.nodes):
            self._let_go(lease, node)

    def _let_go(self, lease: Lease, node: Node) -> None:
        """Take a lease's lock off the path to ``node``."""
        del lease.nodes[node]
        for each in node.path():
            each.leases -= 1
            if not each.leases:
                self.tokens -= len(each.slots)
        self._tree.unlock(node)
