"""Which running requests read the same nodes of the tree, so that attention can read those once for all."""

from operator import attrgetter

from .radix_tree import Node
from .step import Group


class Sharing:
    """Kept up to date as rows come and go, at the cost of one path each. A step with no change costs nothing."""

    def __init__(self) -> None:
        # The nodes with several readers. One that a split made may be missing while its readers are its child's.
        self._shared: dict[Node, None] = {}
        self._groups: tuple[Group, ...] | None = ()

    def join(self, row: int, node: Node) -> None:
        """The row reads the path to ``node``. Call it again as that path grows."""
        for each in node.path():
            if row in each.readers:
                break
            each.readers.add(row)
            if len(each.readers) > 1:
                self._shared[each], self._groups = None, None

    def leave(self, row: int, node: Node) -> None:
        for each in node.path():
            each.readers.remove(row)
            if each.readers:
                self._groups = None
            if len(each.readers) == 1:
                self._shared.pop(each, None)

    def groups(self) -> tuple[Group, ...]:
        if self._groups is None:
            self._groups = self._read_groups()
        return self._groups

    def _read_groups(self) -> tuple[Group, ...]:
        groups: list[Group] = []
        index: dict[Node, int] = {}
        for node in sorted(self._shared, key=attrgetter("end")):
            parent = next((index[above] for above in node.path() if above in index), -1)
            if parent >= 0 and len(groups[parent].rows) == len(node.readers):
                groups[parent], index[node] = groups[parent]._replace(end=node.end), parent
            else:
                index[node] = len(groups)
                groups.append(Group(node.end, parent, tuple(node.readers)))
        return tuple(groups)
