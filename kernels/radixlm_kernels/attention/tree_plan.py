"""Turns a step into tree attention's work list.

A piece of work is some query tokens and a range of one row's keys. A group's shared keys are one piece for
all its members, and what is left of each span is another. Pieces are cut into tiles of as many queries as a
kernel holds. The tiles' keys are then laid end to end and dealt out in equal lengths, one to each lane of
the GPU. Each cut leaves a token with one more partial result to merge.
"""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from ..arrays import Ints, offsets, ranges
from .interface import Groups, Spans

# The fields of a piece. Its queries are those from FIRST in a list of tokens.
ROW, START, END, FIRST, COUNT = range(5)
LANE_FIELDS, ITEM_FIELDS, QUERY_FIELDS = 5, 5, 3

# The cost model's unit is the time to read one position's keys and values.
WIDE_COST = 1.2  # of a position in a wide tile, which is bound by arithmetic too
PART_COST = 24  # of one more partial result for a token
TILE_COST = 128  # of starting a tile
WIDE_START_COST = 2048  # of giving the lanes any wide work at all

REPLAN_STEPS = 32  # A plan that is only advanced falls out of balance.


class Tiling(NamedTuple):
    """Narrow tiles serve decoding rows at the speed of memory. Wide ones serve groups and prompts."""

    narrow: int  # the most tokens in a tile
    wide: int
    keys: int  # read at a time
    lanes: int  # Each is a block of threads for every KV head, and all run at once.


@dataclass
class _Steady:
    """A plan of one-token spans. While the same rows go on decoding, the next is this one plus ``advance``."""

    key: tuple[bytes, int]
    groups: Groups
    ends: Ints
    plan: Ints
    advance: Ints
    age: int = 0


