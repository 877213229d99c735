"""One matrix of every expert, laid out as the tensor cores read it.

A line is one output's weights, and a strip is 16 lines. A strip is stored whole, a chunk of columns
after another. In a gated stack, a strip has the gates of 8 units and then their other halves.

A chunk of plain floats is [line, 64 columns]. A quantised chunk is four words for each of a warp's
32 threads, which hold just the weights that the thread gives to the tensor cores:

    word 2 * h + r of thread 4 * g + q     is in line 8 * r + g, and in half h of the chunk
    field p of that word's low 16 bits     is column 8 * p + 2 * q of that half
    field p of its high 16 bits            is the next column

So a word has one scale, and one shift and one mask take two neighbouring weights from it.
"""

from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..linear.quantized import Quantized
from .interface import MXFP4_GROUP, Expert, Matrix, Mxfp4

STRIP_LINES = 16
FLOAT_CHUNK = 64  # columns

# In MXFP4, the bits of a word that hold each field of its low 16, from the mantissa to the sign.
# Those of the high 16 are 16 further round. So placed, all eight widen in twelve instructions.
FLOAT4_PLACES = ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (3, 4, 0, 1))


class Layout(NamedTuple):
    kind: str  # "float", "fp8", "int4", "int8" or "mxfp4"
    bits: int  # of a weight
    outputs: int
    inputs: int
    group: int  # how many columns share a scale

    @property
    def chunk(self) -> int:
        """How many columns a chunk holds."""
        return FLOAT_CHUNK if self.kind == "float" else 256 // self.bits


class Stack(NamedTuple):
    """Each tensor is indexed by expert first. `_pack_scales` says what `scales` holds."""

    layout: Layout
    weights: Tensor
    scales: Tensor | None
    line_scales: Tensor | None  # float32. They multiply the products.
    bias: Tensor | None  # by line
    order: Tensor | None  # Column k multiplies input order[k].


class _Lines(NamedTuple):
    """A matrix with an element for each weight. Each tensor has a row for each line."""

    fields: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    bias: Tensor | None


def stack_one(expert: Expert) -> tuple[Stack, Stack]:
    """An expert's gated matrix and its last one, each as a stack of one."""
    layout = _layout(expert.gate)
    order = _order(expert.gate)
    if _layout(expert.up) != layout or not _same(order, _order(expert.up)):
        raise ValueError("An expert's gate and up matrices differ in format or in act-order.")

    # The units are put in the order in which the last matrix reads them.
    unit_order = _order(expert.down)
    gates = _unpack(expert.gate, expert.gate_bias)
    ups = _unpack(expert.up, expert.up_bias)
    gated = _Lines._make(_interleave(*pair, unit_order) for pair in zip(gates, ups, strict=True))
    down = _unpack(expert.down, expert.down_bias)
    down = _Lines._make(None if part is None else _pad(part, 0, STRIP_LINES) for part in down)
    return _pack(layout, gated, order), _pack(_layout(expert.down), down, order=None)


def put(whole: Stack | None, one: Stack, index: int, count: int) -> Stack:
    """Copy a stack of one to its place among ``count``. The first makes room for all."""
    if whole is None:
        parts = [None if part is None else part.new_empty(count, *part.shape) for part in one[1:-1]]
        whole = Stack._make([one.layout, *parts, None])
    if one.layout != whole.layout or (one.bias is None) != (whole.bias is None):
        raise ValueError(f"Expert {index} differs from its layer's first in shape, format or bias.")
    if one.order is not None and whole.order is None:
        in_order = torch.arange(len(one.order), dtype=torch.int32, device=one.order.device)
        whole = whole._replace(order=in_order.repeat(count, 1))
    for target, part in zip(whole[1:], one[1:], strict=True):
        if target is not None and part is not None:
            target[index] = part
    return whole


def _layout(matrix: Matrix) -> Layout:
    if isinstance(matrix, Quantized):
        group = min(matrix.group, matrix.inputs)
        return Layout(matrix.kind, matrix.bits, len(matrix.words), matrix.inputs, group)
    if isinstance(matrix, Mxfp4):
        outputs, groups = matrix.scales.shape
        return Layout("mxfp4", 4, outputs, groups * MXFP4_GROUP, MXFP4_GROUP)
    outputs, inputs = matrix.shape
    return Layout("float", 8 * matrix.itemsize, outputs, inputs, group=inputs)


def _order(matrix: Matrix) -> Tensor | None:
    return matrix.order if isinstance(matrix, Quantized) else None


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return torch.equal(first, second)


