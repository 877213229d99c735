"""A quantised product in float32 on a CPU, by torch's kernels for quantised embedding bags.

A bag is a weighted sum of a table's lines. Here a line is one input's fields in one tile, its
weight is that input, and a bag is one group. Each line ends in a factor and a shift of its own.

torch's 8-bit matrix product is slower for one token, takes no groups or zero points, and on x86
is vectorised for bfloat16 alone.
"""

import math
from functools import cache

import torch
from torch import Tensor

from .cpu_tiles import TILE, TiledLinear, nibbles, padded, scales_and_offsets, unpack_by_tile
from .quantized import Quantized

KERNELS = {4: "embedding_bag_4bit_rowwise_offsets", 8: "embedding_bag_byte_rowwise_offsets"}
ENDING_DTYPES = {4: torch.float16, 8: torch.float32}  # of a line's factor and shift


class BagLinear(TiledLinear):
    """Integers are read exactly. No kernel reads FP8, so those weights are rounded to integers."""

    few_tokens = 16

    def __init__(self, matrix: Quantized, bias: Tensor | None, widen_to: torch.dtype) -> None:
        super().__init__(matrix, bias, widen_to)
        if matrix.kind == "fp8":
            self._load_fp8(matrix)
        else:
            self._load_integers(matrix)
        self._bits = matrix.bits
        if matrix.bits == 4:  # That kernel runs on one thread, and widening on all.
            self.few_tokens = max(self.few_tokens // torch.get_num_threads(), 1)
        self._table = self.tiles.flatten(0, 1)
        self._lines = _line_numbers(len(self.tiles), matrix.inputs)
        self._sum_bags = getattr(torch.ops.quantized, KERNELS[matrix.bits]).default

    def by_kernel(self, x: Tensor) -> Tensor:
        x = x.float()
        count, groups, _ = self._scales.shape
        # By tile, then by token, so that a tile is still in the cache for the next token.
        lines = self._lines.expand(-1, len(x), -1).flatten()
        weights = x.expand(count, -1, -1).contiguous().view(-1)
        starts = torch.arange(0, len(lines), x.shape[1] // groups, dtype=torch.int32)
        sums: Tensor = self._sum_bags(self._table, lines, starts, per_sample_weights=weights)
        by_group = sums.view(count, len(x), groups, TILE).mul_(self._scales.unsqueeze(1))
        product = by_group.sum(2) if groups > 1 else by_group.squeeze(2)
        if self._offsets is not None:
            product += x.unflatten(1, (groups, -1)).sum(2) @ self._offsets
        return product.transpose(0, 1).flatten(1)

    def _fields(self, tiles: Tensor) -> Tensor:
        if self._bits == 4:
            fields = nibbles(tiles[..., : TILE // 2], interleaved=True)
            return fields.sub_(8).view(torch.int8).float()
        widened: Tensor = torch.ops.quantized.embedding_bag_byte_unpack(tiles)
        return widened

    def _load_integers(self, matrix: Quantized) -> None:
        self.name = f"{matrix.kind} weights, by torch's bag kernel in float32"
        self.tiles = torch.stack([_lines(fields, matrix.bits) for fields in unpack_by_tile(matrix)])
        is_whole_row = matrix.group >= matrix.inputs
        group = matrix.inputs if is_whole_row else math.gcd(matrix.group, matrix.inputs)
        scales, offsets = scales_and_offsets(matrix, group)
        self._scales = _by_tile(scales)
        self._offsets = _by_tile(offsets) if offsets.any() else None

    def _load_fp8(self, matrix: Quantized) -> None:
        """Fit each line's factor and shift to its weights.

        Outputs are first scaled to one size, so that a large one does not coarsen its neighbours.
        """
        self.name = "fp8 weights, rounded to int8 for torch's bag kernel in float32"
        own_groups = torch.arange(matrix.inputs) // matrix.group
        tiles = []
        sizes = []
        for fields, scales in zip(unpack_by_tile(matrix), matrix.scales.split(TILE), strict=True):
            weights = fields.view(torch.float8_e4m3fn).float() * padded(scales)[:, own_groups]
            size = weights.abs().mean(1, keepdim=True)
            alike = (weights / size).nan_to_num_(0)  # A NaN among the weights stays in their size.
            tiles.append(torch.ops.quantized.embedding_bag_byte_prepack(alike.T.contiguous()))
            sizes.append(size)
        self.tiles = torch.stack(tiles)
        self._scales = _by_tile(torch.cat(sizes))
        self._offsets = None


def _lines(fields: Tensor, bits: int) -> Tensor:
    """One tile's lines, each with a factor of 1 and the shift that centres its fields on zero."""
    if bits == 4:
        fields = fields[0::2] | fields[1::2] << 4
    ending = torch.tensor([1, -(2 ** (bits - 1))], dtype=ENDING_DTYPES[bits])
    return torch.cat([fields.T, ending.view(torch.uint8).expand(fields.shape[1], -1)], 1)


def _by_tile(rows: Tensor) -> Tensor:
    """From ``[output, group]`` to ``[tile, group, output]``."""
    return rows.reshape(-1, TILE, rows.shape[1]).transpose(1, 2).contiguous()


@cache
def _line_numbers(tiles: int, inputs: int) -> Tensor:
    """As ``[tile, 1, input]``. Matrices of one shape share them."""
    return torch.arange(tiles * inputs, dtype=torch.int32).view(tiles, 1, inputs)
