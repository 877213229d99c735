"""Products with a quantised matrix on a CPU, by torch's own kernels.

Those kernels are fast for a few tokens only. They read the matrix in tiles, as
``[tile, input, output of the tile]``. For many tokens, the same tiles are widened a few at a time
and multiplied as floats, so the matrix is held once.
"""

import itertools
import math
import platform
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .plain import Linear, has_onednn
from .quantized import WEIGHTS_AT_ONCE, Quantized, QuantizedLinear

TILE = 128  # outputs. Matrices are padded to whole tiles.
LARGEST_INT4_GROUP = 256  # torch's kernel takes the powers of two from 32 to this
KNOWN_FIELDS = ("words", "scales", "zeros", "bits", "group", "order")


def cpu_quantized_linear(
    matrix: Quantized, bias: Tensor | None, dtype: torch.dtype, may_round: bool
) -> Linear:
    """The fastest layer for inputs of ``dtype``. Unless it may round, it computes in float32."""
    in_bfloat16 = may_round and dtype == torch.bfloat16 and has_onednn(dtype)
    widen_to = torch.bfloat16 if in_bfloat16 else torch.float32
    if not _is_known(matrix):
        return QuantizedLinear(matrix, bias)
    if matrix.kind == "int4":
        # torch vectorises this kernel for bfloat16 alone on x86, and for float32 too on Arm.
        on_arm = platform.machine() in ("aarch64", "arm64")
        if (on_arm or may_round) and _int4_layout():
            return Int4Linear(matrix, bias, widen_to, torch.float32 if on_arm else torch.bfloat16)
    if _has_bags(matrix.bits) and (matrix.kind != "fp8" or may_round):
        return BagLinear(matrix, bias, widen_to)
    return QuantizedLinear(matrix, bias)


