"""The one layout that every quantised format is loaded into, and its product in plain torch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .plain import Linear

FP8_MAX = 448.0
WHOLE_ROW = 2**30  # as a group's size
FLOAT4_IN_FLOAT16 = -0x7200  # 0x8E00: the sign, two bits of exponent and one of mantissa
WIDEN_FROM = 705  # tokens, from which Triton's tiles are slower than widening the whole matrix
WEIGHTS_AT_ONCE = 2**20  # so that torch's temporaries stay in a CPU's cache


class Rounding(NamedTuple):
    """How a layer's inputs are rounded to float8."""

    group: int = WHOLE_ROW  # how many of a token's inputs share a scale, found from their largest
    scale: float = 0.0  # If set, it serves all inputs in place of those. It may clip some.


class Quantized(NamedTuple):
    """A matrix whose weights are fields of a few bits each, packed into ``words``.

    ``weight[n, k] = (field[n, k] - zeros[n, k // group]) * scales[n, k // group]``

    Float4s, which have no zeros, are multiplied by ``factors[n]`` too. Their scales are float8
    for groups of half a unit (NVFP4), or powers of two in bfloat16 for a whole one (MXFP4).

    Four words make a unit. Field j of its word c, from the low bits up, is the unit's column
    4j + c. A GPU lays the matrix out again, as `strips` says.
    """

    words: Tensor  # int32
    scales: Tensor
    zeros: Tensor | None  # uint8. With none, a field is a float8 (e4m3) or a float4 (e2m1).
    bits: int  # of a field
    group: int  # how many columns share a scale and a zero
    order: Tensor | None = None  # column k multiplies input order[k]
    factors: Tensor | None = None  # float32
    rounding: Rounding | None = None  # of the inputs, for float8 fields only

    @property
    def inputs(self) -> int:
        return self.words.shape[1] * 32 // self.bits

    @property
    def kind(self) -> str:
        return f"fp{self.bits}" if self.zeros is None else f"int{self.bits}"


def unit_columns(bits: int) -> int:
    """How many columns a unit holds. A matrix's rows and its groups must be whole units."""
    return 128 // bits


