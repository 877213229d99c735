"""Picks the product for a quantised matrix on a CPU.

torch's fast kernels are private to it, and differ between builds and processors. So each is tried
against the plain product first, which serves wherever one is missing or disagrees.
"""

import platform
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

from .cpu_bags import BagLinear
from .cpu_int4 import Int4Linear, RoundingInt4Linear
from .cpu_tiles import TILE, TiledLinear
from .plain import Linear, has_onednn
from .quantized import Quantized, QuantizedLinear, pack, to_fp8

KNOWN_FIELDS = ("words", "scales", "zeros", "bits", "group", "order")
TRIAL_GROUP = 32
TRIAL_ERROR = 0.03  # of the product's norm. Rounding stays far under it, and a misreading far over.

MakeLayer = Callable[[Quantized, Tensor | None, torch.dtype], TiledLinear]


def cpu_quantized_linear(
    matrix: Quantized, bias: Tensor | None, dtype: torch.dtype, may_round: bool
) -> Linear:
    """The fastest layer for inputs of ``dtype``. Unless it may round, it computes in float32."""
    in_bfloat16 = may_round and dtype == torch.bfloat16 and has_onednn(dtype)
    widen_to = torch.bfloat16 if in_bfloat16 else torch.float32
    for make_layer in _candidates(matrix, may_round):
        if _works(make_layer, matrix.kind):
            return make_layer(matrix, bias, widen_to)
    return QuantizedLinear(matrix, bias)


def _candidates(matrix: Quantized, may_round: bool) -> Iterator[MakeLayer]:
    """The layers that read such a matrix exactly enough, the fastest first."""
    if not _has_only_known_fields(matrix):
        return
    if matrix.kind == "int4":
        # torch vectorises its 4-bit product for float32 on Arm, and for bfloat16 alone on x86.
        if platform.machine() in ("aarch64", "arm64"):
            yield Int4Linear
        elif may_round and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
            yield RoundingInt4Linear
    if matrix.kind in ("int4", "int8") or (matrix.kind == "fp8" and may_round):
        yield BagLinear


def _has_only_known_fields(matrix: Quantized) -> bool:
    """A field that the layers here do not read must not be dropped in silence."""
    others = (name for name in matrix._fields if name not in KNOWN_FIELDS)
    return all(getattr(matrix, name) is matrix._field_defaults[name] for name in others)


@cache
def _works(make_layer: MakeLayer, kind: str) -> bool:
    """Whether such a layer gives the plain product here, both by its kernel and by widening."""
    generator = torch.Generator().manual_seed(0)
    matrix = _trial_matrix(kind, generator)
    x = torch.randn(2, matrix.inputs, generator=generator)
    wanted = QuantizedLinear(matrix, None)(x)
    try:
        layer = make_layer(matrix, None, torch.float32)
        products = [layer.by_kernel(x), layer.by_widening(x)]
    except (AttributeError, RuntimeError):
        return False
    return all((product - wanted).norm() < TRIAL_ERROR * wanted.norm() for product in products)


def _trial_matrix(kind: str, generator: torch.Generator) -> Quantized:
    """Two tiles of two groups."""
    shape = (2 * TILE, 2 * TRIAL_GROUP)
    if kind == "fp8":
        return to_fp8(torch.randn(shape, generator=generator))
    bits = int(kind.removeprefix("int"))
    fields = torch.randint(2**bits, shape, dtype=torch.uint8, generator=generator)
    zeros = torch.randint(2**bits, (2 * TILE, 2), dtype=torch.uint8, generator=generator)
    scales = torch.rand(2 * TILE, 2, generator=generator)
    return Quantized(pack(fields, bits), scales, zeros, bits, TRIAL_GROUP)
