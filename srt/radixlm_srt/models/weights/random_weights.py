"""Random weights, for timing a model's shape."""

import torch
from torch import Tensor

from radixlm_kernels.arrays import ceil_div
from radixlm_kernels.experts.interface import MXFP4_GROUP, Expert, Matrix, Mxfp4
from radixlm_kernels.linear.quantized import WHOLE_ROW, Quantized, Rounding

from ...checkpoint.quantization import NVFP4_GROUP, Quantization
from ..specs.experts import ExpertsSpec
from .base import Cut
from .formats import check_width, cuts_evenly, round_to_fp8

LARGEST = 1e-3
MXFP4_SCALE = 127 - 13  # the power of two that brings the largest 4-bit float, 6, under LARGEST
# Random biases would add up to more than a token's embedding, and random scalars would shrink it to
# nothing. Either way every token would take the same experts, which is far too quick.
NEUTRAL = {"bias": 0.0, "layer_scalar": 1.0}


class RandomWeights:
    """`Weights` whose matrices are never zeros, which a GPU multiplies faster than real data."""

    def __init__(
        self,
        scheme: Quantization | None,
        dtype: torch.dtype,
        device: torch.device,
        rounds_inputs: bool,
    ) -> None:
        self.device = device
        self._scheme = scheme
        self._rounds_inputs = rounds_inputs
        self.dtype = dtype
        self._generator = torch.Generator(device).manual_seed(0)

    def has(self, matrix: str) -> bool:
        return False

    def tensor(self, name: str, shape: tuple[int, ...], cut: tuple[slice, ...] = ()) -> Tensor:
        tensor = torch.empty(_cut_shape(shape, cut), dtype=self.dtype, device=self.device)
        _, _, kind = name.rpartition(".")
        if kind in NEUTRAL:
            return tensor.fill_(NEUTRAL[kind])
        return tensor.uniform_(-LARGEST, LARGEST, generator=self._generator)

    def exact(self, name: str, shape: tuple[int, ...], cut: tuple[slice, ...] = ()) -> Tensor:
        return self.tensor(name, shape, cut).float()

    def matrix(
        self, name: str, shape: tuple[int, int], cut: Cut, in_layer: bool
    ) -> Tensor | Quantized:
        if not in_layer or not self._scheme or self._scheme.only_experts:
            return self.tensor(name, shape, cut)
        if self._scheme.is_fp8:
            return round_to_fp8(name, self.tensor(name, shape, cut))
        outputs, inputs = _cut_shape(shape, cut)
        matrix = self._integers(name, outputs, inputs, self._scheme)
        return _as_float4s(matrix) if self._scheme.floating else matrix

    def rounding(self, matrix: str) -> Rounding | None:
        if not self._scheme or not self._rounds_inputs:
            return None
        if self._scheme.fixed_input_scales:
            return Rounding(scale=LARGEST)
        return Rounding(group=self._scheme.input_group or WHOLE_ROW)

    def kv_scales(self, attention: str, heads: int) -> Tensor | None:
        return None

    def expert(self, name: str, spec: ExpertsSpec, index: int, units: slice) -> Expert:
        width = units.stop - units.start
        shapes = [(width, spec.hidden), (width, spec.hidden), (spec.hidden, width)]
        gate, up, down = (self._expert_matrix(name, shape) for shape in shapes)
        if not spec.bias:
            return Expert(gate, up, down)
        biases = (self.tensor(f"{name}.bias", (outputs,)) for outputs, _ in shapes)
        return Expert(gate, up, down, *biases)

    def can_cut(self, name: str, inputs: int, width: int) -> bool:
        scheme = self._scheme
        return not scheme or scheme.only_experts or cuts_evenly(scheme, inputs, width)

    def _expert_matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        if not self._scheme or self._scheme.method != "mxfp4":
            return self.matrix(name, shape, Cut(), in_layer=True)
        outputs, inputs = shape
        check_width(name, inputs, bits=4)
        groups = (outputs, inputs // MXFP4_GROUP)
        blocks = torch.empty(*groups, MXFP4_GROUP // 2, dtype=torch.uint8, device=self.device)
        scales = blocks.new_full(groups, MXFP4_SCALE)
        return Mxfp4(blocks.random_(generator=self._generator), scales)

    def _integers(self, name: str, outputs: int, inputs: int, scheme: Quantization) -> Quantized:
        check_width(name, inputs, scheme.bits)
        group = scheme.group or WHOLE_ROW
        middle = 2 ** (scheme.bits - 1)
        scales = self.tensor(name, (outputs, ceil_div(inputs, group))) / middle
        zeros = torch.full_like(scales, middle, dtype=torch.uint8)
        row_bytes = inputs * scheme.bits // 8
        data = torch.empty(outputs, row_bytes, dtype=torch.uint8, device=self.device)
        words = data.random_(generator=self._generator).view(torch.int32)
        return Quantized(words, scales, zeros, scheme.bits, group)


def _as_float4s(matrix: Quantized) -> Quantized:
    """The same random bits, with scales of the size that the format stores."""
    dtype = torch.float8_e4m3fn if matrix.group == NVFP4_GROUP else torch.bfloat16
    scales = torch.ones_like(matrix.scales).to(dtype)
    factors = matrix.scales[:, 0].float()
    return matrix._replace(scales=scales, zeros=None, factors=factors)


def _cut_shape(shape: tuple[int, ...], cut: tuple[slice, ...]) -> torch.Size:
    return torch.empty(shape, device="meta")[tuple(cut)].shape
