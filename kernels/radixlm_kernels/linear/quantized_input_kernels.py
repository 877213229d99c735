"""The Triton kernels behind `FusedRoundedLinear`."""

import triton
import triton.language as tl

from ..activation import openness
from ..launch import await_inputs, release_next
from . import quantized, rounded

FP8_MAX = tl.constexpr(quantized.FP8_MAX)
SMALLEST_PEAK = tl.constexpr(rounded.SMALLEST_PEAK)


@triton.jit
def round_inputs(
    x: tl.tensor,
    norm: tl.tensor,
    fields: tl.tensor,
    scales: tl.tensor,
    eps: float,
    fixed_scale: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    FIXED: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Apply any norm or gate to a block of one token's columns, and round them to float8.

    With a norm, the block is the whole token. Without a fixed scale, it is whole groups.
    """
    release_next(EARLY)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    if norm is not None:
        gains = tl.load(norm + columns, inside, 0)

    await_inputs(EARLY)
    source = x + token * (2 * WIDTH if GATED else WIDTH) + columns
    vector = tl.load(source, inside, 0).to(tl.float32)
    if GATED:
        up = tl.load(source + WIDTH, inside, 0).to(tl.float32)
        vector = vector * openness(vector, GELU) * up
    if norm is not None:
        vector = vector * tl.rsqrt(tl.sum(vector * vector) / WIDTH + eps) * gains.to(tl.float32)

    if FIXED:
        vector /= fixed_scale
        tl.store(scales + token, fixed_scale, tl.program_id(1) == 0)
    else:
        token_groups: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
        block_groups: tl.constexpr = BLOCK // GROUP
        by_group = vector.reshape(block_groups, GROUP)
        own_scales = tl.maximum(tl.max(tl.abs(by_group), 1), SMALLEST_PEAK) / FP8_MAX
        vector = (by_group / own_scales[:, None]).reshape(BLOCK)
        groups = tl.program_id(1) * block_groups + tl.arange(0, block_groups)
        tl.store(scales + token * token_groups + groups, own_scales, groups < token_groups)

    clipped = tl.clamp(vector, -FP8_MAX, FP8_MAX, propagate_nan=tl.PropagateNan.ALL)
    tl.store(fields + token * WIDTH + columns, clipped.to(tl.float8e4nv), inside)


@triton.jit(do_not_specialize=["tokens"])
def scaled_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: int,
    LINES: tl.constexpr,
    INPUTS: tl.constexpr,
    INPUT_GROUP: tl.constexpr,
    WEIGHT_GROUP: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
    STEP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Multiply some tokens by some lines, both in float8. STEP columns share both their scales."""
    release_next(EARLY)
    input_groups: tl.constexpr = (INPUTS + INPUT_GROUP - 1) // INPUT_GROUP
    weight_groups: tl.constexpr = (INPUTS + WEIGHT_GROUP - 1) // WEIGHT_GROUP
    token = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    line = tl.program_id(1) * BLOCK_LINES + tl.arange(0, BLOCK_LINES)
    read_token = tl.minimum(token, tokens - 1).to(tl.int64)
    read_line = tl.minimum(line, LINES - 1).to(tl.int64)
    total = tl.zeros((BLOCK_LINES, BLOCK_TOKENS), tl.float32)

    await_inputs(EARLY)
    for first in range(0, INPUTS, STEP):
        columns = first + tl.arange(0, STEP)[None, :]
        inside = columns < INPUTS
        tile = tl.load(weights + read_line[:, None] * INPUTS + columns, inside, 0.0)
        vectors = tl.load(x + read_token[:, None] * INPUTS + columns, inside, 0.0)
        by_line = tl.load(weight_scales + read_line * weight_groups + first // WEIGHT_GROUP)
        by_token = tl.load(x_scales + read_token * input_groups + first // INPUT_GROUP)
        total += tl.dot(tile, vectors.T) * by_line[:, None] * by_token[None, :]

    if bias is not None:
        total += tl.load(bias + read_line).to(tl.float32)[:, None]
    cells = out + read_token[None, :] * LINES + line[:, None]
    tl.store(cells, total, (token[None, :] < tokens) & (line[:, None] < LINES))