def pack(fields: Tensor, bits: int) -> Tensor:
    """The words that hold ``fields[n, k]``, which are uint8."""
    by_field = fields.unflatten(1, (-1, 32 // bits, 4))  # [n, unit, field, word]
    by_word = by_field.transpose(2, 3)
    if bits == 4:
        by_word = by_word[..., 0::2] | by_word[..., 1::2] << 4  # two fields to a byte
    words: Tensor = by_word.contiguous().view(torch.int32)
    return words.flatten(1)


def unpack(words: Tensor, bits: int) -> Tensor:
    """The fields that `pack` was given."""
    data = words.contiguous().view(torch.uint8)
    fields = nibbles(data) if bits == 4 else data
    by_word = fields.view(len(data), -1, 4, 32 // bits)  # [n, unit, word, field]
    return by_word.transpose(2, 3).flatten(1)


def nibbles(data: Tensor) -> Tensor:
    """Each byte's low half and its high half, along a new last side."""
    return torch.stack([data & 15, data >> 4], -1)


def pad(tensor: Tensor, dim: int, multiple: int) -> Tensor:
    """Add zeros at the end of one side, up to a multiple."""
    missing = -tensor.shape[dim] % multiple
    if not missing:
        return tensor
    later_sides = (0, 0) * (tensor.ndim - 1 - dim)
    return F.pad(tensor, (*later_sides, 0, missing))


def to_fp8(weight: Tensor) -> Quantized:
    """Quantise to float8, with a scale for each row."""
    scales = weight.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / FP8_MAX
    fields = (weight / scales).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    words = pack(fields.view(torch.uint8), bits=8)
    return Quantized(words, scales, zeros=None, bits=8, group=WHOLE_ROW)


def stack(parts: Sequence[Quantized]) -> Quantized | None:
    """One matrix of all their rows, or None if they differ in kind, groups or order."""
    first, *others = parts
    if not all(_same_layout(first, other) for other in others):
        return None
    zeros = [part.zeros for part in parts if part.zeros is not None]
    factors = [part.factors for part in parts if part.factors is not None]
    # The parts have the same inputs, so fixed scales seldom differ. The largest clips the least.
    roundings = [part.rounding for part in parts if part.rounding is not None]
    return first._replace(
        words=torch.cat([part.words for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        zeros=torch.cat(zeros) if zeros else None,
        factors=torch.cat(factors) if factors else None,
        rounding=max(roundings, default=None),
    )


def _same_layout(first: Quantized, second: Quantized) -> bool:
    if first.kind != second.kind or first.group != second.group:
        return False
    if first.order is None or second.order is None:
        return first.order is second.order
    return first.order.tolist() == second.order.tolist()


def _halves_apart(by_byte: Tensor) -> Tensor:
    """Bring together the bytes of each unit's first half, which are its words' first two."""
    grid: Tensor = by_byte.unflatten(-1, (-1, 4, 2, 2))  # [unit, word, half, byte of half]
    return grid.transpose(-3, -2).flatten(-4)


class QuantizedLinear(Linear):
    """Widens some of the matrix's rows at a time, for each call. That saves memory, not time.

    It works in planes. A plane is one field of every byte: with 4 bits there are two, the low
    nibbles and the high, and with 8 bits one.
    """

    def __init__(self, matrix: Quantized, bias: Tensor | None) -> None:
        self.matrix = matrix
        self.bias = bias
        self.name = f"{matrix.kind} weights, widened by torch for each step"
        self._has_half_units = matrix.group < unit_columns(matrix.bits)

    def _multiply(self, x: Tensor) -> Tensor:
        inputs = self._input_planes(x)
        rows_at_once = max(WEIGHTS_AT_ONCE // self.matrix.inputs, 1)
        parts = [
            self._multiply_rows(inputs, slice(first, first + rows_at_once))
            for first in range(0, len(self.matrix.words), rows_at_once)
        ]
        product = torch.cat(parts, 1)
        if self.bias is not None:
            product = product + self.bias
        return product.to(x.dtype)

    def _input_planes(self, x: Tensor) -> Tensor:
        """The inputs as ``[plane, token, byte]``: cheaper than putting the weights in order."""
        if self.matrix.order is not None:
            x = x[:, self.matrix.order]
        planes = 8 // self.matrix.bits
        grid = x.float().view(len(x), -1, 4, planes, 4)  # [token, unit, byte of word, plane, word]
        by_byte = grid.permute(3, 0, 1, 4, 2).flatten(2)
        return _halves_apart(by_byte) if self._has_half_units else by_byte

    def _multiply_rows(self, inputs: Tensor, rows: slice) -> Tensor:
        matrix = self.matrix
        data = matrix.words[rows].view(torch.uint8)
        groups = matrix.scales.shape[1]
        missing_bytes = groups * matrix.group * matrix.bits // 8 - data.shape[1]
        if groups > 1 and missing_bytes:  # The last group is short.
            data = F.pad(data, (0, missing_bytes))
            inputs = F.pad(inputs, (0, missing_bytes))
        if self._has_half_units:
            data = _halves_apart(data)
        weights = self._weight_planes(data.view(len(data), groups, -1), rows)
        pairs = zip(inputs, weights, strict=True)
        products = [F.linear(x, plane.flatten(1)) for x, plane in pairs]
        return torch.stack(products).sum(0)

    def _weight_planes(self, data: Tensor, rows: slice) -> list[Tensor]:
        """Widen those rows' bytes, ``data[row, group, byte]``, to float32."""
        matrix = self.matrix
        scales = matrix.scales[rows, :, None].float()
        if matrix.factors is not None:
            # A float4's bits, moved to where a float16 has them, read 2**14 times too small.
            scales = scales * (matrix.factors[rows, None, None] * 2**14)
            signed = data.view(torch.int8).short()
            halves = [signed << 12 >> 3, signed << 5]
            kept = [each.bitwise_and_(FLOAT4_IN_FLOAT16) for each in halves]
            return [each.view(torch.float16).float().mul_(scales) for each in kept]
        if matrix.zeros is None:
            # A float8's bits, moved to where a float16 has them, read 256 times too small.
            # torch's own conversion is far slower.
            moved = data.view(torch.int8).short().mul_(128).bitwise_and_(~0x4000)
            return [moved.view(torch.float16).float().mul_(scales * 256)]
        zeros = matrix.zeros[rows, :, None].float()
        planes = [data & 15, data >> 4] if matrix.bits == 4 else [data]
        return [fields.float().sub_(zeros).mul_(scales) for fields in planes]
