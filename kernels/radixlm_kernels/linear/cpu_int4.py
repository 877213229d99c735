"""torch's own product with 4-bit weights on a CPU."""

import itertools
import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .cpu_tiles import TILE, TiledLinear, nibbles, scales_and_offsets, unpack_by_tile
from .quantized import Quantized

LARGEST_GROUP = 256  # The kernel takes the powers of two from 32 to this.


class Int4Linear(TiledLinear):
    """The kernel's inputs, scales and results are all of `kernel_dtype`."""

    name = "int4 weights, by torch's kernel in float32"
    kernel_dtype = torch.float32
    few_tokens = 48

    def __init__(self, matrix: Quantized, bias: Tensor | None, widen_to: torch.dtype) -> None:
        super().__init__(matrix, bias, widen_to)
        width, self._interleaved = _layout()
        self._packed = torch.cat([_pack(fields) for fields in unpack_by_tile(matrix)])
        self.tiles = self._packed.view(-1, matrix.inputs, width // 2)

        self._group = math.gcd(matrix.group, matrix.inputs, LARGEST_GROUP)
        pairs = torch.stack(scales_and_offsets(matrix, self._group), 2)
        self._pairs = pairs.transpose(0, 1).to(self.kernel_dtype).contiguous()  # [group, output, 2]
        by_tile = self._pairs.unflatten(1, (-1, width)).transpose(0, 1)
        self._scales, self._offsets = by_tile.unbind(3)

    def by_kernel(self, x: Tensor) -> Tensor:
        x = x.to(self.kernel_dtype).contiguous()
        return torch._weight_int4pack_mm_for_cpu(x, self._packed, self._group, self._pairs)

    def _fields(self, tiles: Tensor) -> Tensor:
        return nibbles(tiles, self._interleaved).sub_(8).view(torch.int8).float()


class RoundingInt4Linear(Int4Linear):
    name = "int4 weights, by torch's kernel, which rounds inputs and scales to bfloat16"
    kernel_dtype = torch.bfloat16


class Layout(NamedTuple):
    width: int  # of a tile, in outputs
    interleaved: bool


def _pack(fields: Tensor) -> Tensor:
    return torch._convert_weight_to_int4pack_for_cpu(fields.int(), 1)  # A CPU ignores the 1.


@cache
def _layout() -> Layout:
    """Find out how torch packs the fields, which depends on the processor."""
    generator = torch.Generator().manual_seed(0)
    inputs = 32
    fields = torch.randint(16, (TILE, inputs), dtype=torch.uint8, generator=generator)
    packed = _pack(fields)
    for width, interleaved in itertools.product((16, 32, 64), (False, True)):
        tiles = nibbles(packed.view(-1, inputs, width // 2), interleaved)
        if torch.equal(tiles.transpose(1, 2).flatten(0, 1), fields):
            return Layout(width, interleaved)
    raise RuntimeError("torch packs 4-bit weights in a way that is not known.")
