"""Reads a tile of `Strips` as [line, column]. `strips` has the layout, and its letters.

Each thread loads the words that hold its own operands, so the reshaping here moves no data.
Past ``last_strip``, a tile repeats that one.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ..arrays import ceil_div
from .strips import Layout

SIGNS = tl.constexpr(-0x7FFF8000)  # 0x80008000, of two 16-bit floats
FLOAT4_BITS = tl.constexpr(-0x7E3F7E40)  # 0x81C081C0: a sign and three bits, in two bfloat16s
FLOAT8_MAGNITUDES = tl.constexpr(0x07F007F0)
BOTH_HALVES = tl.constexpr(0x00010001)


@dataclass(frozen=True)
class Reading:
    """How a block reads a matrix: what the matrix is, and how much of it is a tile."""

    kind: str
    chunk: int  # columns
    group: int
    all_chunks: int  # of a strip
    all_groups: int  # of a line
    paired: str  # the 16-bit type in which weights are widened two at a time, or "" for float32
    strips: int
    chunks: int
    slices: int  # So many tiles that lie side by side are stacked, the first on top.
    up_strips: int  # If not 0, the second half of the tile's strips lies so far from the first.

    @classmethod
    def of(
        cls,
        layout: Layout,
        dtype: torch.dtype,
        lines: int,
        columns: int,
        slices: int = 1,
        up_strips: int = 0,
    ) -> "Reading":
        return cls(
            kind=layout.kind,
            chunk=layout.chunk,
            group=layout.group,
            all_chunks=ceil_div(layout.inputs, layout.chunk),
            all_groups=ceil_div(layout.inputs, layout.group),
            paired=paired_type(layout.kind, dtype),
            strips=lines // 16,
            chunks=columns // layout.chunk,
            slices=slices,
            up_strips=up_strips,
        )


def paired_type(kind: str, dtype: torch.dtype) -> str:
    """Small floats need a bfloat16's range, since their bits read far too small."""
    if dtype == torch.bfloat16:
        return "bf16"
    return "f16" if dtype == torch.float16 and kind in ("int4", "int8") else ""


