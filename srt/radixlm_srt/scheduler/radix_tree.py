"""Records which KV slots hold which token prefixes."""

import itertools
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

# A child's first token. Under the root it comes with the salt, so that salts share nothing.
Key = int | tuple[str, int]
Slots = NDArray[np.int32]


@dataclass(eq=False, slots=True)
class Node:
    """A run of tokens that follows its parent's, with a slot for each."""

    parent: "Node | None"
    key: Key  # among its parent's children
    tokens: "array[int]"
    slots: "array[int]"
    end: int  # the tokens from the root to this node's last
    children: "dict[Key, Node]" = field(default_factory=dict)
    locks: int = 0  # held on this node or below it
    leases: int = 0  # those of the locks that leases hold
    readers: set[int] = field(default_factory=set)  # the running rows among the holders

    def path(self) -> Iterator["Node"]:
        """The nodes from this one upwards, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def path_slots(self) -> "array[int]":
        """The slots from the root to this node's last."""
        slots = array("i")
        for node in reversed(list(self.path())):
            slots += node.slots
        return slots

    def is_hidden(self) -> bool:
        """Whether `RadixTree.hide` has taken its branch out of reach."""
        path = list(self.path())
        return bool(path) and isinstance(path[-1].key, int)


class RadixTree:
    """The cached prefixes, with their common beginnings stored once.

    A holder locks one node, and with it the path to the root. What is unlocked can be evicted.
    """

    def __init__(self) -> None:
        self.root = Node(parent=None, key=0, tokens=array("i"), slots=array("i"), end=0)
        self.evictable = 0  # the slots of the unlocked nodes
        # Least recently used first. A parent is never unlocked before its children, so the first
        # is a leaf.
        self._unlocked: OrderedDict[Node, None] = OrderedDict()
        self._hidden_keys = itertools.count()

    def match_length(self, tokens: "array[int]", salt: str) -> int:
        """The length of the longest prefix of ``tokens`` that the tree has."""
        matched = 0
        for _, length in self._walk(self.root, tokens, salt):
            matched += length
        return matched

    def match_slots(self, tokens: "array[int]", salt: str) -> "array[int]":
        """The slots of that prefix."""
        slots = array("i")
        for node, length in self._walk(self.root, tokens, salt):
            slots += node.slots[:length]
        return slots

    def descend(self, node: Node, tokens: "array[int]", salt: str) -> "tuple[Node, array[int]]":
        """Move a lock from ``node`` down as far as ``tokens`` match.

        Returns its new place and the slots passed. A node left with no holder may cease to be.
        """
        slots = array("i")
        for child, length in self._walk(node, tokens, salt):
            node = child if length == len(child.tokens) else self._split(child, length)
            if node.locks == 0:
                self._unlocked.pop(node, None)
                self.evictable -= length
            node.locks += 1
            slots += node.slots
            self._absorb_parent(node)
        return node, slots

    def append(self, node: Node, tokens: "array[int]", slots: "array[int]", salt: str) -> Node:
        """Take over ``slots`` as a new leaf of ``node``, and move a lock from there to it."""
        key = self._key(node, tokens[0], salt)
        leaf = Node(node, key, tokens, slots, end=node.end + len(tokens), locks=1)
        node.children[key] = leaf
        return leaf

    def unlock(self, node: Node) -> None:
        """Take one lock off the path to ``node``."""
        for each in node.path():
            each.locks -= 1
            if each.locks == 0:
                self._unlocked[each] = None
                self.evictable += len(each.slots)

    def evict(self, count: int) -> "array[int]":
        """Give up ``count`` evictable slots, from the ends of the least recently used leaves."""
        slots = array("i")
        while len(slots) < count:
            leaf = next(iter(self._unlocked))
            slots += self._trim(leaf, count - len(slots))
        return slots

    def hide(self, node: Node) -> None:
        """Let nothing match the path to ``node`` again.

        Its holders keep it, and then it is evicted in its turn.
        """
        if node is self.root:
            return
        *_, top = node.path()
        del self.root.children[top.key]
        top.key = next(self._hidden_keys)  # With no salt, no search under the root asks for it.
        self.root.children[top.key] = top

    def _key(self, parent: Node, token: int, salt: str) -> Key:
        return (salt, token) if parent is self.root else token

    def _walk(self, node: Node, tokens: "array[int]", salt: str) -> list[tuple[Node, int]]:
        """The nodes below ``node`` that ``tokens`` follow, each with the length of its match.

        Only the last can match less than its whole length.
        """
        matches = []
        at = 0
        while at < len(tokens):
            child = node.children.get(self._key(node, tokens[at], salt))
            if child is None:
                break
            length = common_length(child.tokens, tokens[at : at + len(child.tokens)])
            matches.append((child, length))
            if length < len(child.tokens):
                break
            node = child
            at += length
        return matches

    def _absorb_parent(self, node: Node) -> None:
        """Undo a split where nothing branches or is held, so that a long program's path is short.

        The node stays, as in `_split`. A parent with several readers may be a group of `Sharing`.
        """
        upper = node.parent
        assert upper is not None
        if len(upper.children) > 1 or upper.parent is None or upper.locks != node.locks:
            return
        if len(upper.readers) > 1 or upper.readers != node.readers:
            return
        upper.tokens += node.tokens
        upper.slots += node.slots
        node.tokens = upper.tokens
        node.slots = upper.slots
        node.key = upper.key
        node.parent = upper.parent
        node.parent.children[node.key] = node

    def _split(self, node: Node, length: int) -> Node:
        """Move a node's first ``length`` tokens to a new parent, and return that.

        The rest stays ``node``, so that its holders and its place in the eviction order stay right.
        """
        parent = node.parent
        assert parent is not None
        tokens = node.tokens[:length]
        slots = node.slots[:length]
        upper = Node(parent, node.key, tokens, slots, end=parent.end + length)
        upper.locks = node.locks
        upper.leases = node.leases
        upper.readers = set(node.readers)
        parent.children[upper.key] = upper

        del node.tokens[:length]
        del node.slots[:length]
        node.parent = upper
        node.key = node.tokens[0]
        upper.children[node.key] = node
        return upper

    def _trim(self, leaf: Node, count: int) -> "array[int]":
        """Cut up to ``count`` slots off a leaf's end, and remove the leaf if that empties it."""
        assert leaf.parent is not None
        slots = leaf.slots[-count:]
        del leaf.tokens[-count:]
        del leaf.slots[-count:]
        leaf.end -= len(slots)
        self.evictable -= len(slots)
        if not leaf.slots:
            del leaf.parent.children[leaf.key]
            del self._unlocked[leaf]
        return slots


def view(slots: "array[int]") -> Slots:
    """The same memory. While this lives, the array cannot change its length."""
    return np.frombuffer(slots, np.int32)


def common_length(ours: "array[int]", theirs: "array[int]") -> int:
    """The length of the common beginning. ``theirs`` must not be the longer."""
    if ours.tobytes().startswith(theirs):
        return len(theirs)
    differs = np.frombuffer(ours, np.int32, len(theirs)) != np.frombuffer(theirs, np.int32)
    return int(differs.argmax())
