"""The layout of tree attention's work list, which `tree_plan` writes and `tree_kernels` reads.

The list is one array of int32, in four sections that point into each other by index:

1. A record for each **crew**. A crew is one block of threads for every KV head. All crews run at
   once, and each works through its own items.
2. The bounds of each token's **partials**. A partial is one token's attention over one item's
   keys. Token t has those from ``bounds[t]`` up to ``bounds[t + 1]``, which are merged at the end.
3. A record for each **item**: a range of one row's keys, and the queries that attend over it.
4. A record for each of those **queries**.
"""

from typing import NamedTuple

CREW_NARROW_START = 0  # the index in the list of the crew's first narrow item
CREW_NARROW_END = 1  # Each end must directly follow its start.
CREW_WIDE_START = 2
CREW_WIDE_END = 3
CREW_WIDE_TURN = 4  # 0 if the wide items come first, 1 if second
CREW_FIELDS = 5

ITEM_ROW = 0  # the row whose slots hold the keys
ITEM_START = 1  # the position of the first key
ITEM_END = 2
ITEM_FIRST = 3  # the index in the list of the item's first query
ITEM_COUNT = 4  # how many queries it has
ITEM_FIELDS = 5

QUERY_TOKEN = 0  # its index among the step's tokens
QUERY_POSITION = 1  # It sees no key after this one.
QUERY_PARTIAL = 2  # which partial to write
QUERY_FIELDS = 3


class Tiling(NamedTuple):
    """What the planner needs to know of the kernel's `tiles`."""

    narrow: int  # the most tokens in a narrow tile
    wide: int  # the most tokens in a wide tile
    keys: int  # how many are read at a time
    crews: int
    wide_cost: float | None = None  # of a key in a wide tile, if a narrow one's is 1
