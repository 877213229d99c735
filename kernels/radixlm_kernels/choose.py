"""Picks each kernel once, from the device and the model's shape."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import Tensor

from . import reference
from .batch import Heads
from .linear import Linear, has_onednn, onednn_linear, plain_linear

FLASHINFER_HEAD_SIZES = (64, 128)


@dataclass(frozen=True)
class Kernels:
    linear: Callable[[Tensor, Tensor | None], Linear]
    add_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    rope_store: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None, float, Tensor, Tensor], Tensor]
    silu_mul: Callable[[Tensor], Tensor]
    mask: Callable[[Tensor, Tensor, Tensor], None]
    pick: Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]
    flashinfer: bool
    names: dict[str, str]  # what was chosen for which job
    warning: str | None = None  # why a GPU is not on its fast path


def choose_kernels(heads: Heads, dtype: torch.dtype, device: torch.device) -> Kernels:
    names = {"attention": "torch", "linear": "torch", "norm, RoPE, activation, sampling": "torch"}
    plain = (reference.add_norm, reference.rope_store, reference.silu_mul, reference.mask, reference.pick)
    if device.type == "cpu":
        if has_onednn(dtype):
            return Kernels(onednn_linear, *plain, False, names | {"linear": "oneDNN"})
        return Kernels(plain_linear, *plain, False, names)
    names["linear"] = "cuBLAS"
    if find_spec("triton") is None:
        return Kernels(plain_linear, *plain, False, names, _slow_path("Triton is not installed"))

    from . import fused, fused_pick

    names["norm, RoPE, activation, sampling"] = "Triton"
    triton = (fused.add_norm, fused.rope_store, fused.silu_mul, fused_pick.mask, fused_pick.pick)
    if obstacle := _flashinfer_obstacle(heads, dtype, device):
        return Kernels(plain_linear, *triton, False, names, _slow_path(obstacle))

    from .flashinfer_attention import prefill_backend

    names["attention"] = f"FlashInfer ({prefill_backend(device)} prefill, fa2 decode)"
    return Kernels(plain_linear, *triton, True, names)


def _slow_path(cause: str) -> str:
    return f"{cause}. Attention runs in plain torch, without CUDA graphs, which is several times slower."


def _flashinfer_obstacle(heads: Heads, dtype: torch.dtype, device: torch.device) -> str | None:
    if dtype == torch.float32:
        return "FlashInfer has no float32 attention (use bfloat16 or float16)"
    if heads.size not in FLASHINFER_HEAD_SIZES:
        return f"The model's head size is {heads.size}, and FlashInfer is used for 64 and 128 only"
    if find_spec("flashinfer") is None:
        return "FlashInfer is not installed (install radixlm's `cuda` extra)"
    try:
        from .flashinfer_attention import compile_kernels

        compile_kernels(heads, dtype, device)
    except Exception as error:  # A missing nvcc, an old GPU and a broken install each raise their own kind.
        return f"FlashInfer could not build its kernels ({type(error).__name__}: {str(error)[-500:]})"
    return None
