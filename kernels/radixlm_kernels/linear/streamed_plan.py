"""How a streamed product is cut into tiles, and those dealt to crews.

A crew is one block, or a pair of blocks that read their inputs together. A tile is some lines for
each of them by some tokens, and goes through their columns in steps.

While more tiles are left than there are pairs, each pair takes a whole one: that is a wave. The
other tiles' steps lie end to end, and each crew takes an equal share. So these may be cut.

Rules choose the plans of few tokens. A quantised product of over `NARROW_TOKENS`, or a plain one of
over `MOST_TOKENS`, has many more to choose from, and takes the one of the least cost.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from ..arrays import ceil_div

WARP_LINES = 16
GROUP_WARPS = 4
GROUP_LINES = GROUP_WARPS * WARP_LINES
TOKEN_UNIT = 16
MOST_TOKENS = 256  # of a tile
NARROW_TOKENS = 128  # of a tile, if three groups' sums are to fit the registers
PLAIN_PAIR_TOKENS = (160, 192, 224, 256)  # of a tile. They are few, since a start compiles each.
PLAIN_PAIR_SIZES = tuple(2 * width for width in PLAIN_PAIR_TOKENS)  # of steps that take each tile

MOST_SHARERS = 4  # A crew takes at least this part of a tile,
MOST_PIECES = MOST_SHARERS + 1  # whose ends need not be where the shares' are.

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
PLAIN_STEP = 0.5  # of a quantised one, in its time and in its inputs' bytes
LINE_COST = 64  # of reading a step of one line
TOKEN_COST = 16  # of reading a step of one token
JOIN_COST = 12  # of joining one sum's pieces
POWER_SHARE = 0.5  # At its power limit, the card slows with all blocks' work, not only the longest.
# Where tiles are cut at different places, crews read different inputs at one time, and join more.
UNALIGNED_FACTOR = 1.05
UNALIGNED_JOIN_COST = 16
CACHED_TOKEN_STEPS = 2**17  # Those inputs must then fit the L2 cache. This is 32 MiB.


class Product(NamedTuple):
    """All that a plan depends on."""

    tokens: int
    lines: int
    steps: int  # of a line
    multiprocessors: int


class Tile(NamedTuple):
    """The kernel is compiled for each."""

    warps: int  # of a block, that have lines in it
    tokens: int
    crew_blocks: int

    @property
    def is_paired(self) -> bool:
        return self.crew_blocks == 2


class Plan(NamedTuple):
    tile: Tile
    token_tiles: int
    line_tiles: int
    blocks: int
    wave_steps: int  # of all crews together
    all_steps: int
    share_steps: int


class _Tiles(NamedTuple):
    """A product, in tiles of one shape."""

    tile: Tile
    token_tiles: int
    line_tiles: int
    steps: int  # of each
    most_crews: int

    @classmethod
    def of(
        cls, product: Product, warps: int, token_tiles: int = 1, crew_blocks: int = 1
    ) -> "_Tiles":
        return cls(
            Tile(warps, _width(product.tokens, token_tiles), crew_blocks),
            token_tiles,
            line_tiles=ceil_div(product.lines, crew_blocks * warps * WARP_LINES),
            steps=product.steps,
            most_crews=product.multiprocessors // crew_blocks,
        )

    @property
    def total(self) -> int:
        return self.token_tiles * self.line_tiles

    @property
    def last_tile_start(self) -> int:
        return (self.token_tiles - 1) * self.tile.tokens

    @property
    def waves(self) -> int:
        return (self.total - 1) // self.most_crews if self.tile.is_paired else 0

    @property
    def after_waves(self) -> int:
        return self.total - self.waves * self.most_crews

    def plan(self, share_steps: int) -> Plan:
        all_steps = self.total * self.steps
        crews = self.most_crews if self.waves else ceil_div(all_steps, share_steps)
        return Plan(
            self.tile,
            self.token_tiles,
            self.line_tiles,
            blocks=crews * self.tile.crew_blocks,
            wave_steps=self.waves * crews * self.steps,
            all_steps=all_steps,
            share_steps=share_steps,
        )

    def aligned_steps(self, parts: int) -> int:
        """A share, if it has whole parts of tiles. ``parts`` must divide a tile's steps."""
        return ceil_div(self.after_waves * parts, self.most_crews) * self.steps // parts

    def unaligned_steps(self) -> int:
        """A share, if tiles may be cut anywhere."""
        share = ceil_div(self.after_waves * self.steps, self.most_crews)
        return max(share, _piece_steps(self.steps, MOST_SHARERS))


