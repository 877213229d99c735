"""The one layout that every quantised format is loaded into, and its product in plain torch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .linear import Linear

FP8_MAX = 448.0
WHOLE_ROW = 2**30  # as a group's size
WEIGHTS_AT_ONCE = 2**22  # bounds torch's temporaries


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


def dequantize(matrix: Quantized, rows: slice = slice(None)) -> Tensor:
    """In float32, with the columns as they are stored."""
    grid = matrix.words[rows].view(torch.uint8).unflatten(1, (-1, 4, 4))
    if matrix.bits == 4:
        grid = torch.stack([grid & 15, grid >> 4], -1).flatten(3)
    fields = grid.transpose(2, 3).flatten(1)

    def spread(values: Tensor) -> Tensor:
        values = values[rows].float()
        return values if values.shape[1] == 1 else values.repeat_interleave(matrix.group, 1)[:, : matrix.inputs]

    values: Tensor = fields.view(torch.float8_e4m3fn).float() if matrix.zeros is None else fields - spread(matrix.zeros)
    return values.mul_(spread(matrix.scales))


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
        parts = [F.linear(wide, dequantize(matrix, slice(at, at + rows))) for at in range(0, len(matrix.words), rows)]
        product = torch.cat(parts, 1)
        return (product if self.bias is None else product + self.bias).to(x.dtype)
