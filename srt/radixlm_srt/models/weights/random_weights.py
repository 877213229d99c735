"""Random weights, for timing a model's shape."""

import torch
from torch import Tensor

from radixlm_kernels.linear.quantized import WHOLE_ROW, Quantized

from ...checkpoint.quantization import Quantization
from .base import Cut, divide_up
from .formats import check_width, cuts_evenly, round_to_fp8

LARGEST = 1e-3


class RandomWeights:
    """`Weights` that are never zeros, which a GPU multiplies faster than real data."""

    def __init__(
        self, scheme: Quantization | None, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.device = device
        self._scheme = scheme
        self._dtype = dtype
        self._generator = torch.Generator(device).manual_seed(0)

    def has(self, matrix: str) -> bool:
        return False

    def tensor(self, name: str, shape: tuple[int, ...], cut: tuple[slice, ...] = ()) -> Tensor:
        tensor = torch.empty(_cut_shape(shape, cut), dtype=self._dtype, device=self.device)
        return tensor.uniform_(-LARGEST, LARGEST, generator=self._generator)

    def matrix(
        self, name: str, shape: tuple[int, int], cut: Cut, in_layer: bool
    ) -> Tensor | Quantized:
        if not in_layer or not self._scheme:
            return self.tensor(name, shape, cut)
        if self._scheme.floating:
            return round_to_fp8(name, self.tensor(name, shape, cut))
        outputs, inputs = _cut_shape(shape, cut)
        return self._integers(name, outputs, inputs, self._scheme)

    def can_cut(self, name: str, inputs: int, width: int) -> bool:
        return not self._scheme or cuts_evenly(self._scheme, inputs, width)

    def _integers(self, name: str, outputs: int, inputs: int, scheme: Quantization) -> Quantized:
        check_width(name, inputs, scheme.bits)
        group = scheme.group or WHOLE_ROW
        middle = 2 ** (scheme.bits - 1)
        scales = self.tensor(name, (outputs, divide_up(inputs, group))) / middle
        zeros = torch.full_like(scales, middle, dtype=torch.uint8)
        row_bytes = inputs * scheme.bits // 8
        data = torch.empty(outputs, row_bytes, dtype=torch.uint8, device=self.device)
        words = data.random_(generator=self._generator).view(torch.int32)
        return Quantized(words, scales, zeros, scheme.bits, group)


def _cut_shape(shape: tuple[int, ...], cut: tuple[slice, ...]) -> torch.Size:
    return torch.empty(shape, device="meta")[tuple(cut)].shape