class TreePlanner:
    def __init__(self, tiling: Tiling, most_tokens: int) -> None:
        self.tiling = tiling
        self._most_shared = max(most_tokens, 4096)  # tokens in groups, counted once for each group
        self.most_parts = most_tokens + self._most_shared + tiling.lanes * (tiling.narrow + tiling.wide)
        self.parts_at = tiling.lanes * LANE_FIELDS
        self.most_ints = self.parts_at + most_tokens + 1 + self.most_parts * (ITEM_FIELDS + QUERY_FIELDS)
        self._steady: _Steady | None = None

    def plan(self, batch: Spans, groups: Groups, padded_tokens: int) -> Ints:
        """One array, whose sections point into each other by index:

        - each lane: the bounds of its narrow items and of its wide ones, and whether the wide ones come second;
        - the bounds of each token's parts;
        - each item: a row, a start and an end, its first query and how many it has;
        - each query: a token, its position, and the part to write.
        """
        decodes = bool((batch.ends - batch.starts == 1).all())
        key, last = (batch.rows.tobytes(), padded_tokens), self._steady
        same_rows = last and last.key == key and last.groups is groups and last.age < REPLAN_STEPS
        if last and same_rows and decodes and (last.ends == batch.starts).all():
            last.ends, last.plan, last.age = batch.ends, last.plan + last.advance, last.age + 1
            return last.plan
        plan, advance = self._lay_out(batch, groups, padded_tokens, decodes)
        self._steady = None if advance is None else _Steady(key, groups, batch.ends, plan, advance)
        return plan

    def _lay_out(self, batch: Spans, groups: Groups, padded_tokens: int, decodes: bool) -> tuple[Ints, Ints | None]:
        pieces, tokens = self.pieces(batch, groups)
        positions = ranges(batch.starts, batch.ends - batch.starts)
        lanes, items_at = np.zeros((self.tiling.lanes, LANE_FIELDS), np.int32), self.parts_at + padded_tokens + 1
        is_wide = pieces[COUNT] > self.tiling.narrow
        items, bounds, _ = _deal(pieces[:, ~is_wide], self.tiling, align=False)
        bounds = items_at + ITEM_FIELDS * bounds
        lanes[:, 0], lanes[:, 1] = bounds[:-1], bounds[1:]
        if is_wide.any():
            tiles = _tiles(pieces[:, is_wide], positions[tokens], self.tiling.wide)
            wide, bounds, ranks = _deal(tiles, self.tiling, align=True)
            bounds = items_at + items.size + ITEM_FIELDS * bounds
            # Half the lanes multiply while the others stream, and those that read the same keys do so together.
            lanes[:, 2], lanes[:, 3], lanes[:, 4] = bounds[:-1], bounds[1:], ranks % 2
            items = np.hstack([items, wide])

        tokens = tokens[ranges(items[FIRST], items[COUNT])]
        queries = np.empty((len(tokens), QUERY_FIELDS), np.int32)
        queries[:, 0], queries[:, 1] = tokens, positions[tokens]
        queries[tokens.argsort(kind="stable"), 2] = np.arange(len(tokens))  # A token's parts lie together.
        is_tail = (items[FIRST] < len(positions)) & (items[END] > positions.take(items[FIRST], mode="clip"))
        items[FIRST] = items_at + items.size + QUERY_FIELDS * offsets(items[COUNT])[:-1]
        parts = offsets(np.bincount(tokens, minlength=padded_tokens))
        plan = np.concatenate([lanes.ravel(), parts, items.T.ravel(), queries.ravel()])
        if not decodes or np.count_nonzero(is_tail) < len(positions):  # A row that ends with its group has no tail.
            return plan, None
        advance, queries_at = np.zeros_like(plan), items_at + items.size
        advance[items_at + END : queries_at : ITEM_FIELDS], advance[queries_at + 1 :: QUERY_FIELDS] = is_tail, 1
        return plan, advance

    def pieces(self, batch: Spans, groups: Groups) -> tuple[Ints, Ints]:
        """A piece for each span, then one for each group that pays; and the tokens that they point into."""
        lengths = batch.ends - batch.starts
        firsts = offsets(lengths)
        own = np.array([batch.rows, np.zeros_like(lengths), batch.ends, firsts[:-1], lengths])
        tokens = np.arange(firsts[-1], dtype=np.int32)
        if not groups or len(lengths) < 2:
            return own, tokens

        # A span that fills a tile by itself has nothing to gain.
        short = np.flatnonzero(lengths < self.tiling.wide)
        members = np.fromiter(chain.from_iterable(rows for _, _, rows in groups), np.int32)
        span_of_row = np.full(max(batch.rows.max(), members.max()) + 1, -1)
        span_of_row[batch.rows[short]] = short
        spans, labels = span_of_row[members], np.arange(len(groups)).repeat([len(rows) for _, _, rows in groups])
        spans, labels = spans[spans >= 0], labels[spans >= 0]
        counts = np.bincount(labels, lengths[spans], len(groups)).astype(np.int32)
        starts = np.array(self._choose(groups, np.bincount(labels, minlength=len(groups)).tolist(), counts.tolist()))
        chosen = np.flatnonzero(starts >= 0)
        if not len(chosen):
            return own, tokens

        spans, labels = spans[starts[labels] >= 0], labels[starts[labels] >= 0]
        ends = np.array([end for end, _, _ in groups], np.int32)
        np.maximum.at(own[START], spans, ends[labels])
        rows = batch.rows[spans[labels.searchsorted(chosen)]]  # Any member's row lists the group's slots.
        shared = [rows, starts[chosen], ends[chosen], len(tokens) + offsets(counts[chosen])[:-1], counts[chosen]]
        return np.hstack([own, shared], dtype=np.int32), np.concatenate([tokens, ranges(firsts[spans], lengths[spans])])

    def _choose(self, groups: Groups, readers: list[int], counts: list[int]) -> list[int]:
        """Where each group's piece starts, or -1 where sharing would not pay. Its keys then fall to those below."""
        starts: list[int] = []
        reached: list[int] = []
        room, gain, needs_wide = self._most_shared, 0.0, False
        for (end, parent, _), spans, count in zip(groups, readers, counts, strict=True):
            start = reached[parent] if parent >= 0 else 0
            is_wide, tiles = count > self.tiling.narrow, -(-count // self.tiling.wide)
            cost = tiles * ((end - start) * (WIDE_COST if is_wide else 1) + TILE_COST) + count * PART_COST
            pays = spans * (end - start) > cost and count <= room
            if pays:
                room, gain, needs_wide = room - count, gain + spans * (end - start) - cost, needs_wide or is_wide
            starts.append(start if pays else -1)
            reached.append(end if pays else start)
        return [-1] * len(starts) if needs_wide and gain < WIDE_START_COST else starts


def _tiles(pieces: Ints, positions: Ints, most: int) -> Ints:
    counts = -(-pieces[COUNT] // most)
    tiles, before = pieces.repeat(counts, 1), ranges(np.zeros_like(counts), counts) * most
    tiles[FIRST] += before
    tiles[COUNT] = np.minimum(tiles[COUNT] - before, most)
    # Keys after a tile's last query are masked for all of it.
    tiles[END] = np.clip(np.maximum.reduceat(positions, tiles[FIRST]) + 1, tiles[START], tiles[END])
    return tiles


def _deal(tiles: Ints, tiling: Tiling, align: bool) -> tuple[Ints, Ints, Ints]:
    """Cut the tiles into items so that every lane has as much to read.

    Returns the items, the bounds of each lane's, and how many lanes before each begin in the same tile.
    """
    block = tiling.keys
    costs = (tiles[END] - tiles[START] + (block - 1)) // block + TILE_COST // block
    share = max(-(-int(costs.sum()) // tiling.lanes), 1)
    if align and len(costs) < tiling.lanes:
        # A group's tiles read the same keys. Cut at the same places, all but one find them in the L2 cache.
        shares = np.linspace(share, share * 1.2 + 1, 8).astype(np.int32)
        rounded = -(-costs // shares[:, None])
        if len(fits := np.flatnonzero(rounded.sum(1) <= tiling.lanes)):
            share = int(shares[fits[0]])
            costs = rounded[fits[0]] * share
    line, cuts = offsets(costs), np.arange(tiling.lanes + 1, dtype=np.int32) * share
    marks = np.sort(np.concatenate([line, cuts[: cuts.searchsorted(line[-1])]]))
    tile = line.searchsorted(marks[:-1], "right") - 1
    items, done = tiles[:, tile], marks[:-1] - line[tile]
    items[END] = np.minimum(items[START] + (marks[1:] - line[tile]) * block, items[END])
    items[START] += done * block
    kept = items[START] < items[END]
    ranks = (cuts[:-1] - line[line.searchsorted(cuts[:-1], "right") - 1]) // share
    return items[:, kept], marks[:-1][kept].searchsorted(cuts).astype(np.int32), ranks