@cache
def plan_plain(product: Product) -> Plan:
    """For weights that are not widened. Few tokens take whole tiles that leave no block idle."""
    tokens, lines, steps, multiprocessors = product
    if tokens > MOST_TOKENS:
        return _plan_plain_pairs(product)
    rounds = ceil_div(lines, 2 * GROUP_LINES * multiprocessors)
    warps = ceil_div(lines, WARP_LINES * rounds * multiprocessors)
    tiles = _Tiles.of(product, warps)
    is_long = warps <= GROUP_WARPS and tiles.tile.tokens * steps > MOST_TOKEN_STEPS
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


def _plan_plain_pairs(product: Product) -> Plan:
    """Tokens that fit two tiles take two. So a start that runs `PLAIN_PAIR_SIZES` compiles all."""

    def in_tiles(width: int) -> _Tiles:
        token_tiles = ceil_div(product.tokens, width)
        padded = product._replace(tokens=token_tiles * width)
        return _Tiles.of(padded, 2 * GROUP_WARPS, token_tiles, crew_blocks=2)

    halves = [width for width in PLAIN_PAIR_TOKENS if 2 * width >= product.tokens]
    widths = [min(halves)] if halves else PLAIN_PAIR_TOKENS
    return _cheapest(map(in_tiles, widths), PLAIN_STEP)


@cache
def plan_widened(product: Product) -> Plan:
    """For quantised weights. Multiplying takes the time, so tiles have whole groups of warps.

    A tile's width decides its height and its crew, and up to `MOST_TOKENS` one tile takes all the
    tokens. So a start that runs each such width has compiled every tile.
    """
    tokens, lines, steps, multiprocessors = product
    tall_blocks = MOST_SHARERS * ceil_div(lines, 3 * GROUP_LINES)
    may_be_tall = tall_blocks >= BUSY_SHARE * multiprocessors

    def in_tiles(token_tiles: int) -> _Tiles:
        if _width(tokens, token_tiles) > NARROW_TOKENS:
            return _Tiles.of(product, 2 * GROUP_WARPS, token_tiles, crew_blocks=2)
        groups = 3 if may_be_tall else 2
        return _Tiles.of(product, groups * GROUP_WARPS, token_tiles)

    if tokens > NARROW_TOKENS:
        fewest = ceil_div(tokens, MOST_TOKENS)
        most = 2 * fewest if fewest > 1 else 1  # Yet narrower tiles would widen too often.
        choices = [in_tiles(token_tiles) for token_tiles in range(fewest, most + 1)]
        none_empty = [each for each in choices if each.last_tile_start < tokens]
        return _cheapest(none_empty, step_size=1)

    tiles = in_tiles(1)
    rounds = ceil_div(tiles.total, multiprocessors)
    if tiles.total >= BUSY_SHARE * rounds * multiprocessors:
        return tiles.plan(rounds * steps)
    return tiles.plan(tiles.unaligned_steps())


def _cheapest(choices: Iterable[_Tiles], step_size: float) -> Plan:
    _, plan = min(costed for tiles in choices for costed in _costed_plans(tiles, step_size))
    return plan


def _costed_plans(tiles: _Tiles, step_size: float) -> Iterator[tuple[float, Plan]]:
    """Each way to deal these tiles, after its cost."""
    warps, tokens, crew_blocks = tiles.tile
    lines = warps * WARP_LINES
    sums = lines * tokens
    step_cost = step_size * (sums + LINE_COST * lines + TOKEN_COST * tokens / crew_blocks)
    mean_steps = tiles.total * tiles.steps / tiles.most_crews

    def costed(share_steps: int, factor: float, join_cost: int) -> tuple[float, Plan]:
        longest_steps = tiles.waves * tiles.steps + factor * share_steps
        cost = step_cost * (longest_steps + POWER_SHARE * mean_steps)
        if share_steps % tiles.steps:
            cost += join_cost * sums
        return cost, tiles.plan(share_steps)

    for parts in range(1, MOST_SHARERS + 1):
        if tiles.steps % parts == 0:
            yield costed(tiles.aligned_steps(parts), factor=1, join_cost=JOIN_COST)
    if tiles.token_tiles * tokens * tiles.steps * step_size <= CACHED_TOKEN_STEPS:
        yield costed(tiles.unaligned_steps(), UNALIGNED_FACTOR, UNALIGNED_JOIN_COST)


def _piece_steps(steps: int, sharers: int) -> int:
    """A block's part of a tile that so many share, unless that is too short to pay."""
    return max(ceil_div(steps, sharers), min(FEWEST_STEPS, steps))


def _width(tokens: int, token_tiles: int) -> int:
    return ceil_div(tokens, token_tiles * TOKEN_UNIT) * TOKEN_UNIT
