"""A matrix on a GPU, laid out as the tensor cores read it. `widening` has the kernels' side.

A line is one output's weights, and a strip is 16 lines. A strip is stored whole, a chunk of columns
after another.

A chunk of plain floats is [line, 64 columns]. A quantised chunk is four words for each of a warp's
32 threads, which hold just the weights that the thread gives to the tensor cores:

    word 2 * h + r of thread 4 * g + q     is in line 8 * r + g, and in half h of the chunk
    field p of that word's low 16 bits     is column 8 * p + 2 * q of that half
    field p of its high 16 bits            is the next column

So a word has one scale, or two in NVFP4, and one mask takes two neighbouring weights from it.
"""

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from ..arrays import ceil_div
from .quantized import Quantized, pad, unpack

STRIP_LINES = 16
FLOAT_CHUNK = 64  # columns
NVFP4_GROUP = 16
LINES_AT_ONCE = 1024  # are laid out, so that the temporaries stay small

# Kernels read an integer as so many of these, which its scale makes up for. So with inputs in
# float16, a scale must be under 128.
INTEGER_UNIT = 2.0**-9

# In 4-bit floats, the bits of a word that hold each field of its low 16, from the mantissa to the
# sign. Those of the high 16 are 16 further round. So placed, all eight widen in 12 instructions.
FLOAT4_PLACES = ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (3, 4, 0, 1))


class Layout(NamedTuple):
    kind: str  # "float", "fp8", "int4", "int8", "mxfp4" or "nvfp4"
    bits: int  # of a weight
    outputs: int
    inputs: int
    group: int  # how many columns share a scale

    @classmethod
    def of(cls, matrix: Quantized) -> "Layout":
        kind = matrix.kind
        if kind == "fp4":
            kind = "nvfp4" if matrix.group == NVFP4_GROUP else "mxfp4"
        group = min(matrix.group, matrix.inputs)
        return cls(kind, matrix.bits, len(matrix.words), matrix.inputs, group)

    @property
    def chunk(self) -> int:
        """How many columns a chunk holds."""
        return FLOAT_CHUNK if self.kind == "float" else 256 // self.bits


class Strips(NamedTuple):
    """`_pack_scales` says what `scales` holds."""

    layout: Layout
    weights: Tensor
    scales: Tensor | None
    line_scales: Tensor | None  # float32. They multiply the products.
    bias: Tensor | None  # by line
    order: Tensor | None  # Column k multiplies input order[k].


class Lines(NamedTuple):
    """A matrix with an element for each weight. Each tensor has a row for each line."""

    fields: Tensor
    scales: Tensor | None = None  # In MXFP4, a byte of exponent each.
    zeros: Tensor | None = None
    factors: Tensor | None = None
    bias: Tensor | None = None

    @classmethod
    def of(cls, matrix: Quantized, some: slice = slice(None)) -> "Lines":
        scales = matrix.scales[some]
        if Layout.of(matrix).kind == "mxfp4":
            scales = (scales.view(torch.int16) >> 7).byte()
        return cls(
            fields=unpack(matrix.words[some], matrix.bits),
            scales=scales,
            zeros=None if matrix.zeros is None else matrix.zeros[some],
            factors=None if matrix.factors is None else matrix.factors[some],
        )


