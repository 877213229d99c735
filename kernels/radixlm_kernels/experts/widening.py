"""Reads a tile of a `Stack` as [line, column]. `stack` has the layout, and its letters.

Each thread loads the words that hold its own operands, so the reshaping here moves no data.
Strips are numbered through all the experts. Past ``last_strip``, a tile repeats that one.
"""

import triton
import triton.language as tl

SIGNS = tl.constexpr(-0x7FFF8000)  # 0x80008000, of two 16-bit floats
FLOAT4_BITS = tl.constexpr(-0x7E3F7E40)  # 0x81C081C0: a sign and three bits, in two bfloat16s
FLOAT8_MAGNITUDES = tl.constexpr(0x07F007F0)
BOTH_HALVES = tl.constexpr(0x00010001)


@triton.jit
def float_tile(
    weights: tl.tensor,
    first_strip: tl.tensor,
    last_strip: tl.tensor,
    first_chunk: tl.tensor,
    CHUNKS: tl.constexpr,
    TILE_STRIPS: tl.constexpr,
    TILE_CHUNKS: tl.constexpr,
) -> tl.tensor:
    lines = tl.arange(0, 16 * TILE_STRIPS)[:, None]
    columns = tl.arange(0, 64 * TILE_CHUNKS)[None, :]
    strips = tl.minimum(lines // 16, last_strip - first_strip)
    start = weights + (first_strip.to(tl.int64) * CHUNKS + first_chunk) * 1024
    line_starts = strips * (CHUNKS * 1024) + lines % 16 * 64
    cells = start + (line_starts + (columns // 64 * 1024 + columns % 64))
    inside = columns // 64 < (CHUNKS - first_chunk if CHUNKS % TILE_CHUNKS else TILE_CHUNKS)
    return tl.load(cells, inside, 0)


@triton.jit
def quantized_tile(
    weights: tl.tensor,
    scales: tl.tensor,
    first_strip: tl.tensor,
    last_strip: tl.tensor,
    first_chunk: tl.tensor,
    INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_STRIPS: tl.constexpr,
    TILE_CHUNKS: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tl.tensor:
    """PAIRED is as `_widen` takes it."""
    all_chunks: tl.constexpr = (INPUTS + CHUNK - 1) // CHUNK
    threads = tl.arange(0, TILE_CHUNKS * TILE_STRIPS * 32)  # as [chunk, strip, g, q]
    strips = tl.minimum(threads // 32 % TILE_STRIPS, last_strip - first_strip)
    chunks = threads // (32 * TILE_STRIPS)
    inside = chunks < (all_chunks - first_chunk if all_chunks % TILE_CHUNKS else TILE_CHUNKS)
    first_strip = first_strip.to(tl.int64)
    first_place = first_strip * all_chunks + first_chunk
    places = strips * all_chunks + chunks
    word = tl.arange(0, 4)[None, :]
    first_words = places * 128 + threads % 32 * 4
    words = tl.load(weights + first_place * 128 + (first_words[:, None] + word), inside[:, None], 0)

    g = threads % 32 // 4
    if KIND == "mxfp4":
        exponents = tl.load(scales + first_place * 8 + (places * 8 + g), inside, 0)
        word_scales = (exponents[:, None] >> (8 * word)) & 255
    else:
        groups: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        cells = scales + first_strip * groups * 16 + (strips * groups * 16 + g * 2)[:, None]
        cells += tl.arange(0, 2)[None, :]
        columns = (first_chunk + chunks)[:, None] * CHUNK
        early = tl.load(cells + columns // GROUP * 16, inside[:, None], 0)
        late = early
        if GROUP % CHUNK and groups > 1:  # A chunk's halves may be in different groups.
            columns += CHUNK // 2
            late = tl.load(cells + columns // GROUP * 16, columns < INPUTS, 0)
        word_scales = tl.join(early, late).permute(0, 2, 1).reshape(words.shape)

    fields = _widen(words, word_scales, 0, KIND, PAIRED)
    if CHUNK == 32:
        fields = tl.join(fields, _widen(words, word_scales, 1, KIND, PAIRED))
    else:
        evens = tl.join(fields, _widen(words, word_scales, 2, KIND, PAIRED))
        odds = _widen(words, word_scales, 1, KIND, PAIRED)
        odds = tl.join(odds, _widen(words, word_scales, 3, KIND, PAIRED))
        fields = tl.join(evens, odds)

    # From [chunk, strip, g, q, h, r, low or high, p] to [strip, r, g, chunk, h, p, q, low or high].
    fields = fields.reshape(TILE_CHUNKS, TILE_STRIPS, 8, 4, 2, 2, 2, CHUNK // 16)
    return fields.permute(1, 5, 2, 0, 4, 7, 3, 6).reshape(16 * TILE_STRIPS, TILE_CHUNKS * CHUNK)


@triton.jit
def _widen(
    words: tl.tensor,
    scales: tl.tensor,
    FIELD: tl.constexpr,
    KIND: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tl.tensor:
    """That field of each word's low and high 16 bits, scaled, along a new last side.

    PAIRED is a 16-bit type in which one instruction works on both, or None to work in float32.
    """
    if KIND == "mxfp4":
        pairs = _float4_pairs(words.to(tl.uint32), FIELD).to(tl.int32) & FLOAT4_BITS
        scale = (scales << 23).to(tl.float32, bitcast=True)
    else:
        scale = (scales & -256).to(tl.float32, bitcast=True)
        if KIND == "fp8":
            high_bytes = words << (8 - 8 * FIELD)
            pairs = (high_bytes & SIGNS) | ((high_bytes >> 4) & FLOAT8_MAGNITUDES)
        elif KIND == "int4":
            pairs = (words >> (4 * FIELD)) & 0x000F000F
        else:
            pairs = (words >> (8 * FIELD)) & 0x00FF00FF

    is_integer: tl.constexpr = KIND == "int4" or KIND == "int8"
    if PAIRED is None:
        if is_integer:
            # The bits of 2**23 + n. The conversion instruction is several times slower.
            bits = tl.join(pairs & 0xFFFF, pairs >> 16) | 0x4B000000
            zero = ((scales & 255) | 0x4B000000).to(tl.float32, bitcast=True)
            values = bits.to(tl.float32, bitcast=True) - zero[:, :, None]
        else:
            values = tl.join(pairs << 16, pairs & -0x10000).to(tl.float32, bitcast=True)
        weights = values * scale[:, :, None]
    else:
        if is_integer:
            base: tl.constexpr = 0x43004300 if PAIRED.is_bf16() else 0x64006400  # 128 or 1024
            one: tl.constexpr = 0x3F803F80 if PAIRED.is_bf16() else 0x3C003C00
            minus_zero = ((scales & 255) * BOTH_HALVES) | base | SIGNS
            pairs = multiply_add_pairs(pairs | base, one, minus_zero, PAIRED)
        if KIND == "mxfp4":
            scale_pairs = scales * 0x00800080
        else:
            scale_pairs = scale.to(PAIRED).to(tl.uint16, bitcast=True).to(tl.int32) * BOTH_HALVES
        pairs = multiply_add_pairs(pairs, scale_pairs, SIGNS, PAIRED)
        weights = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(PAIRED, bitcast=True)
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
def multiply_add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """a * b + c, where each int32 holds two floats. Triton's interpreter cannot run this."""
    zeros = tl.zeros_like(a)
    kind: tl.constexpr = "bf16x2" if DTYPE.is_bf16() else "f16x2"
    instruction: tl.constexpr = "fma.rn." + kind + " $0, $1, $2, $3;"
    operands = [a, b + zeros, c + zeros]
    return tl.inline_asm_elementwise(instruction, "=r,r,r,r", operands, tl.int32, True, 1)
