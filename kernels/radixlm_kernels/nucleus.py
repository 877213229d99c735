"""`reference.nucleus_floors` in Triton: a search for the floor, in place of a sort.

The floor is the highest value such that the tokens at or over it hold top_p of the mass. Floats
are numbered in order, by *keys*, and the search finds the floor's key a hexadecimal digit at a
time. For each digit, one pass over the logits weighs the tokens at or over each of 16 *pivots*.
That is four passes in bfloat16, five in float16 and eight in float32.

A floor depends on its draw's values alone, and not on their dtype, which a neighbour's penalty
changes. Floats are added only within a lane, in a fixed order. All other sums are of integers.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .arrays import ceil_div

BLOCK = 4096  # tokens of the vocabulary
LANES = 256  # of those, how many are taken at once
SIGN_AND_EXPONENT_BITS = 9
SURE_SHARE = 0.999  # of top_p. The rest allows for sums that round otherwise than the search's.

# A kernel can read a global only if it is a constexpr.
DIGIT_BITS = tl.constexpr(4)
PIVOTS = tl.constexpr(16)
DIGITS = tl.constexpr(8)  # of a key
HIGHEST_PLACE = tl.constexpr(2**28)
LOWEST_KEY = tl.constexpr(-(2**31))
INFINITY_KEY = tl.constexpr(0x7F800000)
TOP_MASS = tl.constexpr(2.0**40)  # of the likeliest token. An int64 holds 8 million such.

# The fields of a tally, which compares a block of the vocabulary with a draw's picked token.
ALL_MASS = tl.constexpr(0)
LIKELIER_MASS = tl.constexpr(1)
TOP = tl.constexpr(2)  # the largest logit
TALLY_FIELDS = tl.constexpr(3)


def nucleus_floors(logits: Tensor, limits: Tensor) -> Tensor:
    return _search(logits, limits, tops=logits.amax(1).float())


def floors_in_doubt(logits: Tensor, limits: Tensor, picked: Tensor) -> Tensor:
    """`nucleus_floors`, but -inf where one pass shows that the picked token passes its floor."""
    count, vocab = logits.shape
    blocks = ceil_div(vocab, BLOCK)
    tallies = limits.new_empty(count, blocks, TALLY_FIELDS.value)
    _tally[(count, blocks)](logits, limits, picked, tallies, vocab, BLOCK)
    in_doubt = limits.clone()
    tops = limits.new_empty(count)
    padded = triton.next_power_of_2(blocks)
    _lift_sure_limits[(count,)](tallies, in_doubt, tops, SURE_SHARE, blocks, padded, num_warps=1)
    return _search(logits, in_doubt, tops)


@triton.jit
def _tally(
    logits: tl.tensor,
    limits: tl.tensor,
    picked: tl.tensor,
    tallies: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write one block's tally. Masses are in units of the picked token's."""
    draw = tl.program_id(0)
    if tl.load(limits + 2 * draw + 1) < 1:
        row = logits + draw.to(tl.int64) * VOCAB
        ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(row + ids, ids < VOCAB, float("-inf")).to(tl.float32)
        own_value = tl.load(row + tl.maximum(tl.load(picked + draw), 0)).to(tl.float32)
        coldness = 1 / tl.load(limits + 2 * draw)
        mass = tl.exp((values - own_value) * coldness)
        tally = tallies + (draw * tl.num_programs(1) + tl.program_id(1)) * TALLY_FIELDS
        tl.store(tally + ALL_MASS, tl.sum(mass))
        tl.store(tally + LIKELIER_MASS, tl.sum(tl.where(values > own_value, mass, 0)))
        tl.store(tally + TOP, tl.max(tl.where(values != values, float("inf"), values)))


