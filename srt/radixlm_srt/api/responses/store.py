"""Keeps finished responses in memory, each with the conversation that it ends.

The conversations form a prefix tree of items. So n turns cost n, whether the client names the
previous response or sends all its items again.
"""

import re
import secrets
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

STORE_BYTES = 256 * 2**20
ENTRY_BYTES = 320  # what Python spends on an item or a response, beyond its text
# An output item's id is its response's, with another prefix and with its index.
ID = re.compile(r"[a-z]+_(?P<store>[0-9A-Za-z]+)_(?P<key>[0-9a-f]{32})(?:_(?P<index>\d{1,6}))?")


def store_name(id: str) -> str | None:
    """The name of the store that gave out a response's id, or that of one of its items."""
    parts = ID.fullmatch(id)
    return parts["store"] if parts else None


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}{response_id.removeprefix('resp')}_{index}"


def item_place(id: str) -> tuple[str, int] | None:
    """The response id and the index that `item_id` was given."""
    parts = ID.fullmatch(id)
    if parts is None or parts["index"] is None:
        return None
    return f"resp_{parts['store']}_{parts['key']}", int(parts["index"])


@dataclass(slots=True, eq=False)
class _Node:
    """An item, after those of its ancestors."""

    parent: "_Node | None"
    item: bytes
    users: int = 0  # its children, and the responses that end with it


class _Entry(NamedTuple):
    response: bytes
    last: _Node | None


class ResponseStore:
    """Holds JSON texts, and forgets the least recently used responses. Any thread may call it."""

    def __init__(self, name: str, most_bytes: int = STORE_BYTES) -> None:
        """``name``, of letters and digits, goes into every id. A replica gives its own."""
        self.name = name
        self.most_bytes = most_bytes
        self.used_bytes = 0
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # the least recently used first
        self._nodes: dict[tuple[_Node | None, bytes], _Node] = {}

    def new_id(self) -> str:
        return f"resp_{self.name}_{secrets.token_hex(16)}"

    def put(self, id: str, response: bytes, conversation: Sequence[bytes]) -> None:
        """Keep a response, unless it would not fit even alone."""
        if _size(response) + sum(map(_size, conversation)) > self.most_bytes:
            return
        with self._lock:
            last = None
            for item in conversation:
                last = self._child(last, item)
            if last:
                last.users += 1
            self._entries[id] = _Entry(response, last)
            self.used_bytes += _size(response)
            while self.used_bytes > self.most_bytes:
                self._forget(next(iter(self._entries)))

    def response(self, id: str) -> bytes | None:
        entry = self._use(id)
        return entry.response if entry else None

    def conversation(self, id: str) -> list[bytes] | None:
        """All the items that led to a response, and then its own."""
        entry = self._use(id)
        if entry is None:
            return None
        items = []
        node = entry.last
        while node:
            items.append(node.item)
            node = node.parent
        return items[::-1]

    def delete(self, id: str) -> bool:
        """Forget a response, and say whether it was there. Later turns keep what they need."""
        with self._lock:
            found = id in self._entries
            if found:
                self._forget(id)
            return found

    def _use(self, id: str) -> _Entry | None:
        with self._lock:
            if id in self._entries:
                self._entries.move_to_end(id)
            return self._entries.get(id)

    def _child(self, parent: _Node | None, item: bytes) -> _Node:
        """Find the node of an item that follows ``parent``, or add it."""
        node = self._nodes.get((parent, item))
        if node is None:
            node = _Node(parent, item)
            self._nodes[parent, item] = node
            self.used_bytes += _size(item)
            if parent:
                parent.users += 1
        return node

    def _forget(self, id: str) -> None:
        """Drop a response, and the items that only it needed."""
        response, node = self._entries.pop(id)
        self.used_bytes -= _size(response)
        while node:
            node.users -= 1
            if node.users:
                return
            del self._nodes[node.parent, node.item]
            self.used_bytes -= _size(node.item)
            node = node.parent


def _size(text: bytes) -> int:
    return len(text) + ENTRY_BYTES