def _unpack(matrix: Matrix, bias: Tensor | None) -> _Lines:
    if isinstance(matrix, Mxfp4):
        return _Lines(_nibbles(matrix.blocks).flatten(1), matrix.scales, None, bias)
    if isinstance(matrix, Quantized):
        data = matrix.words.contiguous().view(torch.uint8)
        fields = _nibbles(data) if matrix.bits == 4 else data
        by_word = fields.view(len(data), -1, 4, 32 // matrix.bits)  # [line, unit, word, field]
        return _Lines(by_word.transpose(2, 3).flatten(1), matrix.scales, matrix.zeros, bias)
    return _Lines(matrix, None, None, bias)


def _nibbles(data: Tensor) -> Tensor:
    return torch.stack([data & 15, data >> 4], -1)


def _interleave(gates: Tensor | None, ups: Tensor | None, order: Tensor | None) -> Tensor | None:
    """The rows of both, half a strip of each in turn."""
    if gates is None or ups is None:
        return None
    half = STRIP_LINES // 2
    ordered = [rows if order is None else rows[order] for rows in (gates, ups)]
    halves = [_pad(rows, 0, half).unflatten(0, (-1, half)) for rows in ordered]
    return torch.cat(halves, 1).flatten(0, 1)


def _pad(tensor: Tensor, dim: int, multiple: int) -> Tensor:
    """Add zeros at the end of one side, up to a multiple."""
    missing = -tensor.shape[dim] % multiple
    later_sides = (0, 0) * (tensor.ndim - 1 - dim)
    return F.pad(tensor, (*later_sides, 0, missing)) if missing else tensor


def _pack(layout: Layout, lines: _Lines, order: Tensor | None) -> Stack:
    fields = _pad(lines.fields, 1, layout.chunk)
    strips = len(fields) // STRIP_LINES
    if lines.scales is None:
        chunks = fields.reshape(strips, STRIP_LINES, -1, layout.chunk).transpose(1, 2)
        return Stack(layout, chunks, None, None, lines.bias, order)

    # In the letters above: [strip, r, g, chunk, h, p, q, low or high].
    fields = fields.reshape(strips, 2, 8, -1, 2, 16 // layout.bits, 4, 2)
    fields = fields.permute(0, 3, 2, 6, 4, 1, 7, 5)
    if layout.kind == "mxfp4":
        words = _scatter_float4s(fields).flatten(1)
    else:
        data = fields[..., 0::2] | fields[..., 1::2] << 4 if layout.bits == 4 else fields
        words = data.reshape(strips, -1).view(torch.int32)
    scales, line_scales = _pack_scales(layout, lines.scales, lines.zeros)
    return Stack(layout, words, scales, line_scales, lines.bias, order)


def _scatter_float4s(fields: Tensor) -> Tensor:
    """The words that hold ``fields[..., low or high, p]``."""
    words = torch.zeros_like(fields[..., 0, 0], dtype=torch.int32)
    for half, field in product(range(2), range(4)):
        nibbles = fields[..., half, field].int()
        for bit, place in enumerate(FLOAT4_PLACES[field]):
            words |= (nibbles >> bit & 1) << (place + 16 * half) % 32
    return words


def _pack_scales(
    layout: Layout, scales: Tensor, zeros: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """A matrix's scales as words, and any factor that was taken out of each line's.

    In MXFP4 they are [strip, chunk, g], with an exponent for each of a thread's four words. In the
    others they are [strip, group, g, r]: a float32, whose lowest byte is the zero point.

    A small float's bits, put where a bfloat16 has them, read far too small, and its scale makes up
    for that. It would overflow if the line's largest scale were not taken out.
    """
    strips = len(scales) // STRIP_LINES
    line_scales = None
    if layout.kind == "mxfp4":
        largest = scales.amax(1, keepdim=True).int()
        line_scales = torch.exp2(largest.flatten() - 128.0)
        exponents = _pad((scales - largest + 254).clamp(min=0).byte(), 1, 2)
        by_word = exponents.reshape(strips, 2, 8, -1, 2).permute(0, 3, 2, 4, 1)
        return by_word.reshape(strips, -1).view(torch.int32), line_scales

    scales = scales.float()
    if layout.kind == "fp8":
        line_scales = scales.abs().amax(1).clamp(min=1e-30)
        scales = scales / line_scales[:, None] * 2.0**120
    words = (scales.contiguous().view(torch.int32) + 128) & ~255
    if zeros is not None:
        words |= zeros
    return words.view(strips, 2, 8, -1).permute(0, 3, 2, 1), line_scales
