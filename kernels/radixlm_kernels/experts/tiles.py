"""How the experts' products are launched. `bench/experts.py --tune` times other choices."""

from math import inf
from typing import NamedTuple

from ..linear.strips import Layout

FEW_TOKENS = 2  # So many are not sorted by expert.


class Tile(NamedTuple):
    """What one block multiplies at a time."""

    pairs: int
    lines: int
    inputs: int
    warps: int
    stages: int


# Each row: up to how many pairs an expert has on average, the first product's tile, the second's.
# The row of 0 is for FEW_TOKENS.
FLOAT_TILES = [
    (0, Tile(16, 64, 64, 4, 4), Tile(16, 64, 128, 4, 4)),
    (6, Tile(16, 64, 128, 4, 4), Tile(16, 64, 128, 4, 3)),
    (18, Tile(32, 64, 128, 4, 3), Tile(32, 128, 64, 4, 3)),
    (56, Tile(64, 128, 64, 4, 4), Tile(64, 128, 64, 4, 3)),
    (inf, Tile(128, 256, 64, 8, 4), Tile(128, 128, 64, 4, 3)),
]
QUANTIZED_TILES = [
    (0, Tile(16, 64, 256, 4, 4), Tile(16, 64, 512, 4, 3)),
    (11, Tile(16, 64, 128, 4, 4), Tile(16, 64, 128, 4, 4)),
    (27, Tile(32, 128, 128, 4, 4), Tile(32, 128, 128, 4, 4)),
    (200, Tile(64, 128, 64, 4, 4), Tile(64, 128, 64, 4, 4)),
    (inf, Tile(128, 128, 64, 4, 4), Tile(128, 128, 64, 4, 4)),
]


def choose_tiles(kind: str, tokens: int, pairs_per_expert: float) -> tuple[Tile, Tile]:
    rows = FLOAT_TILES if kind == "float" else QUANTIZED_TILES
    load = 0 if tokens <= FEW_TOKENS else pairs_per_expert
    return next((first, second) for most, first, second in rows if load <= most)


def fit(tile: Tile, layout: Layout, itemsize: int, room: int) -> Tile:
    """The tile, cut down until it fits in so many bytes of shared memory."""
    while tile_bytes(tile, layout, itemsize) > room:
        if tile.inputs > 128:
            tile = tile._replace(inputs=tile.inputs // 2)
        elif tile.stages > 2:
            tile = tile._replace(stages=tile.stages - 1)
        else:
            tile = tile._replace(lines=tile.lines // 2)
    return tile


def tile_bytes(tile: Tile, layout: Layout, itemsize: int) -> int:
    """The most shared memory that a tile takes. ``itemsize`` is an input's."""
    weight_bits = layout.bits if layout.kind == "float" else 2 * layout.bits  # with their scales
    return tile.stages * tile.inputs * (tile.pairs * itemsize + tile.lines * weight_bits // 8)
