"""Allocates the memory in which each layer keeps its keys and values, or its states."""

from typing import NamedTuple

import torch
from torch import Tensor

from radixlm_kernels.recurrent.interface import States

from ..common.messages import Limits
from ..models.base import Cache, Model
from ..models.specs.delta_net import DeltaNetSpec
from .attentions import delta_heads_of


class Pools(NamedTuple):
    """The main pool's tensors, and those of windows or states: contiguous, by slot first."""

    main: list[Tensor]
    second: list[Tensor]


def by_slot(model: Model, limits: Limits, caches: list[Cache]) -> Pools:
    """Views of the layers' caches. One that several layers share is listed once."""
    pools = Pools([], [])
    kinds = iter(model.spec.attention_kinds(limits.context_length))
    for layer, cache in zip(model.spec.layers, caches, strict=True):
        if isinstance(layer.mixer, DeltaNetSpec):
            pools.second.extend(cache)
            continue
        tensors = pools.second if next(kinds).cache.window else pools.main
        if layer.mixer.shares_with is None:
            tensors.extend(cache)  # its keys, and its values
    return pools


def allocate_pools(model: Model, limits: Limits, kv_dtype: torch.dtype) -> list[Cache]:
    """Each layer's cache. That of attention is indexed by keys or values, slot, and head."""
    caches: list[Cache] = []
    kinds = iter(model.spec.attention_kinds(limits.context_length))
    for layer in model.spec.layers:
        mixer = layer.mixer
        if isinstance(mixer, DeltaNetSpec):
            heads = delta_heads_of(mixer.cache)
            slots = limits.state_slots + 1  # with the empty state's
            caches.append(States.allocate(heads, slots, model.dtype, model.device))
            continue
        cache = next(kinds).cache
        if mixer.shares_with is not None:
            caches.append(caches[mixer.shares_with])
            continue
        tokens = limits.window_tokens if cache.window else limits.kv_tokens
        slots = tokens + 1  # with the padding's
        shape = (2, slots, cache.heads, cache.head_size)
        caches.append(torch.empty(shape, dtype=kv_dtype, device=model.device))
    return caches