def to_strips(matrix: Quantized, bias: Tensor | None) -> Strips:
    """Lay out a matrix of any size, some lines at a time."""
    layout = Layout.of(matrix)
    strips = ceil_div(layout.outputs, STRIP_LINES)
    wholes: list[Tensor | None] = []
    for first in range(0, layout.outputs, LINES_AT_ONCE):
        lines = Lines.of(matrix, slice(first, first + LINES_AT_ONCE))
        some = pack_lines(layout, lines, order=None)
        line_scales = None if some.line_scales is None else some.line_scales.view(-1, STRIP_LINES)
        parts = (some.weights, some.scales, line_scales)
        if not wholes:
            wholes = [None if t is None else t.new_empty(strips, *t.shape[1:]) for t in parts]
        for whole, part in zip(wholes, parts, strict=True):
            if whole is not None and part is not None:
                whole.narrow(0, first // STRIP_LINES, len(part)).copy_(part)
    weights, scales, line_scales = wholes
    assert weights is not None
    return Strips(layout, weights, scales, line_scales, bias, matrix.order)


def pack_lines(layout: Layout, lines: Lines, order: Tensor | None) -> Strips:
    """Lay out lines, with zeros up to whole strips and chunks. Tensors may be strided views."""
    lines = Lines._make(None if part is None else pad(part, 0, STRIP_LINES) for part in lines)
    fields = pad(lines.fields, 1, layout.chunk)
    strips = len(fields) // STRIP_LINES
    if lines.scales is None:
        chunks = fields.reshape(strips, STRIP_LINES, -1, layout.chunk).transpose(1, 2)
        return Strips(layout, chunks, None, None, lines.bias, order)

    # In the letters above: [strip, r, g, chunk, h, p, q, low or high].
    fields = fields.reshape(strips, 2, 8, -1, 2, 16 // layout.bits, 4, 2)
    fields = fields.permute(0, 3, 2, 6, 4, 1, 7, 5)
    if layout.kind in ("mxfp4", "nvfp4"):
        words = _scatter_float4s(fields).flatten(1)
    else:
        data = fields[..., 0::2] | fields[..., 1::2] << 4 if layout.bits == 4 else fields
        words = data.reshape(strips, -1).view(torch.int32)
    scales, line_scales = _pack_scales(layout, lines.scales, lines.zeros)
    if line_scales is not None and lines.factors is not None:
        line_scales = line_scales * lines.factors
    return Strips(layout, words, scales, line_scales, lines.bias, order)


def _scatter_float4s(fields: Tensor) -> Tensor:
    """The words that hold ``fields[..., low or high, p]``."""
    words = torch.zeros_like(fields[..., 0, 0], dtype=torch.int32)
    for half, field in product(range(2), range(4)):
        values = fields[..., half, field].int()
        for bit, place in enumerate(FLOAT4_PLACES[field]):
            words |= (values >> bit & 1) << (place + 16 * half) % 32
    return words


def _pack_scales(
    layout: Layout, scales: Tensor, zeros: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """A matrix's scales as words, and any factor that was taken out of each line's.

    In MXFP4 they are [strip, chunk, g], with an exponent for each of a thread's four words. In
    NVFP4 they are [strip, chunk, g, early or late], with a float8 for that half of each word. In
    the others they are [strip, group, g, r]: a float32, whose lowest byte is the zero point.

    A small float's bits, put where a bfloat16 has them, read far too small, and its scale makes up
    for that. It would overflow if the line's largest scale were not taken out.
    """
    strips = len(scales) // STRIP_LINES
    if layout.kind == "mxfp4":
        largest = scales.amax(1, keepdim=True).int()
        exponents = pad((scales - largest + 254).clamp(min=0).byte(), 1, 2)
        by_word = exponents.reshape(strips, 2, 8, -1, 2).permute(0, 3, 2, 4, 1)
        return by_word.reshape(strips, -1).view(torch.int32), torch.exp2(largest.flatten() - 128.0)
    if layout.kind == "nvfp4":
        float8s = pad(scales.view(torch.uint8), 1, 4)
        by_word = float8s.reshape(strips, 2, 8, -1, 2, 2).permute(0, 3, 2, 5, 4, 1)
        line_scales = torch.full((len(scales),), 2.0**8, device=scales.device)
        return by_word.reshape(strips, -1).view(torch.int32), line_scales

    scales = scales.float()
    if zeros is not None:
        return _by_strip(_top_bytes(scales / INTEGER_UNIT) | zeros), None
    line_scales = scales.abs().amax(1).clamp(min=1e-30)
    return _by_strip(_top_bytes(scales / line_scales[:, None] * 2.0**120)), line_scales


def _top_bytes(floats: Tensor) -> Tensor:
    """The bits of float32s, rounded so that their lowest byte is free."""
    return (floats.contiguous().view(torch.int32) + 128) & ~255


def _by_strip(words: Tensor) -> Tensor:
    """From [line, group] to [strip, group, g, r]."""
    return words.view(len(words) // STRIP_LINES, 2, 8, -1).permute(0, 3, 2, 1)
