"""Finds the rows that read the same nodes of the tree, so that attention can read those once."""

from operator import attrgetter

from .radix_tree import Node
from .step import NO_PARENT, Group


class Sharing:
    """Keeps each node's set of running readers, and the groups that those make.

    A row that comes or goes costs one path. A step with no change costs nothing.
    """

    def __init__(self) -> None:
        # The nodes with several readers. One that a split made may be missing for as long as its
        # readers are its child's.
        self._shared: dict[Node, None] = {}
        self._groups: tuple[Group, ...] | None = ()  # None when they must be worked out again

    def join(self, row: int, node: Node) -> None:
        """Note that a row reads the path to ``node``. Call it again as that path grows."""
        for each in node.path():
            if row in each.readers:
                break
            each.readers.add(row)
            if len(each.readers) > 1:
                self._shared[each] = None
                self._groups = None

    def leave(self, row: int, node: Node) -> None:
        """Note that a row no longer reads the path to ``node``."""
        for each in node.path():
            each.readers.remove(row)
            if each.readers:
                self._groups = None
            if len(each.readers) == 1:
                self._shared.pop(each, None)

    def groups(self) -> tuple[Group, ...]:
        """A group for each set of rows with a common prefix, after the groups that hold it."""
        if self._groups is None:
            self._groups = self._read_groups()
        return self._groups

    def _read_groups(self) -> tuple[Group, ...]:
        groups: list[Group] = []
        group_of: dict[Node, int] = {}
        for node in sorted(self._shared, key=attrgetter("end")):
            parent = _nearest_group(node, group_of)
            if parent != NO_PARENT and len(groups[parent].rows) == len(node.readers):
                # The same rows read on, so their group only grows longer.
                groups[parent] = groups[parent]._replace(end=node.end)
                group_of[node] = parent
            else:
                group_of[node] = len(groups)
                groups.append(Group(node.end, parent, tuple(node.readers)))
        return tuple(groups)


def _nearest_group(node: Node, group_of: dict[Node, int]) -> int:
    """The index of the group of the nearest node above this one that has a group."""
    for above in node.path():
        if above in group_of:
            return group_of[above]
    return NO_PARENT
