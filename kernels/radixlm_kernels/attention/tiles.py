"""The sizes in which the Triton attentions take their work, by head size and by GPU.

`bench/attention.py --tune` times others. A block has 227 KiB of shared memory on Hopper, or 113
if two share a multiprocessor, and 99 on the smallest cards.
"""

from typing import NamedTuple

from ..launch import BLACKWELL, HOPPER
from .interface import Heads


class Tile(NamedTuple):
    """Queries that go through their keys together."""

    lines: int  # one for each of its tokens' query heads that read one KV head
    keys: int  # how many are read at a time
    stages: int  # how many such reads are under way or in use

    def tokens(self, heads: Heads) -> int:
        return max(self.lines // heads.per_kv, 1)


class TreeTiles(NamedTuple):
    """Narrow tiles serve decoding rows at the speed of memory. Wide ones serve groups and spans."""

    narrow: Tile
    wide: Tile
    warps: int
    blocks: int  # for each multiprocessor
    wide_cost: float | None = None  # of a key in a wide tile, if a narrow one's is 1, as measured
    # The narrow tile's stages in a step of one or two tokens. A kernel with over 48 KiB of shared
    # memory shrinks the L1 cache for the vector products that overlap it, which slows their loads.
    few_stages: int | None = None


class PromptTiles(NamedTuple):
    tile: Tile
    warps: int


def tree_tiles(size: int, fp8: bool, major: int) -> TreeTiles:
    """For heads of that size, on a GPU whose compute capability starts with ``major``."""
    if major == HOPPER and not fp8:
        return _measured_tree_tiles(size)
    if size <= 128:
        keys = 64 if major in (HOPPER, BLACKWELL) else 32
        narrow_keys = 2 * keys if fp8 else keys
        return TreeTiles(Tile(16, narrow_keys, 3), Tile(64, keys, 3), warps=4, blocks=2)
    if major != HOPPER:
        if size <= 256:
            return TreeTiles(Tile(16, 32, 3), Tile(32, 32, 3), warps=8, blocks=1)
        return TreeTiles(Tile(16, 16, 3), Tile(32, 16, 2), warps=8, blocks=1)
    # float8 is widened in registers, which leaves fewer of them for a tile's sums.
    if size <= 256:
        return TreeTiles(Tile(16, 64, 4), Tile(64, 64, 3), warps=8, blocks=1)
    return TreeTiles(Tile(16, 32, 4), Tile(32, 32, 4), warps=8, blocks=1)


def _measured_tree_tiles(size: int) -> TreeTiles:
    """For 16-bit keys on Hopper."""
    if size <= 128:
        return TreeTiles(
            Tile(16, 64, 3), Tile(64, 64, 3), warps=4, blocks=2, wide_cost=0.8, few_stages=2
        )
    if size <= 256:
        return TreeTiles(
            Tile(16, 32, 4), Tile(64, 32, 2), warps=4, blocks=2, wide_cost=1.6, few_stages=2
        )
    return TreeTiles(Tile(16, 32, 3), Tile(64, 32, 2), warps=8, blocks=1, wide_cost=1.6)


def prompt_tiles(size: int, fp8: bool, major: int) -> PromptTiles:
    """As many lines as the registers hold, since each key that is read serves them all."""
    if major != HOPPER:
        if size <= 128:
            return PromptTiles(Tile(128, 32, 3), warps=4)
        if size <= 256:
            return PromptTiles(Tile(64, 16, 3), warps=4)
        return PromptTiles(Tile(32, 16, 2), warps=8)
    if size <= 64:
        return PromptTiles(Tile(64, 64, 3), warps=4)
    if size <= 128:
        return PromptTiles(Tile(128, 64, 3), warps=8)
    if size <= 256:
        return PromptTiles(Tile(128, 32, 4) if fp8 else Tile(128, 64, 2), warps=8)
    return PromptTiles(Tile(32, 32, 4) if fp8 else Tile(64, 32, 2), warps=8)
