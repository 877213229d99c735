"""The inner loop of both Triton attentions: a tile of queries over a range of one row's keys.

A tile has a line for each query head of each of its tokens. Scores are in base 2.
"""

import math

import triton
import triton.language as tl

from ..launch import SMALLEST_DOT_SIDE

LOG2_E = tl.constexpr(math.log2(math.e))
NO_PEAK = tl.constexpr(-1e30)  # finite, since a query may see none of the keys
SMALLEST_TILE = tl.constexpr(SMALLEST_DOT_SIDE)  # in lines


@triton.jit
def load_queries(cells: tl.tensor, wanted: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """A tile's queries, in the type in which they are multiplied with ``keys``."""
    queries = tl.load(cells, wanted, 0)
    if keys.dtype.element_ty.is_fp8() and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float16)  # which float8 becomes in one instruction
    return queries


@triton.jit
def running_softmax(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    row: tl.tensor,
    slots: tl.tensor,
    kv_head: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    oldest: tl.tensor,
    last_seen: tl.tensor,
    seen_by_all: tl.tensor,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each line's weighted sum of values, largest score and total weight, over ``row[start:end]``.

    ``slots`` are those of the first KEYS keys. A line sees the positions up to its ``last_seen``
    and, with a WINDOW, from its ``oldest`` on. ``seen_by_all`` is the least of ``last_seen``.
    """
    lines: tl.constexpr = queries.shape[0]
    padded_size: tl.constexpr = queries.shape[1]
    # The smallest tile masks every block of keys. A larger one is bound by arithmetic too, so it
    # masks only the blocks that some of its queries do not see whole.
    is_large: tl.constexpr = lines > SMALLEST_TILE
    scale: tl.constexpr = LOG2_E * (SOFTCAP if SOFTCAP > 0 else SCALE)
    columns = tl.arange(0, padded_size)[None, :]
    in_head = columns < SIZE
    in_every_window = tl.max(oldest) if WINDOW > 0 and is_large else 0

    peak = tl.full((lines,), NO_PEAK, tl.float32)
    weight = tl.zeros((lines,), tl.float32)
    total = tl.zeros((lines, padded_size), tl.float32)
    # The largest heads leave no registers for what the compiler would hoist out of the loop.
    for first in tl.range(start, end, KEYS, num_stages=STAGES, disable_licm=SIZE > 256):
        # Score a block of keys.
        key_positions = first + tl.arange(0, KEYS)
        cells = (slots * KV_HEADS + kv_head)[:, None] * SIZE + columns
        # Past the end the last key stands in. Any other slot might hold a NaN, which no mask stops.
        slots = tl.load(row + tl.minimum(key_positions + KEYS, end - 1))
        wanted = in_head if is_large else in_head & (key_positions[:, None] < end)
        key_block = tl.load(keys + cells, wanted, 0.0).to(queries.dtype)
        scores = tl.dot(queries, key_block.T, input_precision="ieee")
        value_block = tl.load(values + cells, wanted, 0.0).to(queries.dtype)
        if SOFTCAP > 0:
            scores = _tanh(scores * (SCALE / SOFTCAP))

        # Hide the keys that a query may not see.
        if WINDOW > 0 and (not is_large or first < in_every_window):
            in_window = key_positions[None, :] >= oldest[:, None]
            scores = tl.where(in_window, scores, float("-inf"))
        if not is_large or first + KEYS - 1 > seen_by_all:
            is_seen = key_positions[None, :] <= last_seen[:, None]
            scores = tl.where(is_seen, scores, float("-inf"))

        # Add the block to the running softmax, whose earlier terms shrink to the new peak.
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        shares = tl.exp2(scores * scale - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        peak = new_peak
        weight = weight * shrink + tl.sum(shares, 1)
        shares = shares.to(value_block.dtype)
        total = tl.dot(shares, value_block, total * shrink[:, None], input_precision="ieee")
    return total, peak, weight


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1
