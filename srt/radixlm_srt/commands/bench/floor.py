"""The least time that a device needs for a call.

Prefill of each distinct token runs at the device's matrix rate. Each decode step then reads the weights,
and every distinct cached token, once at its bandwidth. All requests run together, the cache forgets
nothing, and nothing else costs time. Sliding windows are left out of account, so with them it is too high.
"""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...checkpoint.config import ModelConfig
from ...frontend.frontend import Frontend
from ...scheduler.radix_tree import RadixTree
from .workloads import Request


class Sizes(NamedTuple):
    """In bytes, of one number."""

    layer_weight: float
    head_weight: int
    kv: int

    @classmethod
    def of(cls, frontend: Frontend) -> "Sizes":
        ready = frontend.core.ready
        return cls(
            frontend.model.bytes_per_weight(ready.itemsize, frontend.config.quantize), ready.itemsize, ready.kv_itemsize
        )


class Floor:
    def __init__(self, model: ModelConfig, sizes: Sizes, flops: float, bytes_per_s: float) -> None:
        self._model, self._flops, self._bytes_per_s = model, flops, bytes_per_s
        self._weight_bytes = (
            model.layer_parameters * sizes.layer_weight + model.vocab * model.hidden * sizes.head_weight
        )
        self._token_bytes = model.kv_values * sizes.kv
        self._seen = RadixTree()

    def seconds(self, requests: Sequence[Request], outputs: Sequence[list[int]]) -> float:
        model, together = self._model, RadixTree()
        flops = token_reads = 0
        for request in requests:
            length, steps = len(request.prompt), request.max_tokens - 1
            cached = _insert(self._seen, request.prompt)
            flops += 2 * model.layer_parameters * (length - cached)
            flops += 2 * model.layers * model.heads * model.head_size * (length**2 - cached**2)
            token_reads += (length - _insert(together, request.prompt)) * steps + steps * (steps + 1) // 2
        for request, output in zip(requests, outputs, strict=True):
            _insert(self._seen, request.prompt + output)
        weight_reads = max(request.max_tokens for request in requests) - 1
        read = weight_reads * self._weight_bytes + token_reads * self._token_bytes
        return flops / self._flops + read / self._bytes_per_s


def _insert(tree: RadixTree, ids: Iterable[int]) -> int:
    """Returns how many of the ids were there already."""
    tokens = array("i", ids)
    node, known = tree.descend(tree.root, tokens, "")
    if len(known) < len(tokens):
        tree.append(node, tokens[len(known) :], tokens[len(known) :], "")
    return len(known)
