"""The kernels that `fused.py` launches. A block takes one tile: some tokens of one seat.

Every block waits for the kernel ahead, even one with no work: the next kernel counts on that.
Sums have a fixed order, so a step repeats exactly.
"""

import triton
import triton.language as tl

from ..activation import openness
from ..launch import await_inputs, release_next

TILE_FIELDS = tl.constexpr(3)  # its seat, where its tokens are in the work list, and how many


@triton.jit
def _read_tile(
    work: tl.tensor, tile: tl.tensor, token_count: int, TILE_TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's seat, its length, its tokens, and which of those are real."""
    record = work + tile * TILE_FIELDS
    seat = tl.load(record).to(tl.int64)
    length = tl.load(record + 2)
    places = tl.arange(0, TILE_TOKENS)
    tokens = tl.load(work + tl.load(record + 1) + places, places < length, 0)
    # While kernels compile, steps of several sizes run under the largest one's plan.
    is_real = (places < length) & (tokens < token_count)
    return seat, length, tokens.to(tl.int64)[:, None], is_real[:, None]


@triton.jit(do_not_specialize=["token_count"])
def shrink(
    work: tl.tensor,
    x: tl.tensor,
    x_stride: int,
    a: tl.tensor,
    shrunk: tl.tensor,
    token_count: int,
    INPUTS: tl.constexpr,
    LINES: tl.constexpr,
    SPLITS: tl.constexpr,
    CHUNKS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Multiply one split of a tile's inputs by some lines of its seat's ``a``."""
    release_next(EARLY)
    seat, length, tokens, is_real = _read_tile(work, tl.program_id(0), token_count, TILE_TOKENS)
    split = tl.program_id(1)
    lines = (tl.program_id(2) * BLOCK_LINES + tl.arange(0, BLOCK_LINES))[None, :]

    await_inputs(EARLY)
    if (length > 0) & (seat >= 0):
        total = tl.zeros((TILE_TOKENS, BLOCK_LINES), tl.float32)
        for chunk in range(CHUNKS):
            columns = (split * CHUNKS + chunk) * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)
            inside = columns < INPUTS
            inputs = tl.load(x + tokens * x_stride + columns[None, :], is_real & inside[None, :], 0)
            cells = a + (seat * LINES + lines) * INPUTS + columns[:, None]
            weights = tl.load(cells, (lines < LINES) & inside[:, None], 0)
            total = tl.dot(inputs, weights, total)
        target = shrunk + (tokens * SPLITS + split) * LINES + lines
        tl.store(target, total, is_real & (lines < LINES))


@triton.jit
def _addition(
    shrunk: tl.tensor,
    b: tl.tensor,
    is_real: tl.tensor,
    is_output: tl.tensor,
    RANK: tl.constexpr,
    LINES: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> tl.tensor:
    """What an adapter adds to a block of outputs.

    ``shrunk`` points at each token's first number of the part, and ``b`` at each output's.
    """
    total = tl.zeros((shrunk.shape[0], b.shape[1]), tl.float32)
    for first in range(0, RANK, BLOCK_RANK):
        ranks = first + tl.arange(0, BLOCK_RANK)
        inside = ranks < RANK
        weights = tl.load(b + ranks[:, None], is_output & inside[:, None], 0)
        summed = tl.zeros((shrunk.shape[0], BLOCK_RANK), tl.float32)
        for split in tl.static_range(SPLITS):
            summed += tl.load(shrunk + split * LINES + ranks[None, :], is_real & inside[None, :], 0)
        total = tl.dot(summed.to(weights.dtype), weights, total)
    return total


@triton.jit(do_not_specialize=["token_count"])
def expand(
    work: tl.tensor,
    shrunk: tl.tensor,
    b: tl.tensor,
    product: tl.tensor,
    product_stride: int,
    token_count: int,
    BOUNDS: tl.constexpr,
    BLOCKS: tl.constexpr,
    RANK: tl.constexpr,
    LINES: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Add to one block of a tile's outputs. Each part has blocks of its own."""
    release_next(EARLY)
    tile = tl.program_id(0) // BLOCKS
    seat, length, tokens, is_real = _read_tile(work, tile, token_count, TILE_TOKENS)

    # The block is of the last part whose first block it has reached.
    block = tl.program_id(0) % BLOCKS
    part = 0
    start = 0
    end = 0
    for index in tl.static_range(LINES // RANK):
        part = tl.where(block >= 0, index, part)
        start = tl.where(block >= 0, BOUNDS[index] + block * BLOCK_OUTPUTS, start)
        end = tl.where(block >= 0, BOUNDS[index + 1], end)
        block -= (BOUNDS[index + 1] - BOUNDS[index] + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    outputs = (start + tl.arange(0, BLOCK_OUTPUTS))[None, :]
    is_output = outputs < end

    await_inputs(EARLY)
    if (length > 0) & (seat >= 0):
        cells = product + tokens * product_stride + outputs
        before = tl.load(cells, is_real & is_output, 0).to(tl.float32)
        own_shrunk = shrunk + tokens * SPLITS * LINES + part * RANK
        own_b = b + (seat * BOUNDS[LINES // RANK] + outputs) * RANK
        addition = _addition(own_shrunk, own_b, is_real, is_output, RANK, LINES, SPLITS, BLOCK_RANK)
        tl.store(cells, before + addition, is_real & is_output)


@triton.jit(do_not_specialize=["token_count"])
def expand_and_gate(
    work: tl.tensor,
    shrunk: tl.tensor,
    b: tl.tensor,
    product: tl.tensor,
    product_stride: int,
    out: tl.tensor,
    token_count: int,
    UNITS: tl.constexpr,
    GELU: tl.constexpr,
    RANK: tl.constexpr,
    LINES: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Compute one block of a tile's gated units, whether or not the tile has an adapter."""
    release_next(EARLY)
    blocks: tl.constexpr = (UNITS + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    tile = tl.program_id(0) // blocks
    seat, length, tokens, is_real = _read_tile(work, tile, token_count, TILE_TOKENS)
    units = (tl.program_id(0) % blocks * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS))[None, :]
    is_unit = units < UNITS

    await_inputs(EARLY)
    if length > 0:
        cells = product + tokens * product_stride + units
        gate = tl.load(cells, is_real & is_unit, 0).to(tl.float32)
        up = tl.load(cells + UNITS, is_real & is_unit, 0).to(tl.float32)
        if seat >= 0:
            own_shrunk = shrunk + tokens * SPLITS * LINES
            own_b = b + (seat * 2 * UNITS + units) * RANK
            gate += _addition(own_shrunk, own_b, is_real, is_unit, RANK, LINES, SPLITS, BLOCK_RANK)
            own_shrunk += RANK
            own_b += UNITS * RANK
            up += _addition(own_shrunk, own_b, is_real, is_unit, RANK, LINES, SPLITS, BLOCK_RANK)
        tl.store(out + tokens * UNITS + units, gate * openness(gate, GELU) * up, is_real & is_unit)
