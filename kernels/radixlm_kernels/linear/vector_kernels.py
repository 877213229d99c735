"""The Triton kernel behind `VectorLinear`. A matrix is ``[output, input]``.

A gated matrix has the gate's outputs first, and then as many that they multiply.

Tensors lie as ``[token, line, column]``. In a loop over the tokens, the widened weights would
fill the registers.
"""

import triton
import triton.language as tl

from ..activation import openness
from ..launch import await_inputs, release_next

# A thread reads so many columns at once, of the vector and of the weights alike. With more of the
# weights, the vector would have to change threads through shared memory. No group is shorter.
LOAD_COLUMNS = tl.constexpr(8)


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
    columns = tl.arange(0, PADDED_INPUTS)[None, None, :]
    inside = columns < INPUTS
    clamped = tl.minimum(outputs, OUTPUTS - 1)
    lines = _load_lines(weight, scales, clamped, INPUTS, PADDED_INPUTS, GROUP)
    if GATED:
        up_lines = _load_lines(weight, scales, OUTPUTS + clamped, INPUTS, PADDED_INPUTS, GROUP)
    if norm is not None:
        gains = tl.load(norm + columns, inside, 0)

    await_inputs(EARLY)
    tokens = tl.arange(0, TOKENS)[:, None]
    vectors = tl.load(x + tokens[:, :, None] * INPUTS + columns, inside, 0).to(tl.float32)
    if ADD:
        residual = tl.load(out + tokens * OUTPUTS + clamped[None, :]).to(tl.float32)
    scale = 1.0
    if norm is not None:
        scale = tl.rsqrt(tl.sum(vectors * vectors, 2) / INPUTS + eps)
        vectors *= gains.to(tl.float32)

    result = _dots(lines, vectors) * scale
    if bias is not None:
        result += tl.load(bias + clamped[None, :]).to(tl.float32)
    if GATED:
        up = _dots(up_lines, vectors) * scale
        if bias is not None:
            up += tl.load(bias + OUTPUTS + clamped[None, :]).to(tl.float32)
        result *= openness(result, GELU) * up
    if ADD:
        result += residual
    tl.store(out + tokens * OUTPUTS + outputs[None, :], result, outputs[None, :] < OUTPUTS)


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
    columns = tl.max_contiguous(tl.arange(0, PADDED_INPUTS), LOAD_COLUMNS)[None, None, :]
    cells = weight + lines.to(tl.int64)[None, :, None] * INPUTS + columns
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
def _dots(lines: tl.tuple, vectors: tl.tensor) -> tl.tensor:
    """As ``[token, line]``."""
    weights, scales = lines
    products = weights.to(tl.float32) * vectors
    groups: tl.constexpr = scales.shape[1]
    if groups == 1:
        dots = tl.sum(products, 2) * tl.sum(scales, 1)[None, :]
    else:
        # A thread scales the sum of each load, so that threads add their sums up only once.
        tokens: tl.constexpr = products.shape[0]
        count: tl.constexpr = products.shape[1]
        loads: tl.constexpr = products.shape[2] // LOAD_COLUMNS
        by_load = products.reshape(tokens, count, groups, loads // groups, LOAD_COLUMNS)
        scaled = tl.sum(by_load, 4) * scales[None, :, :, None]
        dots = tl.sum(scaled.reshape(tokens, count, loads), 2)
    return dots
