"""Picks each kernel once, from the device and the model's shape."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from . import reference
from .adapters.interface import AdapterBatch
from .adapters.plain import PlainAdapters
from .attention.interface import Heads
from .experts.interface import Expert, Experts, Gate, Router
from .experts.plain import PlainExperts
from .linear.cpu_quantized import cpu_quantized_linear
from .linear.plain import Joined, Linear, OneDnnLinear, has_onednn
from .linear.quantized import Quantized, QuantizedLinear, stack
from .linear.rounded import RoundedLinear
from .recurrent.interface import DeltaHeads, Recurrence
from .recurrent.plain import PlainRecurrence

AMPERE = (8, 0)  # the first with bfloat16, and with the matrix instructions that Triton uses
ADA = (8, 9)  # the first with FP8

MoveRows = Callable[[list[Tensor], Tensor, Tensor, bool], None]
RopeStore = Callable[..., Tensor]  # as `reference.rope_store`


@dataclass(frozen=True)
class Kernels:
    """The kernels that one model runs on one device. `reference` says what the functions do."""

    linear: type[Linear]
    quantized_linear: Callable[[Quantized, Tensor | None], Linear]
    rounded_linear: Callable[[Quantized, Tensor | None], Linear]  # for a matrix with a `rounding`
    experts: Callable[[Router, Iterable[Expert], Gate], Experts]
    recurrence: Callable[[DeltaHeads, torch.device, int], Recurrence]
    adapters: Callable[[int, int, torch.device], AdapterBatch]  # from seats and the most tokens
    rope_store: RopeStore
    add_normed: Callable[[Tensor, Tensor, Tensor | None, Tensor, float, float], None]
    soft_cap: Callable[[Tensor, float], None]
    mask: Callable[[Tensor, Tensor, Tensor], None]
    pick: Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]
    pick_in_nucleus: Callable[[Tensor, Tensor, Tensor | None, Tensor, Tensor], Tensor]
    nucleus_floors: Callable[[Tensor, Tensor], Tensor]
    move_rows: MoveRows
    name: str  # of what runs the last eight
    gpu_attention: bool = False  # and with it CUDA graphs; otherwise attention is torch's
    warning: str | None = None  # why a GPU is not on its fast path

    def stacked(
        self, matrices: Sequence[Tensor | Quantized], biases: Sequence[Tensor | None]
    ) -> Linear:
        """A layer with the matrices' outputs side by side. Either all have a bias or none has."""
        present = [each for each in biases if each is not None]
        bias = None if biases[0] is None else torch.cat(present)
        dense = [each for each in matrices if isinstance(each, Tensor)]
        quantized = [each for each in matrices if isinstance(each, Quantized)]
        if not quantized:
            weight = torch.cat(dense) if len(dense) > 1 else dense[0]
            return self.linear(weight, bias)
        whole = None if dense else stack(quantized)
        if whole is not None and whole.rounding:
            return self.rounded_linear(whole, bias)
        if whole is not None:
            return self.quantized_linear(whole, bias)
        pairs = zip(matrices, biases, strict=True)
        return Joined([self.stacked([matrix], [own_bias]) for matrix, own_bias in pairs])


TORCH_KERNELS = Kernels(
    linear=Linear,
    quantized_linear=QuantizedLinear,
    rounded_linear=RoundedLinear,
    experts=PlainExperts,
    recurrence=PlainRecurrence,
    adapters=PlainAdapters,
    rope_store=reference.rope_store,
    add_normed=reference.add_normed,
    soft_cap=reference.soft_cap,
    mask=reference.mask,
    pick=reference.pick,
    pick_in_nucleus=reference.pick_in_nucleus,
    nucleus_floors=reference.nucleus_floors,
    move_rows=reference.move_rows,
    name="torch",
)


def choose_kernels(
    heads: Heads,
    dtype: torch.dtype,
    device: torch.device,
    fuse_linear: bool,
    may_round: bool = False,
) -> Kernels:
    """The fastest kernels that can run such a model on the device.

    ``may_round`` lets a CPU's quantised products be less exact than ``dtype``.
    """
    if device.type == "cpu":
        return _cpu_kernels(dtype, may_round)
    if find_spec("triton") is None:
        return replace(TORCH_KERNELS, warning=_slow_path("Triton is not installed"))
    return _triton_kernels(heads, dtype, device, fuse_linear)


def _cpu_kernels(dtype: torch.dtype, may_round: bool) -> Kernels:
    quantized_linear = partial(cpu_quantized_linear, dtype=dtype, may_round=may_round)
    return replace(
        TORCH_KERNELS,
        linear=OneDnnLinear if has_onednn(dtype) else Linear,
        quantized_linear=quantized_linear,
        experts=partial(PlainExperts, quantized_linear=quantized_linear),
    )


def _triton_kernels(
    heads: Heads, dtype: torch.dtype, device: torch.device, fuse_linear: bool
) -> Kernels:
    # These import Triton, which may not be installed.
    from .activation import soft_cap
    from .adapters.fused import FusedAdapters
    from .experts.fused import FusedExperts
    from .launch import early_launch
    from .linear.fused import CublasLinear, FusedLinear
    from .linear.fused_quantized import FusedQuantizedLinear
    from .linear.fused_rounded import FusedRoundedLinear
    from .norm import add_normed
    from .nucleus import nucleus_floors
    from .recurrent.fused import FusedRecurrence
    from .rope import rope_store
    from .rows import move_rows
    from .sampling import mask, pick, pick_in_nucleus

    kernels = Kernels(
        linear=CublasLinear,
        quantized_linear=QuantizedLinear,
        rounded_linear=RoundedLinear,
        experts=PlainExperts,
        recurrence=PlainRecurrence,
        adapters=PlainAdapters,
        rope_store=rope_store,
        add_normed=add_normed,
        soft_cap=soft_cap,
        mask=mask,
        pick=pick,
        pick_in_nucleus=pick_in_nucleus,
        nucleus_floors=nucleus_floors,
        move_rows=move_rows,
        name="Triton",
    )
    obstacle = _attention_obstacle(heads, dtype, device)
    if obstacle:
        return replace(kernels, warning=_slow_path(obstacle))

    # The fused layer's gain comes from starting early.
    fuses = fuse_linear and early_launch(device)["EARLY"]
    return replace(
        kernels,
        linear=FusedLinear if fuses else CublasLinear,
        quantized_linear=partial(FusedQuantizedLinear, fuses=fuses),
        rounded_linear=partial(FusedRoundedLinear, fuses=fuses),
        experts=FusedExperts,
        recurrence=FusedRecurrence,
        adapters=FusedAdapters,
        gpu_attention=True,
    )


def _attention_obstacle(heads: Heads, dtype: torch.dtype, device: torch.device) -> str | None:
    """Why the GPU's attention kernels cannot run this model, or None if they can."""
    if dtype == torch.float32:
        return "The dtype is float32 (use bfloat16 or float16)"
    largest_head = 512 if torch.cuda.get_device_capability(device) >= AMPERE else 128
    if heads.size > largest_head:
        return f"The head size is over {largest_head}"
    if heads.size > 256 and heads.per_kv > 16:  # One token would overfill a tile.
        return "The head size is over 256, with over 16 query heads to a KV head"
    return None


def _slow_path(cause: str) -> str:
    return (
        f"{cause}. Attention runs in plain torch, without CUDA graphs, "
        "which is several times slower."
    )
