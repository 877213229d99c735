"""Cuts tree attention's tiles into items, so that all crews end together.

The tiles lie end to end on a line, each as long as its cost in blocks of keys. Each crew takes a
length of that line, its load. A cut costs a crew one more start, and a token one more partial.
"""

from typing import NamedTuple

import numpy as np

from ..arrays import Ints, ceil_div, offsets
from . import tree_pieces
from .work_list import ITEM_END, ITEM_START, Tiling

# So that tiles are cut at the same places, a crew's load may grow by this factor.
ALIGNED_GROWTH = 1.2
GROWTH_SHARES = np.linspace(0, 1, 8)  # of that, which are tried
LEAST_ROOM = 1e-6  # If no crew has room, all take an equal share.


class Dealt(NamedTuple):
    """Tiles, cut into items and shared among the crews."""

    items: Ints
    bounds: Ints  # Crew c has the items from bounds[c] up to bounds[c + 1].
    order_in_tile: Ints  # for each crew, how many before it begin in the same tile


def deal_evenly(tiles: Ints, tiling: Tiling) -> Dealt:
    costs = _costs(tiles, tiling)
    return _cut(tiles, costs, _even_edges(_load(int(costs.sum()), tiling), tiling), tiling)


def deal_both(narrow_tiles: Ints, wide_tiles: Ints, tiling: Tiling) -> tuple[Dealt, Dealt]:
    """Fill the first crews with wide tiles, which are then cut least. Narrow ones take the rest.

    Without a ``wide_cost``, each crew gets an equal share of both kinds.
    """
    if tiling.wide_cost is None:
        return deal_evenly(narrow_tiles, tiling), _deal_wide(wide_tiles, 0, tiling)[0]
    narrow_costs = _costs(narrow_tiles, tiling)
    narrow_total = int(narrow_costs.sum())
    wide, load = _deal_wide(wide_tiles, int(narrow_total / tiling.wide_cost), tiling)

    # Each crew's share of the narrow line is as its room, which counts in wide blocks.
    taken = np.diff(offsets(_costs(wide.items, tiling))[wide.bounds])
    room_up_to = np.maximum(load - taken - _start_cost(tiling), LEAST_ROOM).cumsum()
    crew_edges = np.zeros(tiling.crews + 1, np.int32)
    crew_edges[1:] = np.rint(narrow_total * room_up_to / room_up_to[-1])
    return _cut(narrow_tiles, narrow_costs, crew_edges, tiling), wide


def _deal_wide(tiles: Ints, other_work: int, tiling: Tiling) -> tuple[Dealt, int]:
    """Leave room for so much other work. Also returns a crew's load of the two together."""
    costs = _costs(tiles, tiling)
    load = _load(int(costs.sum()) + other_work, tiling)
    lengths, aligned_load = _aligned(costs, load, tiling.crews)
    return _cut(tiles, lengths, _even_edges(aligned_load, tiling), tiling), load


def _load(total: int, tiling: Tiling) -> int:
    return max(ceil_div(total, tiling.crews), 1)


def _start_cost(tiling: Tiling) -> int:
    """At least 1: a tile may have no keys, but must have a length."""
    return max(tree_pieces.TILE_COST // tiling.keys, 1)


def _costs(tiles: Ints, tiling: Tiling) -> Ints:
    keys: Ints = tiles[ITEM_END] - tiles[ITEM_START]
    return ceil_div(keys, tiling.keys) + _start_cost(tiling)


def _even_edges(load: int, tiling: Tiling) -> Ints:
    return np.arange(tiling.crews + 1, dtype=np.int32) * load


def _cut(tiles: Ints, lengths: Ints, crew_edges: Ints, tiling: Tiling) -> Dealt:
    """An item runs from one mark on the line to the next: a tile's edge or a crew's."""
    tile_edges = offsets(lengths)
    busy_crews = crew_edges.searchsorted(tile_edges[-1])
    marks = np.sort(np.concatenate([tile_edges, crew_edges[:busy_crews]]))
    item_begins = marks[:-1]
    tile_of_item = tile_edges.searchsorted(item_begins, "right") - 1
    tile_begins = tile_edges[tile_of_item]

    items = tiles[:, tile_of_item]
    ends = items[ITEM_START] + (marks[1:] - tile_begins) * tiling.keys
    items[ITEM_END] = np.minimum(ends, items[ITEM_END])
    items[ITEM_START] += (item_begins - tile_begins) * tiling.keys
    has_keys = items[ITEM_START] < items[ITEM_END]
    bounds = item_begins[has_keys].searchsorted(crew_edges).astype(np.int32)

    tile_of_crew = tile_edges.searchsorted(crew_edges[:-1], "right") - 1
    first_in_tile = crew_edges.searchsorted(tile_edges[tile_of_crew]).astype(np.int32)
    order_in_tile = np.arange(tiling.crews, dtype=np.int32) - first_in_tile
    return Dealt(items[:, has_keys], bounds, order_in_tile)


def _aligned(costs: Ints, load: int, crews: int) -> tuple[Ints, int]:
    """Round each tile's cost up to whole loads, if a slightly larger load leaves enough crews.

    A group's tiles read the same keys. Cut at the same places, all but one find them in the L2
    cache. Returns the tiles' lengths on the line, and the load to use.
    """
    if len(costs) >= crews:
        return costs, load
    most_growth = load * ALIGNED_GROWTH + 1 - load
    loads = (load + GROWTH_SHARES * most_growth).astype(np.int32)
    crews_per_tile = ceil_div(costs, loads[:, None])  # for each of those loads
    fitting = np.flatnonzero(crews_per_tile.sum(1) <= crews)
    if not len(fitting):
        return costs, load
    smallest = fitting[0]
    load = int(loads[smallest])
    return crews_per_tile[smallest] * load, load