@triton.jit
def _lift_sure_limits(
    tallies: tl.tensor,
    limits: tl.tensor,
    tops: tl.tensor,
    SURE_SHARE: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    """Set a draw's top_p to 1 if the tokens likelier than the picked one fall short of it."""
    draw = tl.program_id(0)
    top_p = tl.load(limits + 2 * draw + 1)
    if top_p < 1:
        blocks = tl.arange(0, PADDED_BLOCKS)
        own = tallies + (draw * BLOCKS + blocks) * TALLY_FIELDS
        inside = blocks < BLOCKS
        tl.store(tops + draw, tl.max(tl.load(own + TOP, inside, float("-inf"))))
        total = tl.sum(tl.load(own + ALL_MASS, inside, 0))
        likelier = tl.sum(tl.load(own + LIKELIER_MASS, inside, 0))
        if likelier < SURE_SHARE * top_p * total:
            tl.store(limits + 2 * draw + 1, 1.0)


def _search(logits: Tensor, limits: Tensor, tops: Tensor) -> Tensor:
    """``tops`` has each draw's largest logit, which is not finite if the draw has a NaN."""
    count, vocab = logits.shape
    mantissa_bits = round(-math.log2(torch.finfo(logits.dtype).eps))
    digits = ceil_div(SIGN_AND_EXPONENT_BITS + mantissa_bits, DIGIT_BITS.value)  # The rest are 0.
    masses = logits.new_zeros(count, DIGITS.value, PIVOTS.value, dtype=torch.int64)
    floors = limits.new_empty(count)
    grid = (count, ceil_div(vocab, BLOCK))
    for digit in range(digits):
        _weigh[grid](logits, tops, limits, masses, digit, vocab, BLOCK, LANES, num_warps=4)
    _write_floor[(count,)](limits, masses, floors, digits, num_warps=1)
    return floors


@triton.jit(do_not_specialize=["digit"])
def _weigh(
    logits: tl.tensor,
    tops: tl.tensor,
    limits: tl.tensor,
    masses: tl.tensor,
    digit: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Add to ``masses[draw, digit, pivot]`` the mass of one block's tokens at or over the pivot."""
    draw = tl.program_id(0)
    temperature = tl.load(limits + 2 * draw)
    top_p = tl.load(limits + 2 * draw + 1)
    top = tl.load(tops + draw)
    if (top_p < 1) & (tl.abs(top) < float("inf")):
        own_masses = masses + draw * DIGITS * PIVOTS
        choices = tl.arange(0, PIVOTS)
        pivots = _value(_key_so_far(own_masses, top_p, digit) + choices * _place(digit))
        row = logits + draw.to(tl.int64) * VOCAB
        coldness = 1 / temperature
        sums = tl.zeros((PIVOTS, LANES), tl.float32)
        for first in tl.static_range(0, BLOCK, LANES):
            ids = tl.program_id(1) * BLOCK + first + tl.arange(0, LANES)[None, :]
            values = tl.load(row + ids, ids < VOCAB, float("-inf")).to(tl.float32)
            mass = tl.exp((values - top) * coldness)
            sums = tl.where(values >= pivots[:, None], sums + mass, sums)
        whole_numbers = (sums * TOP_MASS).to(tl.int64)
        cells = own_masses + digit * PIVOTS + choices
        tl.atomic_add(cells, tl.sum(whole_numbers, 1), sem="relaxed")


@triton.jit
def _write_floor(
    limits: tl.tensor, masses: tl.tensor, floors: tl.tensor, KNOWN_DIGITS: tl.constexpr
) -> None:
    """A draw that was not weighed keeps the lowest key, and so has no floor."""
    draw = tl.program_id(0)
    top_p = tl.load(limits + 2 * draw + 1)
    key = _key_so_far(masses + draw * DIGITS * PIVOTS, top_p, KNOWN_DIGITS)
    tl.store(floors + draw, _value(key))


@triton.jit
def _key_so_far(masses: tl.tensor, top_p: tl.tensor, known_digits: tl.tensor) -> tl.tensor:
    """The floor's key, with zeros for the digits that are not yet known.

    Masses fall as pivots rise, so a digit is how many pivots, after the first, have enough.
    """
    digits = tl.arange(0, DIGITS)[:, None]
    choices = tl.arange(0, PIVOTS)[None, :]
    weighed = tl.load(masses + digits * PIVOTS + choices, digits < known_digits, 0)
    total = tl.load(masses, known_digits > 0, 0)  # The very first pivot is -inf.
    needed = total.to(tl.float64) * top_p.to(tl.float64)
    has_enough = (weighed.to(tl.float64) >= needed) & (weighed > 0) & (choices > 0)
    return tl.sum(tl.where(has_enough, _place(digits), 0)) + LOWEST_KEY


@triton.jit
def _place(digit: tl.tensor) -> tl.tensor:
    """What a digit of 1 adds to a key. Digit 0 is the highest."""
    return tl.full((), HIGHEST_PLACE, tl.int64) >> (digit * DIGIT_BITS)


@triton.jit
def _value(key: tl.tensor) -> tl.tensor:
    """A key is the bits of a float32's magnitude, with its sign. Keys past infinity stop there."""
    bits = tl.minimum(tl.abs(key), INFINITY_KEY).to(tl.int32)
    magnitude = bits.to(tl.float32, bitcast=True)
    return tl.where(key < 0, -magnitude, magnitude)
