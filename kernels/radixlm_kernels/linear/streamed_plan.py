"""How a streamed product is cut into tiles, and those dealt to blocks.

A tile is some lines by some tokens, and goes through their columns in steps. All tiles' steps lie
end to end, and each block takes an equal length. So a tile may be cut into pieces.

Rules choose most plans. A quantised product of over `NARROW_TOKENS` has many more to choose from,
and takes the one of the least cost.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from ..arrays import ceil_div

WARP_LINES = 16
GROUP_WARPS = 4
GROUP_LINES = GROUP_WARPS * WARP_LINES
TOKEN_UNIT = 16
MOST_TOKENS = 256  # of a tile
NARROW_TOKENS = 128  # of a tile, if three groups' sums are to fit the registers

MOST_SHARERS = 4  # A block takes at least this part of a tile,
MOST_PIECES = MOST_SHARERS + 1  # whose ends need not be where the blocks' are.

# The rules' limits, as measured on an H100.
FEWEST_STEPS = 8  # of a block, for a cut to pay
# A block reads all of its tile's inputs. That outlasts the weights if the tile is low, or is long.
FEWEST_WARPS = 3
MOST_TOKEN_STEPS = 64 * MOST_TOKENS  # tokens times steps, of a whole tile of one group
UNCUT_STEPS = 16  # Lines of no more are too short to cut.
HALVED_STEPS = 48  # For lines of no more, it is cheaper to halve a wide tile's tokens first.
POWER_TOKENS = 192  # With more, a plain product is held back by the card's power limit.
BUSY_SHARE = 0.95  # Quantised tiles stay whole if they keep this part of the multiprocessors busy.

# The terms of the cost, fitted to timings on an H200. The unit is one step's work on one sum.
LINE_COST = 64  # of reading a step of one line
TOKEN_COST = 16  # of reading a step of one token
JOIN_COST = 16  # of joining one sum's pieces
POWER_SHARE = 0.5  # At its power limit, the card slows with all blocks' work, not only the longest.
# Where tiles are cut at different places, blocks read different inputs at one time.
UNALIGNED_FACTOR = 1.05
CACHED_TOKEN_STEPS = 2**17  # Those inputs must then fit the L2 cache. This is 32 MiB.


class Product(NamedTuple):
    """All that a plan depends on."""

    tokens: int
    lines: int
    steps: int  # of a line
    multiprocessors: int


class Plan(NamedTuple):
    warps: int  # of a block, that have lines in a tile
    tokens: int  # of a tile
    token_tiles: int
    line_tiles: int
    crew_blocks: int
    crews: int
    wave_steps: int  # of all crews together
    all_steps: int
    share_steps: int  # that a crew takes after the waves
    band: int = 4

    @property
    def blocks(self) -> int:
        return self.crews * self.crew_blocks


class _Tiles(NamedTuple):
    """A product, in tiles of one shape."""

    warps: int
    tokens: int
    token_tiles: int
    line_tiles: int
    steps: int  # of each
    crew_blocks: int
    most_crews: int

    @classmethod
    def of(
        cls, product: Product, warps: int, token_tiles: int = 1, crew_blocks: int = 1
    ) -> "_Tiles":
        tokens, lines, steps, multiprocessors = product
        line_tiles = ceil_div(lines, crew_blocks * warps * WARP_LINES)
        width = _width(tokens, token_tiles)
        crews = multiprocessors // crew_blocks
        return cls(warps, width, token_tiles, line_tiles, steps, crew_blocks, crews)

    @property
    def total(self) -> int:
        return self.token_tiles * self.line_tiles

    def plan(self, share_steps: int, waves: int = 0) -> Plan:
        all_steps = self.total * self.steps
        crews = self.most_crews if waves else ceil_div(all_steps, share_steps)
        shape = (self.warps, self.tokens, self.token_tiles, self.line_tiles)
        wave_steps = waves * crews * self.steps
        return Plan(*shape, self.crew_blocks, crews, wave_steps, all_steps, share_steps)

    def aligned_steps(self, parts: int, waves: int = 0) -> int:
        """A share, if it has whole parts of tiles. ``parts`` must divide a tile's steps."""
        left = self.total - waves * self.most_crews
        return ceil_div(left * parts, self.most_crews) * self.steps // parts

    def unaligned_steps(self, waves: int = 0) -> int:
        """A share, if tiles may be cut anywhere."""
        left = self.total - waves * self.most_crews
        share = ceil_div(left * self.steps, self.most_crews)
        return max(share, _piece_steps(self.steps, MOST_SHARERS))


