"""The least time that a device needs for a call.

Prefill of each distinct token runs at the device's matrix rate. Each decode step then reads the
weights, and every distinct cached token, once at its bandwidth. All requests run together, the
cache forgets nothing, and nothing else costs time. Sliding windows are left out of account, so with
them the floor is too high.
"""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...frontend.frontend import Frontend
from ...models.specs.model import ModelSpec
from ...scheduler.radix_tree import RadixTree
from .workloads import Request

NO_SALT = ""


class Sizes(NamedTuple):
    """The bytes that one number takes, for each kind of number."""

    layer_weight: float
    head_weight: int
    kv: int

    @classmethod
    def of(cls, frontend: Frontend) -> "Sizes":
        ready = frontend.core.ready
        return cls(
            layer_weight=frontend.model.bytes_per_weight(ready.itemsize, frontend.config.quantize),
            head_weight=ready.itemsize,
            kv=ready.kv_itemsize,
        )


class Floor:
    """Gives the floor of each call in turn, with all that the earlier calls cached."""

    def __init__(self, model: ModelSpec, sizes: Sizes, flops: float, bytes_per_s: float) -> None:
        self._flops_per_s = flops
        self._bytes_per_s = bytes_per_s
        self._cache = RadixTree()

        # Each weight that a token meets costs a multiplication and an addition.
        self._flops_per_token = 2 * model.layer_parameters
        # A query and a key cost two such products, and n tokens make n**2 / 2 pairs.
        self._flops_per_squared_length = 2 * model.query_values
        layer_bytes = model.layer_parameters * sizes.layer_weight
        head_bytes = model.vocab * model.hidden * sizes.head_weight
        self._weight_bytes = layer_bytes + head_bytes
        self._bytes_per_token = model.kv_values * sizes.kv

    def seconds(self, requests: Sequence[Request], outputs: Sequence[list[int]]) -> float:
        """Return a call's floor, and count its prompts and outputs as cached from here on."""
        flops = sum(self._prefill_flops(request.prompt) for request in requests)
        for request, output in zip(requests, outputs, strict=True):
            _insert(self._cache, request.prompt + output)
        return flops / self._flops_per_s + self._decode_bytes(requests) / self._bytes_per_s

    def _prefill_flops(self, prompt: list[int]) -> int:
        """Cache a prompt, and return the work for those of its tokens that were new."""
        length = len(prompt)
        cached = _insert(self._cache, prompt)
        products = self._flops_per_token * (length - cached)
        attention = self._flops_per_squared_length * (length**2 - cached**2)
        return products + attention

    def _decode_bytes(self, requests: Sequence[Request]) -> float:
        """What the decode steps read, if text that the requests share is read once a step."""
        counted = RadixTree()
        token_reads = 0
        for request in requests:
            steps = request.max_tokens - 1  # The prefill gives the first token.
            own_tokens = len(request.prompt) - _insert(counted, request.prompt)
            token_reads += own_tokens * steps
            token_reads += steps * (steps + 1) // 2  # its output so far, at each step
        weight_reads = max(request.max_tokens for request in requests) - 1
        return weight_reads * self._weight_bytes + token_reads * self._bytes_per_token


def _insert(tree: RadixTree, ids: Iterable[int]) -> int:
    """Put ids in the tree, and return how many of them were there already."""
    tokens = array("i", ids)
    node, known = tree.descend(tree.root, tokens, NO_SALT)
    if len(known) < len(tokens):
        new_tokens = tokens[len(known) :]
        slots = new_tokens[:]  # Any numbers will do, since there is no pool.
        tree.append(node, new_tokens, slots, NO_SALT)
    return len(known)
