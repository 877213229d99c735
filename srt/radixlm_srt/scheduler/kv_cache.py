"""Who owns each KV slot: the free list, the tree, or one request."""

from array import array

import numpy as np

from .radix_tree import Node, RadixTree
from .request import Request

PADDING_SLOT = 0  # written by the filler rows of a CUDA graph, and never handed out


class KVCache:
    def __init__(self, size: int, share: bool) -> None:
        self.size = size
        self.tree = RadixTree()
        self.free = array("i", np.arange(size, PADDING_SLOT, -1, dtype=np.int32).tobytes())
        self._share = share

    @property
    def available(self) -> int:
        return len(self.free) + self.tree.evictable

    def match_length(self, request: Request) -> int:
        # Not only the reusable part: a choice that scores its prompt must not fall behind those that could share it.
        return self.tree.match_length(request.tokens, request.job.cache_salt)

    def attach(self, request: Request) -> None:
        """Start a request from its longest cached prefix."""
        request.node, request.slots = self.tree.descend(self.tree.root, request.reusable(), request.job.cache_salt)
        request.shared = len(request.slots)

    def make_free(self, count: int) -> None:
        if count > len(self.free):
            self.give_back(self.tree.evict(count - len(self.free)))

    def grow(self, request: Request, count: int) -> "array[int]":
        """Give a request ``count`` more slots, which must be available."""
        self.make_free(count)
        slots = self.free[-count:]
        del self.free[-count:]
        request.slots += slots
        return slots

    def publish(self, request: Request) -> Node:
        """Hand the tree the slots of a request's known tokens, whose KV writes are queued by now. Returns its node.

        Where the tree has some of them already, the row still reads its own copies, so those stay until `release`.
        """
        assert request.node is not None
        start, salt = request.shared, request.job.cache_salt
        end = min(len(request.slots), len(request.tokens), request.valid_kv_end)
        if not self._share or request.bypasses_cache or start == end:
            return request.node
        request.node, known = self.tree.descend(request.node, request.tokens[start:end], salt)
        request.duplicates += request.slots[start : start + len(known)]
        start += len(known)
        if start < end:
            request.node = self.tree.append(request.node, request.tokens[start:end], request.slots[start:end], salt)
        request.shared = end
        return request.node

    def isolate(self, request: Request) -> None:
        """A NaN spreads backwards within a span, so nothing on this request's path can be trusted."""
        assert request.node is not None
        self.tree.hide(request.node)
        request.bypasses_cache = True

    def release(self, request: Request) -> None:
        assert request.node is not None
        self.tree.unlock(request.node)
        self.give_back(request.duplicates + request.slots[request.shared :])
        request.node, request.shared, request.slots, request.duplicates = None, 0, array("i"), array("i")

    def flush(self) -> int:
        """Forget every prefix that no running request holds, and return how many tokens that was."""
        count = self.tree.evictable
        self.give_back(self.tree.evict(count))
        return count

    def give_back(self, slots: "array[int]") -> None:
        self.free += slots
