"""The Triton kernels behind `HopperProducts`.

A matrix comes as ``[half, output, input]``. A gated one has two halves: the gate's lines, and as
many that they multiply. Float8 operands have a scale for each token and each line. The tensor
cores sum their products in fewer bits than a float32's, which costs far less than their rounding.
"""

import triton
import triton.language as tl

from ..activation import openness
from ..hazard import await_products
from ..launch import await_inputs, prefetch, release_next

WIDE_SIDE = tl.constexpr(64)  # The tensor cores take no fewer on one side of a product.
BYTES_AHEAD = tl.constexpr(1024)  # of each line. More measured no faster.


@triton.jit(do_not_specialize=["tokens"])
def streamed_product(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    weight_cells: tl.tensor,
    token_scales: tl.tensor,
    line_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: int,
    outputs: int,
    inputs: int,
    TILE_TOKENS: tl.constexpr,
    HALVES: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    GELU: tl.constexpr,
    ADD: tl.constexpr,
    WAIT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Compute one tile, with any scales, bias, gate and residual."""
    release_next(EARLY)
    tile_lines: tl.constexpr = HALVES * TILE_OUTPUTS
    first_token = tl.program_id(0) * TILE_TOKENS
    first_output = tl.program_id(1) * TILE_OUTPUTS
    if first_token == 0:
        _prefetch_lines(weight_cells, first_output, outputs, inputs, HALVES, TILE_OUTPUTS, EARLY)

    await_inputs(EARLY)
    if TILE_TOKENS < WIDE_SIDE:
        by_line = tl.zeros((tile_lines, TILE_TOKENS), tl.float32)
        for first_input in range(0, inputs, TILE_INPUTS):
            weights = weight.load([0, first_output, first_input]).reshape(tile_lines, TILE_INPUTS)
            by_line = tl.dot(weights, x.load([first_token, first_input]).T, by_line)
            await_products(WAIT and HALVES == 2)  # Two pass through registers: see `hazard`.
        total = by_line.T
    else:
        total = tl.zeros((TILE_TOKENS, tile_lines), tl.float32)
        for first_input in range(0, inputs, TILE_INPUTS):
            weights = weight.load([0, first_output, first_input]).reshape(tile_lines, TILE_INPUTS)
            total = tl.dot(x.load([first_token, first_input]), weights.T, total)

    token = first_token + tl.arange(0, TILE_TOKENS)[:, None]
    lines = _lines(tl.arange(0, tile_lines), first_output, outputs, TILE_OUTPUTS)[None, :]
    result = _finish(total, token_scales, line_scales, bias, token, tokens, lines, HALVES, GELU)
    columns = first_output + tl.arange(0, TILE_OUTPUTS)[None, :]
    cells = out + token * outputs + columns
    inside = (token < tokens) & (columns < outputs)
    if ADD:
        result += tl.load(cells, inside).to(tl.float32)
    tl.store(cells, result, inside)


@triton.jit
def _prefetch_lines(
    weight: tl.tensor,
    first_output: tl.tensor,
    outputs: int,
    inputs: int,
    HALVES: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Ask for the start of each of a tile's lines, while the kernel ahead runs."""
    thread = tl.arange(0, 256)  # No tile has more lines, and no block more threads.
    lines = _lines(thread % (HALVES * TILE_OUTPUTS), first_output, outputs, TILE_OUTPUTS)
    itemsize: tl.constexpr = weight.dtype.element_ty.primitive_bitwidth // 8
    size = tl.minimum(inputs * itemsize, BYTES_AHEAD)
    sizes = tl.where(thread < HALVES * TILE_OUTPUTS, size, 0)
    prefetch(weight + lines.to(tl.int64) * inputs, sizes, EARLY)


@triton.jit
def _lines(
    places: tl.tensor, first_output: tl.tensor, outputs: int, TILE_OUTPUTS: tl.constexpr
) -> tl.tensor:
    """Which of the matrix's lines is at each place of a tile. Past a half's end, its last."""
    return (
        tl.minimum(first_output + places % TILE_OUTPUTS, outputs - 1)
        + places // TILE_OUTPUTS * outputs
    )


@triton.jit
def _finish(
    total: tl.tensor,
    token_scales: tl.tensor,
    line_scales: tl.tensor,
    bias: tl.tensor,
    token: tl.tensor,
    tokens: int,
    lines: tl.tensor,
    HALVES: tl.constexpr,
    GELU: tl.constexpr,
) -> tl.tensor:
    """Apply any scales, bias and gate to a product ``[token, line]``."""
    if line_scales is not None:
        total *= tl.load(line_scales + lines) * tl.load(token_scales + token, token < tokens, 0)
    if bias is not None:
        total += tl.load(bias + lines).to(tl.float32)
    if HALVES == 2:
        halves = total.reshape(total.shape[0], 2, total.shape[1] // 2)
        gate, up = halves.permute(0, 2, 1).split()
        total = gate * openness(gate, GELU) * up
    return total


@triton.jit(do_not_specialize=["tokens"])
def gated_product(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    token_scales: tl.tensor,
    line_scales: tl.tensor,
    out: tl.tensor_descriptor,
    tokens: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    GELU: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Multiply a long prompt by a gated matrix. Each block stays, and takes many tiles."""
    release_next(EARLY)
    token_tiles = tl.cdiv(tokens, TILE_TOKENS)
    output_tiles: tl.constexpr = (OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS
    blocks = tl.num_programs(0)
    # Finished tiles are counted apart, so that a tile's store overlaps the next one's loads.
    finished = tl.program_id(0) - blocks

    await_inputs(EARLY)
    for tile in tl.range(tl.program_id(0), token_tiles * output_tiles, blocks, flatten=True):
        down, across = _place(tile, token_tiles, output_tiles)
        total = tl.zeros((TILE_TOKENS, 2 * TILE_OUTPUTS), tl.float32)
        for first_input in range(0, INPUTS, TILE_INPUTS):
            halves = weight.load([0, across * TILE_OUTPUTS, first_input])
            weights = halves.reshape(2 * TILE_OUTPUTS, TILE_INPUTS)
            vectors = x.load([down * TILE_TOKENS, first_input])
            total = tl.dot(vectors, weights.T, total)

        finished += blocks
        down, across = _place(finished, token_tiles, output_tiles)
        first_token = down * TILE_TOKENS
        first_output = across * TILE_OUTPUTS
        token = first_token + tl.arange(0, TILE_TOKENS)[:, None]
        places = tl.arange(0, 2 * TILE_OUTPUTS)[None, :]
        lines = _lines(places, first_output, OUTPUTS, TILE_OUTPUTS)
        result = _finish(total, token_scales, line_scales, None, token, tokens, lines, 2, GELU)
        out.store([first_token, first_output], result.to(out.dtype))


@triton.jit
def _place(tile: tl.tensor, token_tiles: tl.tensor, OUTPUT_TILES: tl.constexpr) -> tl.tuple:
    """How many tiles down the tokens and across the outputs a tile lies.

    Tiles are numbered down one band at a time, so that those that run together share inputs in
    the L2 cache.
    """
    band: tl.constexpr = 16  # tiles high
    top = tile // (band * OUTPUT_TILES) * band
    within = tile % (band * OUTPUT_TILES)
    height = tl.minimum(token_tiles - top, band)
    return top + within % height, within // height