class TiledLinear(Linear):
    """``weight = field * scale + offset``, with a scale and an offset for each output and group."""

    few_tokens: int  # the most for which the kernel beats widening

    def __init__(self, matrix: Quantized, bias: Tensor | None, widen_to: torch.dtype) -> None:
        self.bias = bias
        self._outputs = len(matrix.words)
        self._order = matrix.order
        self._widen_to = widen_to
        self.tiles: Tensor  # uint8, as [tile, input, byte]
        self._scales: Tensor  # [tile, group, output]
        self._offsets: Tensor | None  # likewise

    def _multiply(self, x: Tensor) -> Tensor:
        if self._order is not None:
            x = x.index_select(1, self._order)
        is_few = 0 < len(x) <= self.few_tokens
        product = self._by_kernel(x) if is_few else self._by_widening(x)
        if product.shape[1] > self._outputs:
            product = product[:, : self._outputs].contiguous()
        if self.bias is not None:
            product = product + self.bias
        return product.to(x.dtype)

    def _by_kernel(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _fields(self, tiles: Tensor) -> Tensor:
        """Those tiles' fields, in float32, as ``[tile, input, output]``."""
        raise NotImplementedError

    def _by_widening(self, x: Tensor) -> Tensor:
        x = x.to(self._widen_to)
        count, groups, width = self._scales.shape
        product = x.new_empty(len(x), count, width)
        tiles_at_once = max(WEIGHTS_AT_ONCE // (x.shape[1] * width), 1)
        for first in range(0, count, tiles_at_once):
            some = slice(first, first + tiles_at_once)
            weights = self._fields(self.tiles[some]).unflatten(1, (groups, -1))
            weights *= self._scales[some, :, None].float().contiguous()
            if self._offsets is not None:
                weights += self._offsets[some, :, None].float().contiguous()
            by_tile = weights.flatten(1, 2).to(x.dtype)
            product[:, some] = torch.bmm(x.expand(len(by_tile), -1, -1), by_tile).transpose(0, 1)
        return product.flatten(1)


class Int4Linear(TiledLinear):
    """torch's 4-bit product. Its inputs, scales and results are rounded to ``dtype``."""

    few_tokens = 32

    def __init__(
        self, matrix: Quantized, bias: Tensor | None, widen_to: torch.dtype, dtype: torch.dtype
    ) -> None:
        super().__init__(matrix, bias, widen_to)
        layout = _int4_layout()
        assert layout is not None
        self.name = f"int4 weights, by torch's kernel in {str(dtype).removeprefix('torch.')}"
        self._dtype = dtype
        self._interleaved = layout.interleaved
        self._group = math.gcd(matrix.group, matrix.inputs, LARGEST_INT4_GROUP)
        self._packed = torch.cat([_pack_int4(fields) for fields in _unpack_by_tile(matrix)])
        self.tiles = self._packed.view(-1, matrix.inputs, layout.width // 2)

        both = torch.stack(_scales_and_offsets(matrix, self._group), 2)
        self._scales_and_offsets = both.transpose(0, 1).to(dtype).contiguous()
        by_tile = self._scales_and_offsets.unflatten(1, (-1, layout.width)).transpose(0, 1)
        self._scales, self._offsets = by_tile.unbind(3)

    def _by_kernel(self, x: Tensor) -> Tensor:
        x = x.to(self._dtype).contiguous()
        multiply = torch._weight_int4pack_mm_for_cpu
        return multiply(x, self._packed, self._group, self._scales_and_offsets)

    def _fields(self, tiles: Tensor) -> Tensor:
        return _nibbles(tiles, self._interleaved).float().sub_(8)


class BagLinear(TiledLinear):
    """A product in float32, by torch's kernels for quantised embedding bags.

    A bag is a weighted sum of a table's lines. Here a line is one input's fields in one tile, its
    weight is that input, and a bag is one group. Each line ends in a factor and a shift of its own.

    No kernel reads FP8, so those weights are rounded to 8-bit integers, to which each line's factor
    and shift are fitted. That moves them about a fifth as far as their rounding to FP8 did.
    """

    few_tokens = 8

    def __init__(self, matrix: Quantized, bias: Tensor | None, widen_to: torch.dtype) -> None:
        super().__init__(matrix, bias, widen_to)
        self._bits = matrix.bits
        if matrix.kind == "fp8":
            self.name = "fp8 weights, rounded to int8 for torch's kernel in float32"
            self._group = matrix.inputs
            self.tiles, self._scales = _fp8_lines(matrix)
            self._offsets = None
        else:
            self.name = f"{matrix.kind} weights, by torch's kernel in float32"
            self._group = math.gcd(matrix.group, matrix.inputs)
            lines = [_lines(fields, matrix.bits) for fields in _unpack_by_tile(matrix)]
            self.tiles = torch.stack(lines)
            scales, offsets = _scales_and_offsets(matrix, self._group)
            self._scales = _by_tile(scales)
            self._offsets = _by_tile(offsets) if offsets.any() else None
        self._table = self.tiles.flatten(0, 1)
        self._lines = _line_numbers(len(self.tiles), matrix.inputs)
        self._sum_bags = _bag_kernel(matrix.bits)

    def _by_kernel(self, x: Tensor) -> Tensor:
        x = x.float()
        count, groups, _ = self._scales.shape
        # By tile, then by token, so that a tile is still in the cache for the next token.
        lines = self._lines.expand(-1, len(x), -1).flatten()
        weights = x.repeat(count, 1).view(-1)
        starts = torch.arange(0, len(lines), self._group, dtype=torch.int32)
        sums: Tensor = self._sum_bags(self._table, lines, starts, per_sample_weights=weights)
        by_group = sums.view(count, len(x), groups, TILE).mul_(self._scales.unsqueeze(1))
        product = by_group.sum(2) if groups > 1 else by_group.squeeze(2)
        if self._offsets is not None:
            product += x.unflatten(1, (groups, -1)).sum(2) @ self._offsets
        return product.transpose(0, 1).flatten(1)

    def _fields(self, tiles: Tensor) -> Tensor:
        if self._bits == 4:
            return _nibbles(tiles[..., : TILE // 2], interleaved=True).float().sub_(8)
        fields: Tensor = torch.ops.quantized.embedding_bag_byte_unpack(tiles)
        return fields


def _is_known(matrix: Quantized) -> bool:
    """Whether the matrix is of a kind above, and uses nothing that this file does not read."""
    others = (name for name in matrix._fields if name not in KNOWN_FIELDS)
    is_plain = all(getattr(matrix, name) is matrix._field_defaults[name] for name in others)
    return is_plain and matrix.kind in ("int4", "int8", "fp8")


def _unpack_by_tile(matrix: Quantized) -> Iterator[Tensor]:
    """Undo `pack`: each tile's fields, as ``[output, input]``."""
    for words in matrix.words.split(TILE):
        fields = words.contiguous().view(torch.uint8)
        if matrix.bits == 4:
            fields = _nibbles(fields, interleaved=True)
        by_word = fields.view(len(words), -1, 4, 32 // matrix.bits)  # [output, unit, word, field]
        yield _padded(by_word.transpose(2, 3).flatten(1))


def _padded(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, 0, 0, -len(rows) % TILE))


def _by_tile(rows: Tensor) -> Tensor:
    """From ``[output, group]`` to ``[tile, group, output]``."""
    return rows.unflatten(0, (-1, TILE)).transpose(1, 2).contiguous()


def _scales_and_offsets(matrix: Quantized, group: int) -> tuple[Tensor, Tensor]:
    """Both as ``[output, group]``, in groups that divide the matrix's own.

    The offsets are for fields that are centred on zero.
    """
    assert matrix.zeros is not None
    own_groups = torch.arange(0, matrix.inputs, group) // matrix.group
    scales = matrix.scales.float()[:, own_groups]
    offsets = (2 ** (matrix.bits - 1) - matrix.zeros[:, own_groups].float()) * scales
    return _padded(scales), _padded(offsets)


def _nibbles(data: Tensor, interleaved: bool) -> Tensor:
    """A byte for each nibble: low and high by turns, or else all of a line's low ones first."""
    if not interleaved:
        return torch.cat([data & 15, data >> 4], -1)
    pairs = data.short()
    return pairs.bitwise_or_(pairs * 16).bitwise_and_(0x0F0F).view(torch.uint8)


class Int4Layout(NamedTuple):
    width: int  # of a tile, in outputs
    interleaved: bool


def _pack_int4(fields: Tensor) -> Tensor:
    return torch._convert_weight_to_int4pack_for_cpu(fields.int(), 1)  # A CPU ignores the 1.


@cache
def _int4_layout() -> Int4Layout | None:
    """How torch packs 4-bit fields, which depends on the processor. None if in no known way."""
    generator = torch.Generator().manual_seed(0)
    fields = torch.randint(16, (TILE, 32), dtype=torch.uint8, generator=generator)
    packed = _pack_int4(fields)
    for width, interleaved in itertools.product((16, 32, 64), (False, True)):
        tiles = _nibbles(packed.view(-1, 32, width // 2), interleaved)
        if torch.equal(tiles.transpose(1, 2).flatten(0, 1), fields):
            return Int4Layout(width, interleaved)
    return None


def _lines(fields: Tensor, bits: int) -> Tensor:
    """One tile's lines, each with a factor of 1 and the shift that centres its fields on zero."""
    if bits == 4:
        fields = fields[0::2] | fields[1::2] << 4
    ending = torch.tensor([1, -(2 ** (bits - 1))], dtype=torch.half if bits == 4 else torch.float)
    return torch.cat([fields.T, ending.view(torch.uint8).expand(fields.shape[1], -1)], 1)


def _fp8_lines(matrix: Quantized) -> tuple[Tensor, Tensor]:
    """Lines of 8-bit integers, and a scale for each output.

    Outputs are first scaled to one size, so that a large one does not coarsen its neighbours.
    """
    own_groups = torch.arange(matrix.inputs) // matrix.group
    tiles = []
    sizes = []
    for fields, scales in zip(_unpack_by_tile(matrix), matrix.scales.split(TILE), strict=True):
        weights = fields.view(torch.float8_e4m3fn).float() * _padded(scales)[:, own_groups]
        size = weights.abs().mean(1, keepdim=True)
        alike = (weights / size).nan_to_num_(0)  # A NaN among the weights stays in their size.
        tiles.append(torch.ops.quantized.embedding_bag_byte_prepack(alike.T.contiguous()))
        sizes.append(size)
    return torch.stack(tiles), _by_tile(torch.cat(sizes))


@cache
def _line_numbers(tiles: int, inputs: int) -> Tensor:
    """As ``[tile, 1, input]``. Matrices of one shape share them."""
    return torch.arange(tiles * inputs, dtype=torch.int32).view(tiles, 1, inputs)


def _bag_kernel(bits: int) -> Callable[..., Tensor]:
    name = "embedding_bag_4bit_rowwise_offsets" if bits == 4 else "embedding_bag_byte_rowwise_offsets"
    kernel: Callable[..., Tensor] = getattr(torch.ops.quantized, name).default
    return kernel


@cache
def _has_bags(bits: int) -> bool:
    """Whether this build of torch has the kernel, and it reads lines as they are written here."""
    fields = (torch.arange(TILE * 2) % 15).byte().view(TILE, 2)
    weights = torch.tensor([1.0, 0.5])
    lines = torch.arange(2, dtype=torch.int32)
    try:
        sums = _bag_kernel(bits)(_lines(fields, bits), lines, lines[:1], per_sample_weights=weights)
    except (AttributeError, RuntimeError):
        return False
    return torch.equal(sums[0], (fields.float() - 2 ** (bits - 1)) @ weights)