@cache
def plan_plain(product: Product) -> Plan:
    """For weights that are not widened: whole tiles, of a height that leaves no block idle."""
    tokens, lines, steps, multiprocessors = product
    waves = ceil_div(lines, 2 * GROUP_LINES * multiprocessors)
    warps = ceil_div(lines, WARP_LINES * waves * multiprocessors)
    tiles = _Tiles.of(product, warps)
    is_long = warps <= GROUP_WARPS and tiles.tokens * steps > MOST_TOKEN_STEPS
    if warps < FEWEST_WARPS or is_long:
        return _plan_cuts(product)
    if tokens > POWER_TOKENS:
        # Two full groups use the least energy, which is worth leaving some multiprocessors idle.
        token_tiles = 2 if warps <= GROUP_WARPS else 1
        tiles = _Tiles.of(product, 2 * GROUP_WARPS, token_tiles)
    return tiles.plan(tiles.aligned_steps(1))


def _plan_cuts(product: Product) -> Plan:
    """Cut all tiles at the same places, so that blocks read the same inputs at the same time."""
    tokens, lines, steps, multiprocessors = product
    groups = 1 if 2 * ceil_div(lines, GROUP_LINES) <= multiprocessors else 2
    token_tiles = 2 if tokens > NARROW_TOKENS and steps <= HALVED_STEPS else 1
    tiles = _Tiles.of(product, groups * GROUP_WARPS, token_tiles)
    sharers = 1 if steps <= UNCUT_STEPS else min(multiprocessors // tiles.total, MOST_SHARERS)
    return tiles.plan(_piece_steps(steps, sharers))


@cache
def plan_widened(product: Product) -> Plan:
    """For quantised weights. Multiplying takes the time, so tiles have whole groups of warps.

    A tile's width decides its height, and up to `MOST_TOKENS` one tile takes all the tokens. So a
    start that runs each such width has compiled every tile.
    """
    tokens, lines, steps, multiprocessors = product
    tall_blocks = MOST_SHARERS * ceil_div(lines, 3 * GROUP_LINES)
    may_be_tall = tall_blocks >= BUSY_SHARE * multiprocessors

    def in_tiles(token_tiles: int) -> _Tiles:
        groups = 3 if may_be_tall and _width(tokens, token_tiles) <= NARROW_TOKENS else 2
        return _Tiles.of(product, groups * GROUP_WARPS, token_tiles)

    if tokens > NARROW_TOKENS:
        fewest = ceil_div(tokens, MOST_TOKENS)
        most = 2 * fewest if fewest > 1 else 1  # Yet narrower tiles would widen too often.
        choices = [in_tiles(token_tiles) for token_tiles in range(fewest, most + 1)]
        none_empty = [each for each in choices if (each.token_tiles - 1) * each.tokens < tokens]
        costed = [pair for each in none_empty for pair in _costed_plans(each, multiprocessors)]
        return min(costed)[1]

    tiles = in_tiles(1)
    waves = ceil_div(tiles.total, multiprocessors)
    if tiles.total >= BUSY_SHARE * waves * multiprocessors:
        return tiles.plan(waves * steps)
    return tiles.plan(tiles.unaligned_steps())


def _costed_plans(tiles: _Tiles, multiprocessors: int) -> Iterator[tuple[float, Plan]]:
    """Each way to deal these tiles, after its cost."""
    lines = tiles.warps * WARP_LINES
    sums = lines * tiles.tokens
    step_cost = sums + LINE_COST * lines + TOKEN_COST * tiles.tokens
    mean_steps = tiles.total * tiles.steps / multiprocessors

    def costed(block_steps: int, factor: float) -> tuple[float, Plan]:
        cost = step_cost * (factor * block_steps + POWER_SHARE * mean_steps)
        if block_steps % tiles.steps:
            cost += JOIN_COST * sums
        return cost, tiles.plan(block_steps)

    for parts in range(1, MOST_SHARERS + 1):
        if tiles.steps % parts == 0:
            yield costed(tiles.aligned_steps(parts), factor=1)
    if tiles.token_tiles * tiles.tokens * tiles.steps <= CACHED_TOKEN_STEPS:
        yield costed(tiles.unaligned_steps(), UNALIGNED_FACTOR)


def _piece_steps(steps: int, sharers: int) -> int:
    """A block's part of a tile that so many share, unless that is too short to pay."""
    return max(ceil_div(steps, sharers), min(FEWEST_STEPS, steps))


def _width(tokens: int, token_tiles: int) -> int:
    return ceil_div(tokens, token_tiles * TOKEN_UNIT) * TOKEN_UNIT