@triton.jit
def float_tile(
    weights: tl.tensor,
    first_strip: tl.tensor,
    last_strip: tl.tensor,
    first_chunk: tl.tensor,
    READING: tl.constexpr,
) -> tl.tensor:
    all_chunks: tl.constexpr = READING.all_chunks
    lines = tl.arange(0, 16 * READING.strips)[:, None]
    columns = tl.arange(0, 64 * READING.chunks)[None, :]
    strips = tl.minimum(lines // 16, last_strip - first_strip)
    start = weights + (first_strip.to(tl.int64) * all_chunks + first_chunk) * 1024
    line_starts = strips * (all_chunks * 1024) + lines % 16 * 64
    cells = start + (line_starts + (columns // 64 * 1024 + columns % 64))
    return tl.load(cells, _is_inside(columns // 64, first_chunk, READING), 0)


@triton.jit
def load_tile(
    weights: tl.tensor,
    scales: tl.tensor,
    first_strip: tl.tensor,
    last_strip: tl.tensor,
    first_chunk: tl.tensor,
    READING: tl.constexpr,
) -> tl.tuple:
    """A quantised tile's words as [thread, 4], and the scale of each. `widen_tile` takes both."""
    threads = tl.arange(0, READING.chunks * READING.slices * READING.strips * 32)
    strips, chunks = _places(threads, last_strip - first_strip, READING)
    inside = _is_inside(chunks, first_chunk, READING)
    first_place = first_strip.to(tl.int64) * READING.all_chunks + first_chunk
    places = strips * READING.all_chunks + chunks
    word = tl.arange(0, 4)[None, :]
    first_words = places * 128 + threads % 32 * 4
    words = tl.load(weights + first_place * 128 + (first_words[:, None] + word), inside[:, None], 0)

    g = threads % 32 // 4
    if READING.kind == "mxfp4":
        exponents = tl.load(scales + first_place * 8 + (places * 8 + g), inside, 0)
        word_scales = (exponents[:, None] >> (8 * word)) & 255
    elif READING.kind == "nvfp4":
        cells = (places * 16 + g * 2)[:, None] + tl.arange(0, 2)[None, :]
        early, late = tl.load(scales + first_place * 16 + cells, inside[:, None], 0).split()
        word_scales = (early[:, None] >> (8 * word)) & 255 | (late[:, None] >> (8 * word)) << 8
    else:
        word_scales = _group_scales(scales, first_strip, last_strip, first_chunk, READING)
    return words, word_scales


@triton.jit
def _places(threads: tl.tensor, last: tl.tensor, READING: tl.constexpr) -> tl.tuple:
    """Each thread's strip and chunk, from the tile's first.

    Threads are numbered as [chunk, slice, strip, g, q].
    """
    own = threads // 32 % READING.strips
    if READING.up_strips:
        half: tl.constexpr = READING.strips // 2
        strips = tl.minimum(own % half, last) + own // half * READING.up_strips
    else:
        strips = tl.minimum(own, last)
    stacked = threads // (32 * READING.strips)
    return strips, stacked % READING.slices * READING.chunks + stacked // READING.slices


@triton.jit
def _is_inside(chunks: tl.tensor, first_chunk: tl.tensor, READING: tl.constexpr) -> tl.tensor:
    """If whole tiles fill a strip, the compiler can see that all are."""
    tile_chunks: tl.constexpr = READING.slices * READING.chunks
    has_rest: tl.constexpr = READING.all_chunks % tile_chunks != 0
    return chunks < (READING.all_chunks - first_chunk if has_rest else tile_chunks)


@triton.jit
def _group_scales(
    scales: tl.tensor,
    first_strip: tl.tensor,
    last_strip: tl.tensor,
    first_chunk: tl.tensor,
    READING: tl.constexpr,
) -> tl.tensor:
    """Each word's scale, where a word of them serves a line's group."""
    chunk_threads: tl.constexpr = READING.slices * READING.strips * 32
    has_groups: tl.constexpr = READING.all_groups > 1
    parts_tile: tl.constexpr = has_groups and READING.group % (READING.chunks * READING.chunk) != 0
    loaded_chunks: tl.constexpr = READING.chunks if parts_tile else 1
    threads = tl.arange(0, loaded_chunks * chunk_threads)
    strips, chunks = _places(threads, last_strip - first_strip, READING)
    inside = _is_inside(chunks, first_chunk, READING)[:, None]

    cells = scales + first_strip.to(tl.int64) * READING.all_groups * 16
    cells += (strips * READING.all_groups * 16 + threads % 32 // 4 * 2)[:, None]
    cells += tl.arange(0, 2)[None, :]
    columns = (first_chunk + chunks)[:, None] * READING.chunk
    early = tl.load(cells + columns // READING.group * 16, inside, 0)
    late = early
    if has_groups and READING.group % READING.chunk != 0:  # Its halves may be in different groups.
        groups = (columns + READING.chunk // 2) // READING.group
        late = tl.load(cells + groups * 16, groups < READING.all_groups, 0)
    by_word = tl.join(early, late).permute(0, 2, 1).reshape(loaded_chunks, chunk_threads, 4)
    by_word = by_word.broadcast_to(READING.chunks, chunk_threads, 4)
    return by_word.reshape(READING.chunks * chunk_threads, 4)


@triton.jit
def widen_tile(loaded: tl.tuple, READING: tl.constexpr) -> tl.tensor:
    """The weights of what `load_tile` gave, without the lines' own scales."""
    words, scales = loaded
    fields = _widen(words, scales, 0, READING)
    if READING.chunk == 32:
        fields = tl.join(fields, _widen(words, scales, 1, READING))
    else:
        evens = tl.join(fields, _widen(words, scales, 2, READING))
        odds = tl.join(_widen(words, scales, 1, READING), _widen(words, scales, 3, READING))
        fields = tl.join(evens, odds)

    # From [chunk, strip, g, q, h, r, low or high, p] to [strip, r, g, chunk, h, p, q, low or high].
    strips: tl.constexpr = READING.slices * READING.strips
    fields = fields.reshape(READING.chunks, strips, 8, 4, 2, 2, 2, READING.chunk // 16)
    fields = fields.permute(1, 5, 2, 0, 4, 7, 3, 6)
    return fields.reshape(16 * strips, READING.chunks * READING.chunk)


@triton.jit
def _widen(
    words: tl.tensor, scales: tl.tensor, FIELD: tl.constexpr, READING: tl.constexpr
) -> tl.tensor:
    """That field of each word's low and high 16 bits, scaled, along a new last side."""
    if READING.kind == "int4" or READING.kind == "int8":
        weights = _widen_integers(words, scales, FIELD, READING)
    else:
        weights = _widen_floats(words, scales, FIELD, READING)
    return weights


@triton.jit
def _widen_integers(
    words: tl.tensor, scales: tl.tensor, FIELD: tl.constexpr, READING: tl.constexpr
) -> tl.tensor:
    """Each field less its zero point is exact, in `INTEGER_UNIT`s. The scale then rounds it.

    A conversion instruction would be several times slower than these masks.
    """
    bits: tl.constexpr = 256 // READING.chunk
    low_bit: tl.constexpr = bits * FIELD % 8
    pairs = (words >> (bits * FIELD - low_bit)) & (((2**bits - 1) << low_bit) * BOTH_HALVES)
    if READING.paired == "":
        fields = tl.join(pairs & 0xFFFF, pairs >> 16) >> low_bit
        base: tl.constexpr = 0x46800000  # 2**14, whose lowest bit is one unit
        zero = ((scales & 255) | base).to(tl.float32, bitcast=True)
        values = (fields | base).to(tl.float32, bitcast=True) - zero[:, :, None]
        weights = values * (scales & -256).to(tl.float32, bitcast=True)[:, :, None]
    else:
        # A field in the low byte reads as a tiny float, exactly. This power of two makes it units.
        is_bf16: tl.constexpr = READING.paired == "bf16"
        factor: tl.constexpr = (0x7D80 if is_bf16 else 0x7800) * BOTH_HALVES  # 2**124, or 2**15
        smaller: tl.constexpr = factor - (low_bit << (7 if is_bf16 else 10)) * BOTH_HALVES
        zeros = (scales & 255) * BOTH_HALVES
        minus_zeros = multiply_add_pairs(zeros, factor + SIGNS, SIGNS, READING)
        values = multiply_add_pairs(pairs, smaller, minus_zeros, READING)
        scale_pairs = _twice(scales.to(tl.float32, bitcast=True), READING)
        weights = _scaled(values, scale_pairs, READING)
    return weights


@triton.jit
def _widen_floats(
    words: tl.tensor, scales: tl.tensor, FIELD: tl.constexpr, READING: tl.constexpr
) -> tl.tensor:
    if READING.kind == "fp8":
        high_bytes = words << (8 - 8 * FIELD)
        pairs = (high_bytes & SIGNS) | ((high_bytes >> 4) & FLOAT8_MAGNITUDES)
        scale = scales.to(tl.float32, bitcast=True)
    else:
        pairs = _float4_pairs(words.to(tl.uint32), FIELD).to(tl.int32) & FLOAT4_BITS
        if READING.kind == "mxfp4":
            scale = (scales << 23).to(tl.float32, bitcast=True)
        else:
            # The float8's bits read 2**120 times too small. It must be 2**118 times too large.
            tiny = ((scales << (24 - FIELD // 2 * 8)) >> 4) & -0x78100000  # 0x87F00000
            scale = tiny.to(tl.float32, bitcast=True) * 2.0**120 * 2.0**118

    if READING.paired == "":
        values = tl.join(pairs << 16, pairs & -0x10000).to(tl.float32, bitcast=True)
        weights = values * scale[:, :, None]
    elif READING.kind == "mxfp4":
        weights = _scaled(pairs, scales * 0x00800080, READING)
    else:
        weights = _scaled(pairs, _twice(scale, READING), READING)
    return weights


@triton.jit
def _float4_pairs(words: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """Move that field's bits from `FLOAT4_PLACES` to where two bfloat16s have them."""
    if FIELD == 0:
        moved = words
    elif FIELD < 3:
        moved = (words >> (3 * FIELD)) | (words << (32 - 3 * FIELD))  # one instruction
    else:
        moved = (words & 0x001B001B) * 0x4108  # three shifted copies, which do not overlap
    return moved


@triton.jit
def _twice(value: tl.tensor, READING: tl.constexpr) -> tl.tensor:
    """A float32, rounded, in both halves of a word."""
    narrow = value.to(tl.bfloat16 if READING.paired == "bf16" else tl.float16)
    return narrow.to(tl.uint16, bitcast=True).to(tl.int32) * BOTH_HALVES


@triton.jit
def _scaled(pairs: tl.tensor, scale_pairs: tl.tensor, READING: tl.constexpr) -> tl.tensor:
    """The two products of each word, along a new last side."""
    pairs = multiply_add_pairs(pairs, scale_pairs, SIGNS, READING)
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return halves.to(tl.bfloat16 if READING.paired == "bf16" else tl.float16, bitcast=True)


@triton.jit
def multiply_add_pairs(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, READING: tl.constexpr
) -> tl.tensor:
    """a * b + c, where each int32 holds two floats. Triton's interpreter cannot run this."""
    zeros = tl.zeros_like(a)
    instruction: tl.constexpr = "fma.rn." + READING.paired + "x2 $0, $1, $2, $3;"
    operands = [a, b + zeros, c + zeros]
    return tl.inline_asm_elementwise(instruction, "=r,r,r,r", operands, tl.int32, True, 1)
