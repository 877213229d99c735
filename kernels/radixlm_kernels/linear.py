"""Linear layers, with the weights laid out once for the library that multiplies them."""

import platform
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

Linear = Callable[[Tensor], Tensor]


def plain_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return partial(F.linear, weight=weight, bias=bias)


def onednn_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """torch's own call packs the weights again each time, which costs more than a small batch's product."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "none", [], "")


def has_onednn(dtype: torch.dtype) -> bool:
    if platform.machine() not in ("x86_64", "AMD64"):
        return False
    # The operators are private to torch, and a processor may lack the dtype: try them.
    try:
        onednn_linear(torch.ones(16, 16, dtype=dtype), None)(torch.ones(1, 16, dtype=dtype))
    except (AttributeError, RuntimeError):
        return False
    return True
