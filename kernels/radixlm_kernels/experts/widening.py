"""Reads a tile of a `Stack` as [line, column]. `stack` has the layout, and its letters.

Each thread loads the words that hold its own operands, so the reshaping here moves no data.
``strips`` counts from the first expert's first strip.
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
    strips: tl.tensor,
    first_chunk: tl.tensor,
    CHUNKS: tl.constexpr,
    TILE_CHUNKS: tl.constexpr,
) -> tl.tensor:
    """``strips`` has an element for each line."""
    lines = tl.arange(0, strips.shape[0])
    columns = tl.arange(0, TILE_CHUNKS * 64)[None, :]
    starts = weights + strips * (CHUNKS * 1024) + lines % 16 * 64
    cells = starts[:, None] + (columns // 64 * 1024 + columns % 64) + first_chunk * 1024
    if CHUNKS % TILE_CHUNKS:
        tile = tl.load(cells, columns < (CHUNKS - first_chunk) * 64, 0)
    else:
        tile = tl.load(cells)
    return tile


@triton.jit
def quantized_tile(
    weights: tl.tensor,
    scales: tl.tensor,
    strips: tl.tensor,
    first_chunk: tl.tensor,
    INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_CHUNKS: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tl.tensor:
    """``strips`` has an element for each chunk and strip. PAIRED is as `_widen` takes it."""
    all_chunks: tl.constexpr = (INPUTS + CHUNK - 1) // CHUNK
    tile_strips: tl.constexpr = strips.shape[0] // TILE_CHUNKS
    chunks = first_chunk + tl.arange(0, strips.shape[0]) // tile_strips
    if all_chunks % TILE_CHUNKS:
        chunks = tl.minimum(chunks, all_chunks - 1)  # The inputs there are zeros.
    places = strips * all_chunks + chunks
    threads = tl.arange(0, 32)[None, :]
    word = tl.arange(0, 4)[None, None, :]
    words = tl.load(weights + (places[:, None] * 128 + threads * 4)[:, :, None] + word)

    if KIND == "mxfp4":
        exponents = tl.load(scales + places[:, None] * 8 + threads // 4)
        word_scales = (exponents[:, :, None] >> (8 * word)) & 255
    else:
        word_scales = _group_scales(scales, strips, chunks * CHUNK, INPUTS, GROUP)
        later_scales = word_scales
        if GROUP % CHUNK and GROUP < INPUTS:
            later_columns = tl.minimum(chunks * CHUNK + CHUNK // 2, INPUTS - 1)
            later_scales = _group_scales(scales, strips, later_columns, INPUTS, GROUP)
        word_scales = tl.join(word_scales, later_scales).permute(0, 1, 3, 2).reshape(words.shape)

    fields = _widen(words, word_scales, 0, KIND, PAIRED)
    if CHUNK == 32:
        fields = tl.join(fields, _widen(words, word_scales, 1, KIND, PAIRED))
    else:
        evens = tl.join(fields, _widen(words, word_scales, 2, KIND, PAIRED))
        odds = _widen(words, word_scales, 1, KIND, PAIRED)
        odds = tl.join(odds, _widen(words, word_scales, 3, KIND, PAIRED))
        fields = tl.join(evens, odds)

    # From [chunk, strip, g, q, h, r, low or high, p] to [strip, r, g, chunk, h, p, q, low or high].
    fields = fields.reshape(TILE_CHUNKS, tile_strips, 8, 4, 2, 2, 2, CHUNK // 16)
    return fields.permute(1, 5, 2, 0, 4, 7, 3, 6).reshape(16 * tile_strips, TILE_CHUNKS * CHUNK)


@triton.jit
def _group_scales(
    scales: tl.tensor,
    strips: tl.tensor,
    columns: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """The scales at one column of each strip, as [strip, thread, r]."""
    groups: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    starts = (strips * groups + columns // GROUP)[:, None] * 16 + tl.arange(0, 32)[None, :] // 4 * 2
    return tl.load(scales + starts[:, :, None] + tl.arange(0, 2)[None, None, :])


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
        # The product holds two copies of a field: one gives the sign, and one the magnitude.
        shift: tl.constexpr = FIELD % 2 * 4
        nibbles = (words >> (FIELD // 2 * 8)) & (0x000F000F << shift)
        pairs = (nibbles * (0x1040 >> shift)) & FLOAT4_BITS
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
            values = bits.to(tl.float32, bitcast=True) - zero[:, :, :, None]
        else:
            values = tl.join(pairs << 16, pairs & -0x10000).to(tl.float32, bitcast=True)
        weights = values * scale[:, :, :, None]
    else:
        if is_integer:
            base: tl.constexpr = 0x43004300 if PAIRED == tl.bfloat16 else 0x64006400  # 128 or 1024
            one: tl.constexpr = 0x3F803F80 if PAIRED == tl.bfloat16 else 0x3C003C00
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
def multiply_add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """a * b + c, where each int32 holds two floats. Triton's interpreter cannot run this."""
    zeros = tl.zeros_like(a)
    kind: tl.constexpr = "bf16x2" if DTYPE == tl.bfloat16 else "f16x2"
    instruction: tl.constexpr = "fma.rn." + kind + " $0, $1, $2, $3;"
    operands = [a, b + zeros, c + zeros]
    return tl.inline_asm_elementwise(instruction, "=r,r,r,r", operands, tl.int32, True, 1)
