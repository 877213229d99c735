"""Picks each kernel once, from the device and the model's shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from . import reference
from .attention.interface import Heads
from .linear.plain import Joined, Linear, OneDnnLinear, has_onednn
from .linear.quantized import Quantized, QuantizedLinear, stack


@dataclass(frozen=True)
class Kernels:
    linear: type[Linear]
    quantized_linear: Callable[[Quantized, Tensor | None], Linear]
    rope_store: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None, float, Tensor, Tensor], Tensor]
    mask: Callable[[Tensor, Tensor, Tensor], None]
    pick: Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]
    name: str  # of what runs the last three
    gpu_attention: bool = False  # and with it CUDA graphs; otherwise attention is torch's
    warning: str | None = None  # why a GPU is not on its fast path

    def stacked(self, matrices: Sequence[Tensor | Quantized], biases: Sequence[Tensor | None]) -> Linear:
        """The matrices' outputs side by side. Either all have a bias or none has."""
        bias = None if biases[0] is None else torch.cat([each for each in biases if each is not None])
        dense, quantized = ([each for each in matrices if isinstance(each, kind)] for kind in (Tensor, Quantized))
        if not quantized:
            return self.linear(torch.cat(dense) if len(dense) > 1 else dense[0], bias)  # type: ignore[arg-type]
        if not dense and (whole := stack(quantized)):  # type: ignore[arg-type]
            return self.quantized_linear(whole, bias)
        return Joined([self.stacked([matrix], [own]) for matrix, own in zip(matrices, biases, strict=True)])


def choose_kernels(heads: Heads, dtype: torch.dtype, device: torch.device, fuse_linear: bool) -> Kernels:
    plain = (QuantizedLinear, reference.rope_store, reference.mask, reference.pick, "torch")
    if device.type == "cpu":
        return Kernels(OneDnnLinear if has_onednn(dtype) else Linear, *plain)
    if find_spec("triton") is None:
        return Kernels(Linear, *plain, warning=_slow_path("Triton is not installed"))

    from . import fused
    from . import sampling as fused_pick
    from .linear import fused as fused_linear
    from .linear import fused_quantized

    cause, largest_head = None, 256 if torch.cuda.get_device_capability(device)[0] >= 8 else 128
    if dtype == torch.float32:
        cause = "The dtype is float32 (use bfloat16 or float16)"
    elif heads.size > largest_head:
        cause = f"The head size is over {largest_head}"
    fuses = fuse_linear and not cause and fused.early_launch(device)["EARLY"]  # which is where its gain comes from
    linear = fused_linear.FusedLinear if fuses else fused_linear.CublasLinear
    quantized = partial(fused_quantized.FusedQuantizedLinear, dense=linear)
    triton = (fused.rope_store, fused_pick.mask, fused_pick.pick, "Triton")
    if cause:
        return Kernels(linear, QuantizedLinear, *triton, warning=_slow_path(cause))
    return Kernels(linear, quantized, *triton, gpu_attention=True)


def _slow_path(cause: str) -> str:
    return f"{cause}. Attention runs in plain torch, without CUDA graphs, which is several times slower."
