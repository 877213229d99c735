"""The one layout that every quantised format is loaded into, and its product in plain torch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .plain import Linear

FP8_MAX = 448.0
WHOLE_ROW = 2**30  # as a group's size
WEIGHTS_AT_ONCE = 2**20  # so that torch's temporaries stay in a CPU's cache


class Quantized(NamedTuple):
    """``weight[n, k] = (field[n, k] - zeros[n, k // group]) * scales[n, k // group]``, kept in ``words``.

    Four words make a unit. Field j of its word c, from the low bits up, is the unit's column 4j + c, so that
    one shift of a thread's four words gives it four neighbouring columns.
    """

    words: Tensor  # int32
    scales: Tensor
    zeros: Tensor | None  # uint8. With none, a field is a float8 (e4m3).
    bits: int
    group: int
    order: Tensor | None = None  # column k multiplies input order[k]

    @property
    def inputs(self) -> int:
        return self.words.shape[1] * 32 // self.bits

    @property
    def kind(self) -> str:
        return "fp8" if self.zeros is None else f"int{self.bits}"


def unit_columns(bits: int) -> int:
    """A row's length, and a group's, must be a multiple of this."""
    return 128 // bits


def pack(fields: Tensor, bits: int) -> Tensor:
    """From ``fields[n, k]`` in uint8."""
    grid = fields.unflatten(1, (-1, 32 // bits, 4)).transpose(2, 3)
    if bits == 4:
        grid = grid[..., 0::2] | grid[..., 1::2] << 4
    words: Tensor = grid.contiguous().view(torch.int32)
    return words.flatten(1)


def to_fp8(weight: Tensor) -> Quantized:
    """With a scale for each row."""
    scales = weight.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / FP8_MAX
    fields = (weight / scales).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return Quantized(pack(fields.view(torch.uint8), 8), scales, None, 8, WHOLE_ROW)


def stack(parts: Sequence[Quantized]) -> Quantized | None:
    """One matrix of all their rows, or None if they differ in kind, groups or order."""
    first = parts[0]
    for part in parts[1:]:
        orders = [None if each.order is None else each.order.tolist() for each in (first, part)]
        if (part.kind, part.group, orders[1]) != (first.kind, first.group, orders[0]):
            return None
    words, scales = torch.cat([part.words for part in parts]), torch.cat([part.scales for part in parts])
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return first._replace(words=words, scales=scales, zeros=torch.cat(zeros) if zeros else None)


class QuantizedLinear(Linear):
    """Widens some rows at a time, for each call. That saves memory, not time."""

    def __init__(self, matrix: Quantized, bias: Tensor | None) -> None:
        self.matrix, self.bias, self.name = matrix, bias, f"{matrix.kind} weights, widened by torch for each step"

    def _multiply(self, x: Tensor) -> Tensor:
        matrix, rows = self.matrix, max(WEIGHTS_AT_ONCE // self.matrix.inputs, 1)
        wide = (x if matrix.order is None else x[:, matrix.order]).float()
        # The inputs are put in the order of the bytes, which costs less than the reverse: low nibbles, then high.
        inputs = wide.view(len(x), -1, 4, 8 // matrix.bits, 4).permute(3, 0, 1, 4, 2).flatten(2)
        parts = [self._multiply_rows(inputs, slice(at, at + rows)) for at in range(0, len(matrix.words), rows)]
        product = torch.cat(parts, 1)
        return (product if self.bias is None else product + self.bias).to(x.dtype)

    def _multiply_rows(self, inputs: Tensor, rows: slice) -> Tensor:
        words, scales, zeros, bits, group, _ = self.matrix
        data, groups = words[rows].view(torch.uint8), scales.shape[1]
        if groups > 1 and (short := groups * group * bits // 8 - data.shape[1]):
            data, inputs = F.pad(data, (0, short)), F.pad(inputs, (0, short))
        data, scales = data.view(len(data), groups, -1), scales[rows, :, None].float()
        if zeros is None:
            # A float8's bits, moved to where a float16 has them. torch's own conversion is far slower.
            halves = data.view(torch.int8).short().mul_(128).bitwise_and_(~0x4000).view(torch.float16)
            planes = [halves.float().mul_(scales * 256)]
        else:
            fields = [data & 15, data >> 4] if bits == 4 else [data]
            planes = [each.float().sub_(zeros[rows, :, None].float()).mul_(scales) for each in fields]
        return torch.stack([F.linear(x, plane.flatten(1)) for x, plane in zip(inputs, planes, strict=True)]).sum(0)
