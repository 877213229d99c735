"""The Triton kernels behind `FusedLinear` and `VectorLinear`. A matrix is ``[output, input]``.

A gated matrix has the gate's outputs first, and then as many that they multiply.
"""

import triton
import triton.language as tl

from ..activation import openness
from ..launch import await_inputs, release_next


@triton.jit
def vector_product(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    eps: float,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    PADDED_INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ADD: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Compute a few outputs of a few tokens, with any norm, bias, gate and residual.

    Such a product takes as long as its weights take to read. They are loaded into registers before
    the wait for the kernel ahead, so memory stays busy from one kernel to the next.

    Weights in float8 have ``scales[output, group]``.
    """
    release_next(EARLY)
    outputs = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    columns = tl.arange(0, PADDED_INPUTS)[None, :]
    inside = columns < INPUTS
    clamped = tl.minimum(outputs, OUTPUTS - 1)
    lines = _load_lines(weight, scales, clamped, INPUTS, PADDED_INPUTS, GROUP)
    if GATED:
        up_lines = _load_lines(weight, scales, OUTPUTS + clamped, INPUTS, PADDED_INPUTS, GROUP)
    if norm is not None:
        gains = tl.load(norm + columns, inside, 0)

    await_inputs(EARLY)
    for token in tl.static_range(TOKENS):
        vector = tl.load(x + token * INPUTS + columns, inside, 0).to(tl.float32)
        if ADD:
            residual = tl.load(out + token * OUTPUTS + clamped).to(tl.float32)
        scale = 1.0
        if norm is not None:
            scale = tl.rsqrt(tl.sum(vector * vector) / INPUTS + eps)
            vector *= gains.to(tl.float32)

        result = _dots(lines, vector) * scale
        if bias is not None:
            result += tl.load(bias + clamped).to(tl.float32)
        if GATED:
            up = _dots(up_lines, vector) * scale
            if bias is not None:
                up += tl.load(bias + OUTPUTS + clamped).to(tl.float32)
            result *= openness(result, GELU) * up
        if ADD:
            result += residual
        tl.store(out + token * OUTPUTS + outputs, result, outputs < OUTPUTS)


@triton.jit
def _load_lines(
    weight: tl.tensor,
    scales: tl.tensor,
    lines: tl.tensor,
    INPUTS: tl.constexpr,
    PADDED_INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """Those lines' weights, and their scales as ``[line, group]``, which may be ones."""
    columns = tl.arange(0, PADDED_INPUTS)[None, :]
    cells = weight + lines.to(tl.int64)[:, None] * INPUTS + columns
    weights = tl.load(cells, columns < INPUTS, 0.0, eviction_policy="evict_first")
    if scales is None:
        own_scales = tl.full((1, 1), 1, tl.float32)
    else:
        line_groups: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        groups = tl.arange(0, PADDED_INPUTS // GROUP)[None, :]
        own_cells = scales + lines[:, None] * line_groups + groups
        own_scales = tl.load(own_cells, groups < line_groups, 0)
    return weights, own_scales


@triton.jit
def _dots(lines: tl.tuple, vector: tl.tensor) -> tl.tensor:
    weights, scales = lines
    products = weights.to(tl.float32) * vector
    groups: tl.constexpr = scales.shape[1]
    if groups == 1:
        dots = tl.sum(products, 1) * tl.sum(scales, 1)
    else:
        by_group = products.reshape(products.shape[0], groups, products.shape[1] // groups)
        dots = tl.sum(tl.sum(by_group, 2) * scales, 1)
    return dots


@triton.jit(do_not_specialize=["tokens"])
def gated_product(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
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
    """Multiply by a gated matrix on the tensor cores. Each block stays, and takes many tiles."""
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
        gate, up = total.reshape(TILE_TOKENS, 2, TILE_OUTPUTS).permute(0, 2, 1).split()
        first_token = down * TILE_TOKENS
        first_output = across * TILE_OUTPUTS
        out.store([first_token, first_output], (gate * openness(gate, GELU) * up).to(out.dtype))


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
