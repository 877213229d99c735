"""Divides a step's attention into pieces, sharing the keys of the groups for which that pays.

A piece is some query tokens and a range of one row's keys. A group's shared keys are one piece
for all its members, and what is left of each span is another. With a window, a piece starts at
the first key that any of its queries sees.
"""

from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays import Ints, offsets, ranges
from .interface import Groups, Spans
from .work_list import ITEM_START, Tiling

# The cost model's unit is the time to read one position's keys and values.
WIDE_COST = 1.2  # of a position in a wide tile. To decide what is shared, a rough figure will do.
PARTIAL_COST = 24  # of one more partial for a token
TILE_COST = 128  # of starting a tile
WIDE_START_COST = 2048  # of giving the crews any wide work at all

NOT_SHARED = -1  # in place of the start of a group's piece

Indices = NDArray[np.intp]


class Pieces(NamedTuple):
    """A piece for each span, then one for each group that pays."""

    # Indexed [field, piece], with an item's fields. Until the work list is written, ITEM_FIRST
    # is an index into `tokens`.
    fields: Ints
    tokens: Ints  # every token of the step in order, then each group's tokens


class _Readers(NamedTuple):
    """Of each group: the spans that could share its keys."""

    spans: list[int]  # how many
    tokens: list[int]
    oldest: list[int]  # the first key that any of them sees
    mean_oldest: list[float]


def divide(spans: Spans, groups: Groups, tiling: Tiling, most_shared: int, window: int) -> Pieces:
    """Make the step's pieces. Those of its groups hold at most ``most_shared`` tokens in all."""
    lengths = spans.ends - spans.starts
    firsts = offsets(lengths)
    oldest = spans.oldest(window)
    own = np.array([spans.rows, oldest, spans.ends, firsts[:-1], lengths])
    tokens = np.arange(firsts[-1], dtype=np.int32)
    if not groups or len(lengths) < 2:
        return Pieces(own, tokens)

    # A span that fills a tile by itself has nothing to gain.
    short_spans = np.flatnonzero(lengths < tiling.wide)
    member_span, member_group = _members(spans, short_spans, groups)
    ends = np.array([end for end, _, _ in groups], np.int32)
    if window:
        member_span, member_group = _within_sight(member_span, member_group, oldest, ends)
    readers = _readers(member_group, lengths[member_span], oldest[member_span], len(groups))
    starts = np.array(_shared_starts(groups, readers, tiling, most_shared))
    is_shared = starts != NOT_SHARED
    chosen = np.flatnonzero(is_shared)
    if not len(chosen):
        return Pieces(own, tokens)

    in_chosen = is_shared[member_group]
    member_span = member_span[in_chosen]
    member_group = member_group[in_chosen]
    # A span's own piece starts where the deepest of its groups ends.
    np.maximum.at(own[ITEM_START], member_span, ends[member_group])

    # Any member's row lists the group's slots, but only from its own window on. The first one's
    # starts earliest.
    rows = spans.rows[member_span[member_group.searchsorted(chosen)]]
    counts = np.array(readers.tokens, np.int32)[chosen]
    shared = [rows, starts[chosen], ends[chosen], len(tokens) + offsets(counts)[:-1], counts]
    shared_tokens = ranges(firsts[member_span], lengths[member_span])
    return Pieces(np.hstack([own, shared], dtype=np.int32), np.concatenate([tokens, shared_tokens]))


def _members(spans: Spans, candidates: Indices, groups: Groups) -> tuple[Indices, Indices]:
    """Pair each of the candidate spans with each group that holds its row.

    Returns every pair's span and every pair's group, as indices, in the order of the groups.
    """
    rows_by_group = [rows for _, _, rows in groups]
    member_row = np.fromiter(chain.from_iterable(rows_by_group), np.int32)
    member_group = np.arange(len(groups)).repeat([len(rows) for rows in rows_by_group])

    span_of_row = np.full(max(spans.rows.max(), member_row.max()) + 1, -1)
    span_of_row[spans.rows[candidates]] = candidates
    member_span = span_of_row[member_row]
    has_span = member_span >= 0
    return member_span[has_span], member_group[has_span]


def _within_sight(
    member_span: Indices, member_group: Indices, oldest: Ints, group_ends: Ints
) -> tuple[Indices, Indices]:
    """Keep the pairs in which the span still sees some of the group's keys.

    Each group's spans are sorted by where their windows start, so a tile's windows are alike.
    """
    member_oldest = oldest[member_span]
    order = np.lexsort((member_oldest, member_group))
    in_sight = member_oldest < group_ends[member_group]
    kept = order[in_sight[order]]
    return member_span[kept], member_group[kept]


def _readers(member_group: Indices, lengths: Ints, oldest: Ints, groups: int) -> _Readers:
    """Sum up each group's members, given each one's length and the first key that it sees."""
    spans = np.bincount(member_group, minlength=groups)
    tokens = np.bincount(member_group, lengths, groups).astype(np.int32)
    if not oldest.any():
        return _Readers(spans.tolist(), tokens.tolist(), [0] * groups, [0] * groups)
    first_oldest = oldest.take(offsets(spans)[:-1], mode="clip")
    mean_oldest = np.bincount(member_group, oldest, groups) / np.maximum(spans, 1)
    return _Readers(spans.tolist(), tokens.tolist(), first_oldest.tolist(), mean_oldest.tolist())


def _shared_starts(groups: Groups, readers: _Readers, tiling: Tiling, room: int) -> list[int]:
    """Where each group's piece starts, or NOT_SHARED where sharing would not pay.

    The keys of a group that is not shared fall to the groups below it.
    """
    starts: list[int] = []
    covered: list[int] = []  # for each group, how far its piece and those above it reach
    gain = 0.0
    needs_wide = False
    for (end, parent, _), spans, tokens, oldest, mean_oldest in zip(groups, *readers, strict=True):
        above = covered[parent] if parent >= 0 else 0
        start = max(above, oldest)
        keys = end - start
        is_wide = tokens > tiling.narrow
        tiles = (tokens + tiling.wide - 1) // tiling.wide
        key_cost = WIDE_COST if is_wide else 1
        cost_shared = tiles * (keys * key_cost + TILE_COST) + tokens * PARTIAL_COST
        cost_apart = spans * (end - max(above, mean_oldest))
        if cost_apart > cost_shared and tokens <= room:
            starts.append(start)
            covered.append(end)
            room -= tokens
            gain = gain + cost_apart - cost_shared
            needs_wide = needs_wide or is_wide
        else:
            starts.append(NOT_SHARED)
            covered.append(above)
    if needs_wide and gain < WIDE_START_COST:
        return [NOT_SHARED] * len(starts)
    return starts
