"""Which KV slots hold which token prefixes."""

from array import array
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

Key = int | tuple[str, int]


@dataclass(eq=False, slots=True)
class Node:
    parent: "Node | None"
    key: Key
    tokens: "array[int]"
    slots: "array[int]"
    end: int  # the tokens from the root to this node's last
    children: "dict[Key, Node]" = field(default_factory=dict)
    locks: int = 0  # held on this node or below it
    leases: int = 0  # those of the locks that leases hold
    readers: set[int] = field(default_factory=set)  # the running rows among the holders

    def path(self) -> Iterator["Node"]:
        """Upwards from this node, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent


class RadixTree:
    """A holder locks one node, and with it the path to the root. What is unlocked can be evicted."""

    def __init__(self) -> None:
        self.root = Node(None, 0, array("i"), array("i"), 0)
        self.evictable = 0
        # Least recently used first. A parent is never unlocked before its children, so the first is a leaf.
        self._unlocked: OrderedDict[Node, None] = OrderedDict()

    def match_length(self, tokens: "array[int]", salt: str) -> int:
        return sum(length for _, length in self._walk(self.root, tokens, salt))

    def descend(self, node: Node, tokens: "array[int]", salt: str) -> "tuple[Node, array[int]]":
        """Move a lock from ``node`` down as far as ``tokens`` match. Returns its new place and the slots passed."""
        slots = array("i")
        for child, length in list(self._walk(node, tokens, salt)):
            node = child if length == len(child.tokens) else self._split(child, length)
            if node.locks == 0:
                self._unlocked.pop(node, None)
                self.evictable -= length
            node.locks += 1
            slots += node.slots
        return node, slots

    def append(self, node: Node, tokens: "array[int]", slots: "array[int]", salt: str) -> Node:
        """Take over ``slots`` as a new leaf of ``node``, and move a lock from there to it."""
        key = self._key(node, tokens[0], salt)
        node.children[key] = Node(node, key, tokens, slots, node.end + len(tokens), locks=1)
        return node.children[key]

    def unlock(self, node: Node) -> None:
        for each in node.path():
            each.locks -= 1
            if each.locks == 0:
                self._unlocked[each] = None
                self.evictable += len(each.slots)

    def evict(self, count: int) -> "array[int]":
        """Give up ``count`` evictable slots, from the ends of the least recently used leaves."""
        slots = array("i")
        while len(slots) < count:
            slots += self._trim(next(iter(self._unlocked)), count - len(slots))
        return slots

    def hide(self, node: Node) -> None:
        """Let nothing match the path to ``node`` again. Its holders keep it, and then it is evicted in its turn."""
        while node.parent not in (None, self.root):
            node = node.parent
        if node is not self.root:
            self.root.children[id(node)] = self.root.children.pop(node.key)
            node.key = id(node)

    def _key(self, parent: Node, token: int, salt: str) -> Key:
        return (salt, token) if parent is self.root else token

    def _walk(self, node: Node, tokens: "array[int]", salt: str) -> Iterator[tuple[Node, int]]:
        at = 0
        while at < len(tokens) and (child := node.children.get(self._key(node, tokens[at], salt))):
            length = _common_length(child.tokens, tokens[at : at + len(child.tokens)])
            yield child, length
            if length < len(child.tokens):
                return
            node, at = child, at + length

    def _split(self, node: Node, length: int) -> Node:
        """The lower part stays ``node``, so that its holders and its place in the eviction order stay right."""
        assert node.parent is not None
        upper = Node(node.parent, node.key, node.tokens[:length], node.slots[:length], node.parent.end + length)
        upper.locks, upper.leases, upper.readers = node.locks, node.leases, set(node.readers)
        node.parent.children[node.key] = upper
        del node.tokens[:length], node.slots[:length]
        node.parent, node.key = upper, node.tokens[0]
        upper.children[node.key] = node
        return upper

    def _trim(self, leaf: Node, count: int) -> "array[int]":
        assert leaf.parent is not None
        slots = leaf.slots[-count:]
        del leaf.tokens[-count:], leaf.slots[-count:]
        leaf.end -= len(slots)
        self.evictable -= len(slots)
        if not leaf.slots:
            del leaf.parent.children[leaf.key], self._unlocked[leaf]
        return slots


def _common_length(whole: "array[int]", part: "array[int]") -> int:
    if whole.tobytes().startswith(part):
        return len(part)
    return int((np.frombuffer(whole, np.int32, len(part)) != np.frombuffer(part, np.int32)).argmax())
