"""Allocates the memory in which each layer keeps its keys and values."""

import torch
from torch import Tensor

from ..common.messages import Limits
from ..models.specs.model import ModelSpec


def allocate_pools(
    spec: ModelSpec, limits: Limits, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """Each layer's cache, indexed by keys or values, slot, and head."""
    caches: list[Tensor] = []
    for layer, (_, cache) in zip(spec.layers, spec.kinds(limits.context_length), strict=True):
        if layer.mixer.shares_with is not None:
            caches.append(caches[layer.mixer.shares_with])
            continue
        slots = limits.kv_tokens + 1  # with the padding's
        shape = (2, slots, cache.heads, cache.head_size)
        caches.append(torch.empty(shape, dtype=dtype, device=device))
    return caches
