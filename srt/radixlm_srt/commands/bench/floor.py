"""The least time that a device needs for a call.

Prefill of each distinct token runs at the device's matrix rate. Each decode step then reads, once
and at its bandwidth, the weights that it uses and every distinct cached token in reach; it reads
and writes each row's recurrent state. Rows choose their experts at random. All requests run
together, the cache forgets nothing, and nothing else costs time.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ...common.config import W8A8
from ...frontend.frontend import Frontend
from ...models.specs.model import ModelSpec
from ...scheduler.radix_tree import RadixTree
from .workloads import Request

NO_SALT = ""
FP8_SPEEDUP = 2  # of the tensor cores over 16 bits, as NVIDIA rates them


class Sizes(NamedTuple):
    """The bytes that one number takes, for each kind of number."""

    layer_weight: float
    expert_weight: float
    head_weight: int
    kv: int
    has_fp8_inputs: bool = False

    @classmethod
    def of(cls, frontend: Frontend) -> "Sizes":
        ready = frontend.core.ready
        model = frontend.model
        quantize = frontend.config.quantize
        return cls(
            layer_weight=model.bytes_per_weight(ready.itemsize, quantize),
            expert_weight=model.bytes_per_expert_weight(ready.itemsize, quantize),
            head_weight=ready.itemsize,
            kv=ready.kv_itemsize,
            has_fp8_inputs=quantize == W8A8,
        )


class Floor:
    """Gives the floor of each call in turn, with all that the earlier calls cached."""

    def __init__(self, model: ModelSpec, sizes: Sizes, flops: float, bytes_per_s: float) -> None:
        self._flops_per_s = flops
        self._bytes_per_s = bytes_per_s
        self._cache = RadixTree()
        self._experts = model.experts
        self._expert_weight = sizes.expert_weight

        # Each weight that a token meets costs a multiplication and an addition.
        self._flops_per_token = 2 * model.layer_parameters
        if sizes.has_fp8_inputs:  # Experts' inputs stay in 16 bits.
            dense_flops = 2 * model.dense_parameters
            self._flops_per_token -= dense_flops - dense_flops // FP8_SPEEDUP
        layer_bytes = model.dense_parameters * sizes.layer_weight
        head_bytes = model.vocab * model.hidden * sizes.head_weight
        self._weight_bytes = layer_bytes + head_bytes
        self._state_bytes = model.state_bytes(itemsize=0)  # without the convolution's small part

        # Sums over the layers, by how many tokens back they see.
        self._query_values = Counter[int]()
        self._bytes_per_token = Counter[int]()
        for mixer in model.attentions:
            reach = mixer.window or model.positions
            self._query_values[reach] += mixer.heads * mixer.head_size
            self._bytes_per_token[reach] += 2 * mixer.cache.key_size * sizes.kv

    def seconds(self, requests: Sequence[Request], outputs: Sequence[list[int]]) -> float:
        """Return a call's floor, and count its prompts and outputs as cached from here on."""
        flops = sum(self._prefill_flops(request.prompt) for request in requests)
        for request, output in zip(requests, outputs, strict=True):
            _insert(self._cache, request.prompt + output)
        return flops / self._flops_per_s + self._decode_seconds(requests)

    def _prefill_flops(self, prompt: list[int]) -> int:
        """Cache a prompt, and return the work for those of its tokens that were new."""
        length = len(prompt)
        cached = _insert(self._cache, prompt)
        products = self._flops_per_token * (length - cached)
        return products + self._attention_flops(length) - self._attention_flops(cached)

    def _attention_flops(self, length: int) -> int:
        """A query and a key cost two products and two sums, and n tokens make n**2 / 2 pairs."""
        return sum(
            2 * values * (length**2 - max(length - reach, 0) ** 2)
            for reach, values in self._query_values.items()
        )

    def _decode_seconds(self, requests: Sequence[Request]) -> float:
        """The decode steps' time, if text that the requests share is read once a step."""
        counted = RadixTree()
        own_tokens = np.array(
            [len(each.prompt) - _insert(counted, each.prompt) for each in requests]
        )
        counts = np.array([request.max_tokens for request in requests])
        seconds = 0.0
        for step in range(1, counts.max()):  # The prefill gives the first token.
            lengths = own_tokens[counts > step] + step
            read = self._weight_bytes + self._expert_bytes(len(lengths))
            read += 2 * len(lengths) * self._state_bytes
            for reach, token_bytes in self._bytes_per_token.items():
                read += token_bytes * int(lengths.clip(max=reach).sum())
            flops = self._flops_per_token * len(lengths)
            seconds += max(read / self._bytes_per_s, flops / self._flops_per_s)
        return seconds

    def _expert_bytes(self, rows: int) -> float:
        weights = 0.0
        for layer in self._experts:
            missed = (1 - layer.top / layer.count) ** rows
            weights += (1 - missed) * layer.count * layer.expert_weights
        return weights * self._expert_weight


def _insert(tree: RadixTree, ids: Iterable[int]) -> int:
    """Put ids in the tree, and return how many of them were there already."""
    tokens = array("i", ids)
    node, known = tree.descend(tree.root, tokens, NO_SALT)
    if len(known) < len(tokens):
        new_tokens = tokens[len(known) :]
        slots = new_tokens[:]  # Any numbers will do, since there is no pool.
        tree.append(node, new_tokens, slots, NO_SALT)
    return len(known)
