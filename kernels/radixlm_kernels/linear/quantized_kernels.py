"""The Triton kernels behind `FusedQuantizedLinear`. `Quantized` describes the layout.

``matrix`` is a tuple of the words, the scales and a third tensor. If that is of bytes, it has the
zeros of integer fields. Otherwise the fields are floats: in 4 bits it has the lines' factors, and
in 8 it is not used. Scales of int8 are the bits of float8s.

A line of the matrix is one output's weights: UNITS units of four words, or 128 bits. A chunk is
four units. GROUP columns share a scale and a zero.
"""

import triton
import triton.language as tl

from ..activation import openness
from ..hazard import finished
from ..launch import await_inputs, release_next

SIGN_AND_MAGNITUDE = tl.constexpr(-0x78100000)  # 0x87F00000: a float8's bits, placed in a float32
FLOAT4_BITS = tl.constexpr(-0x7E400000)  # 0x81C00000: likewise a float4's


@triton.jit
def vector_product(
    x: tl.tensor,
    matrix: tl.tuple,
    bias: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    eps: float,
    OUTPUTS: tl.constexpr,
    UNITS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ADD: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
    BLOCK_UNITS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Compute a few outputs of one token straight from the words, with the steps around them.

    A field masked in place reads as a tiny float32, exactly, so a weight costs one AND and one
    multiply-add. An integer reads 2**149 times too small, a float8 2**120 times, and a float4
    2**126 times. The inputs are scaled up by 2**90 to meet it, and the sum by the rest.
    """
    release_next(EARLY)
    inputs: tl.constexpr = UNITS * 128 // BITS
    is_float4: tl.constexpr = BITS == 4 and matrix[2].dtype.element_ty != tl.uint8
    block_outputs: tl.constexpr = BLOCK_LINES // 2 if GATED else BLOCK_LINES
    token = tl.program_id(0) % TOKENS
    block = tl.program_id(0) // TOKENS
    at = tl.arange(0, BLOCK_LINES)
    clamped = tl.minimum(block * block_outputs + at % block_outputs, OUTPUTS - 1)
    lines = clamped + at // block_outputs * OUTPUTS  # If gated, the gates' lines come first.
    packed, scale, zero = _load_units(matrix, lines, tl.arange(0, BLOCK_UNITS), UNITS, BITS, GROUP)
    total = tl.zeros((BLOCK_UNITS, BLOCK_LINES), tl.float32)
    squares = tl.zeros((BLOCK_UNITS, 1), tl.float32)

    await_inputs(EARLY)
    for first in range(0, UNITS, BLOCK_UNITS):
        units = first + tl.arange(0, BLOCK_UNITS)
        if UNITS > BLOCK_UNITS:
            next_packed, next_scale, next_zero = _load_units(
                matrix, lines, units + BLOCK_UNITS, UNITS, BITS, GROUP
            )
        inside = (units < UNITS)[:, None, None]
        dots = tl.zeros((BLOCK_UNITS, BLOCK_LINES, 4), tl.float32)
        sums = tl.zeros((BLOCK_UNITS, 1, 4), tl.float32)  # of the inputs, which the zeros multiply

        # Take the same field of every word at once.
        for field in tl.static_range(32 // BITS):
            first_columns = units[:, None, None] * (128 // BITS) + 4 * field
            columns = first_columns + tl.arange(0, 4)[None, None, :]
            vector = tl.load(x + token * inputs + columns, inside, 0).to(tl.float32)
            if norm is not None:
                squares += tl.sum(vector * vector, 2)
                vector *= tl.load(norm + columns, inside, 0).to(tl.float32)
            if zero.dtype == tl.uint8:
                sums += vector
                dots += _integer_products(packed, vector, field * BITS, BITS)
            elif is_float4:
                if GROUP == 16 and field == 4:  # The unit's second group begins.
                    total += tl.sum(dots, 2) * 2.0**36 * _widened_scales(scale)
                    dots = tl.zeros_like(dots)
                    scale = zero
                dots += _tiny_float4s(packed, 4 * field) * (vector * 2.0**90)
            else:
                dots += _tiny_float8s(packed, 8 * field) * (vector * 2.0**90)

        if zero.dtype == tl.uint8:
            unscaled = tl.sum(dots, 2) * 2.0**59 - zero.to(tl.float32) * tl.sum(sums, 2)
        else:
            unscaled = tl.sum(dots, 2) * (2.0**36 if is_float4 else 2.0**30)
        total += unscaled * _widened_scales(scale)
        if UNITS > BLOCK_UNITS:
            packed = next_packed
            scale = next_scale
            zero = next_zero

    result = tl.sum(total, 0)
    if is_float4:
        result *= tl.load(matrix[2] + lines)
    if norm is not None:
        result *= tl.rsqrt(tl.sum(squares) / inputs + eps)
    if bias is not None:
        result += tl.load(bias + lines).to(tl.float32)
    if GATED:
        gate, up = result.reshape(2, block_outputs).T.split()
        result = gate * openness(gate, GELU) * up
    outputs = block * block_outputs + tl.arange(0, block_outputs)
    if ADD:
        result += tl.load(out + token * OUTPUTS + outputs, outputs < OUTPUTS).to(tl.float32)
    tl.store(out + token * OUTPUTS + outputs, result, outputs < OUTPUTS)


@triton.jit
def _load_units(
    matrix: tl.tuple,
    lines: tl.tensor,
    units: tl.tensor,
    UNITS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """Load words as [unit, line, 4], with each unit's scale and zero.

    A unit of float4s has no zero, but may have a second scale, which comes in its place. With units
    first, Triton lays threads along them.
    """
    words, scales, zeros = matrix
    unit_columns: tl.constexpr = 128 // BITS
    groups_per_line: tl.constexpr = (UNITS * unit_columns + GROUP - 1) // GROUP
    inside = (units < UNITS)[:, None]
    first_words = (lines[None, :] * UNITS + units[:, None])[:, :, None] * 4
    cells = first_words + tl.arange(0, 4)[None, None, :]
    packed = tl.load(words + cells, inside[:, :, None], 0, eviction_policy="evict_first")
    if unit_columns > GROUP:
        groups = lines[None, :] * groups_per_line + 2 * units[:, None]
        seconds = scales + 1
    else:
        groups = lines[None, :] * groups_per_line + units[:, None] // (GROUP // unit_columns)
        seconds = zeros if zeros.dtype.element_ty == tl.uint8 else scales
    return packed, tl.load(scales + groups, inside, 0), tl.load(seconds + groups, inside, 0)


@triton.jit
def _integer_products(
    packed: tl.tensor, vector: tl.tensor, FIRST_BIT: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Each word's field from FIRST_BIT up, times its input, times 2**-59."""
    # Only a float32's low 24 bits are in proportion to it, so the top byte comes down first.
    drop: tl.constexpr = FIRST_BIT // 24 * 24
    low_bit: tl.constexpr = FIRST_BIT % 24
    fields = (packed >> drop) & ((2**BITS - 1) << low_bit)
    return fields.to(tl.float32, bitcast=True) * (vector * 2.0 ** (90 - low_bit))


@triton.jit
def _tiny_float8s(packed: tl.tensor, FIRST_BIT: tl.constexpr) -> tl.tensor:
    """Each word's float8 from FIRST_BIT up, times 2**-120."""
    fields = ((packed << (24 - FIRST_BIT)) >> 4) & SIGN_AND_MAGNITUDE
    return fields.to(tl.float32, bitcast=True)


@triton.jit
def _tiny_float4s(packed: tl.tensor, FIRST_BIT: tl.constexpr) -> tl.tensor:
    """Each word's float4 from FIRST_BIT up, times 2**-126."""
    fields = ((packed << (28 - FIRST_BIT)) >> 6) & FLOAT4_BITS
    return fields.to(tl.float32, bitcast=True)


@triton.jit
def _widened_scales(scales: tl.tensor) -> tl.tensor:
    if scales.dtype == tl.int8:
        wide = _tiny_float8s(scales.to(tl.int32), 0) * 2.0**120
    else:
        wide = scales.to(tl.float32)
    return wide


@triton.jit(do_not_specialize=["tokens", "block_chunks"])
def partial_products(
    x: tl.tensor,
    matrix: tl.tuple,
    partials: tl.tensor,
    tokens: int,
    block_chunks: int,
    LINES: tl.constexpr,
    UNITS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_TOKENS: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
    WAIT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Multiply some chunks of some lines on the tensor cores, into ``[split, token, line]``.

    Lines are split along their length, since a few whole ones could not fill the device.
    """
    release_next(EARLY)
    chunk_columns: tl.constexpr = 512 // BITS
    inputs: tl.constexpr = UNITS * 128 // BITS
    chunks: tl.constexpr = (UNITS + 3) // 4
    token = tl.arange(0, PADDED_TOKENS)
    lines = tl.program_id(0) * BLOCK_LINES + tl.arange(0, BLOCK_LINES)
    first_chunk = tl.program_id(1) * block_chunks
    total = tl.zeros((BLOCK_LINES, PADDED_TOKENS), tl.float32)

    await_inputs(EARLY)
    for chunk in range(first_chunk, tl.minimum(first_chunk + block_chunks, chunks)):
        columns = chunk * chunk_columns + tl.arange(0, chunk_columns)[None, :]
        sources = x + token[:, None] * inputs + columns
        vectors = tl.load(sources, (token[:, None] < tokens) & (columns < inputs), 0)
        weights = _widened_chunk(matrix, tl.minimum(lines, LINES - 1), chunk, UNITS, BITS, GROUP)
        total = tl.dot(weights.to(vectors.dtype), vectors.T, total, input_precision="ieee")
        if WAIT:
            total = finished(total)
    cells = (tl.program_id(1) * tokens + token[None, :]) * LINES + lines[:, None]
    tl.store(partials + cells, total, (token[None, :] < tokens) & (lines[:, None] < LINES))


@triton.jit(do_not_specialize=["splits"])
def sum_partials(
    partials: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    splits: int,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ADD: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Add up one token's partial products, and apply any bias, gate and residual."""
    release_next(EARLY)
    lines: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    token = tl.program_id(0)
    outputs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = outputs < OUTPUTS
    result = tl.zeros((BLOCK,), tl.float32)
    up = tl.zeros((BLOCK,), tl.float32)

    await_inputs(EARLY)
    for split in tl.range(splits, loop_unroll_factor=4):
        cells = partials + (split * tl.num_programs(0) + token) * lines + outputs
        result += tl.load(cells, inside, 0)
        if GATED:
            up += tl.load(cells + OUTPUTS, inside, 0)

    if bias is not None:
        result += tl.load(bias + outputs, inside).to(tl.float32)
        if GATED:
            up += tl.load(bias + OUTPUTS + outputs, inside).to(tl.float32)
    if GATED:
        result *= openness(result, GELU) * up
    if ADD:
        result += tl.load(out + token * OUTPUTS + outputs, inside).to(tl.float32)
    tl.store(out + token * OUTPUTS + outputs, result, inside)


@triton.jit
def widen(
    matrix: tl.tuple,
    out: tl.tensor,
    LINES: tl.constexpr,
    UNITS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
) -> None:
    """Write one chunk of some lines to a dense matrix."""
    chunk_columns: tl.constexpr = 512 // BITS
    inputs: tl.constexpr = UNITS * 128 // BITS
    chunk = tl.program_id(0)
    lines = tl.minimum(tl.program_id(1) * BLOCK_LINES + tl.arange(0, BLOCK_LINES), LINES - 1)
    weights = _widened_chunk(matrix, lines, chunk, UNITS, BITS, GROUP)
    columns = chunk * chunk_columns + tl.arange(0, chunk_columns)[None, :]
    tl.store(out + lines[:, None].to(tl.int64) * inputs + columns, weights, columns < inputs)


@triton.jit
def _widened_chunk(
    matrix: tl.tuple,
    lines: tl.tensor,
    chunk: tl.tensor,
    UNITS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """One chunk of each line, as [line, column] in float32."""
    words, scales, zeros = matrix
    is_integer: tl.constexpr = zeros.dtype.element_ty == tl.uint8
    chunk_columns: tl.constexpr = 512 // BITS
    inputs: tl.constexpr = UNITS * 128 // BITS
    groups_per_line: tl.constexpr = (inputs + GROUP - 1) // GROUP

    # Spread the words' fields out as [line, unit, field, word], which is the columns' order.
    word = chunk * 16 + tl.arange(0, 16)[None, :]
    cells = words + lines[:, None] * (4 * UNITS) + word
    packed = tl.load(cells, word < 4 * UNITS, 0, eviction_policy="evict_first")
    packed = packed.reshape(lines.shape[0], 4, 1, 4)
    first_bits = (tl.arange(0, 32 // BITS) * BITS)[None, None, :, None]
    if is_integer:
        # The bits of 2**23 + n. The conversion instruction is several times slower.
        bits = ((packed >> first_bits) & (2**BITS - 1)) | 0x4B000000
    elif BITS == 4:
        bits = ((packed << (28 - first_bits)) >> 6) & FLOAT4_BITS  # 2**126 times too small
    else:
        bits = ((packed << (24 - first_bits)) >> 4) & SIGN_AND_MAGNITUDE  # 2**120 times too small
    values = bits.reshape(lines.shape[0], chunk_columns).to(tl.float32, bitcast=True)

    # Load a column of scales at a time, which the tensor cores' layout takes without a trip through
    # shared memory. Each serves the whole chunk if a group is whole chunks, and otherwise a unit,
    # or half of one.
    fewest_columns: tl.constexpr = min(GROUP, 128 // BITS)
    columns_per_scale: tl.constexpr = (
        chunk_columns if GROUP % chunk_columns == 0 else fewest_columns
    )
    scale = tl.zeros_like(values)
    zero = tl.zeros_like(values)
    for first in tl.static_range(0, chunk_columns, columns_per_scale):
        first_group = lines * groups_per_line
        group = first_group + tl.minimum(chunk * chunk_columns + first, inputs - 1) // GROUP
        from_here = (tl.arange(0, chunk_columns) >= first)[None, :] if first else True
        new_scale = _widened_scales(tl.load(scales + group))
        if BITS == 4 and not is_integer:
            new_scale *= tl.load(zeros + lines)  # the factors
        scale = tl.where(from_here, new_scale[:, None], scale)
        if is_integer:
            new_zero = tl.load(zeros + group).to(tl.float32)[:, None] + 2.0**23
            zero = tl.where(from_here, new_zero, zero)
    unscaled = values - zero if is_integer else values * (2.0**126 if BITS == 4 else 2.0**120)
    return unscaled * scale
