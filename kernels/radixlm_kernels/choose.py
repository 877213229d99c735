"""Picks each kernel once, from the device and the model's shape."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import Tensor

from . import reference
from .batch import Heads
from .linear import Linear, OneDnnLinear, has_onednn

LARGEST_HEAD = 256


@dataclass(frozen=True)
class Kernels:
    linear: type[Linear]
    rope_store: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None, float, Tensor, Tensor], Tensor]
    mask: Callable[[Tensor, Tensor, Tensor], None]
    pick: Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]
    gpu_attention: bool  # and with it CUDA graphs; otherwise attention is torch's
    names: dict[str, str]  # what was chosen for which job
    warning: str | None = None  # why a GPU is not on its fast path


def choose_kernels(heads: Heads, dtype: torch.dtype, device: torch.device, fuse_linear: bool) -> Kernels:
    names = {"attention": "torch", "linear": "torch", "norm, RoPE, activation, sampling": "torch"}
    plain = (reference.rope_store, reference.mask, reference.pick)
    if device.type == "cpu":
        if has_onednn(dtype):
            return Kernels(OneDnnLinear, *plain, False, names | {"linear": "oneDNN"})
        return Kernels(Linear, *plain, False, names)
    if find_spec("triton") is None:
        return Kernels(Linear, *plain, False, names, _slow_path("Triton is not installed"))

    from . import fused, fused_linear, fused_pick

    names |= {"linear": "cuBLAS", "norm, RoPE, activation, sampling": "Triton"}
    linear = fused_linear.CublasLinear
    triton = (fused.rope_store, fused_pick.mask, fused_pick.pick)
    if dtype == torch.float32:
        return Kernels(linear, *triton, False, names, _slow_path("The dtype is float32 (use bfloat16 or float16)"))
    if heads.size > LARGEST_HEAD:
        return Kernels(linear, *triton, False, names, _slow_path(f"The head size is over {LARGEST_HEAD}"))
    if fuse_linear and fused.early_launch(device)["EARLY"]:  # which is where its gain comes from
        linear, names["linear"] = fused_linear.FusedLinear, "cuBLAS and fused Triton"
    return Kernels(linear, *triton, True, names)


def _slow_path(cause: str) -> str:
    return f"{cause}. Attention runs in plain torch, without CUDA graphs, which is several times slower."
