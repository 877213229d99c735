"""A state's items, kept so that a call, a fork or a read can hold on to them at no cost."""

from collections.abc import Iterable, Iterator

from .ir import Call, Item, Role


class History:
    """An immutable list of items. Each node adds one to an earlier history, which it shares.

    Nothing that runs for each call may go through a whole history, or a program becomes quadratic.
    """

    __slots__ = ("_earlier", "_item", "_length", "has_roles")

    def __init__(self) -> None:
        """An empty history."""
        self._earlier: History = self
        self._item: Item = ""
        self._length = 0
        self.has_roles = False

    def plus(self, item: Item) -> "History":
        history = History()
        history._earlier = self
        history._item = item
        history._length = self._length + 1
        history.has_roles = self.has_roles or isinstance(item, Role)
        return history

    def extended(self, items: Iterable[Item]) -> "History":
        history = self
        for item in items:
            history = history.plus(item)
        return history

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Item]:
        return iter(self.since(0))

    def __reversed__(self) -> Iterator[Item]:
        return (node._item for node in self._nodes_back_to(0))

    def since(self, start: int) -> list[Item]:
        """The items from the index ``start`` on."""
        items = [node._item for node in self._nodes_back_to(start)]
        items.reverse()
        return items

    def last_item(self) -> Item | None:
        """The last item that is not an empty text."""
        return next((item for item in reversed(self) if item != ""), None)

    def latest_calls(self) -> list[Call]:
        """The calls to wait for, in order: the last that was made here, and any quoted after it.

        That one has waited for all before it, and has taken over the first error among them.
        """
        calls = []
        for node in self._nodes_back_to(0):
            if isinstance(node._item, Call):
                calls.append(node._item)
                if node._item.before is node._earlier:
                    break
        calls.reverse()
        return calls

    def _nodes_back_to(self, start: int) -> Iterator["History"]:
        node = self
        while node._length > start:
            yield node
            node = node._earlier


EMPTY = History()
