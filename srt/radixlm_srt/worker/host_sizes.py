"""Sizes the tier in host memory."""

from bisect import bisect_right

from ..common.errors import StartupError
from ..scheduler.windows import most_held
from .pool_sizes import Costs

STAGED_BYTES = 2**26  # of each buffer through which copies go, unless one slot is larger
# Each lane has a stream and a buffer. With two, one transfers while the other unpacks.
LOAD_LANES = 2
STORE_LANES = 1
FEWEST_RESUME_POINTS = 4  # whose windows or states the tier can hold
HOST_SHARE = 0.9  # of the host's free memory, at most
MOST_TOKENS = 2**31 - 2  # Slots are 32 bits wide.
BOOKKEEPING_BYTES = 16  # for each token


def staged_rows(row_bytes: int) -> int:
    return max(STAGED_BYTES // max(row_bytes, 1), 1)


def staging_bytes(costs: Costs) -> int:
    """What the copies take on the device: a buffer for each lane and pool."""
    rows = (costs.per_token, _extra_bytes(costs))
    lanes = LOAD_LANES + STORE_LANES
    return lanes * sum(staged_rows(row_bytes) * row_bytes for row_bytes in rows)


def host_extras(tokens: int, costs: Costs, window: int) -> int:
    """How many window slots or states go with ``tokens``: as many bytes as the tokens take."""
    per_extra = _extra_bytes(costs)
    if not per_extra:
        return 0
    if not costs.per_token:  # Every layer has a window.
        return tokens
    fewest = FEWEST_RESUME_POINTS * (most_held(window) if window else 1)
    return min(max(tokens * costs.per_token // per_extra, fewest), tokens)


def check_host_memory(tokens: int, costs: Costs, window: int, free: int) -> None:
    """Refuse a tier that does not fit in ``free`` bytes, which are one rank's share."""

    def size(count: int) -> int:
        extras = host_extras(count, costs, window) * _extra_bytes(costs)
        return count * (costs.per_token + BOOKKEEPING_BYTES) + extras

    room = max(int(free * HOST_SHARE), 0)
    if size(tokens) <= room and tokens <= MOST_TOKENS:
        return
    fits = bisect_right(range(1, MOST_TOKENS + 1), room, key=size)
    raise StartupError(
        f"host_kv_tokens={tokens} takes {size(tokens) / 2**30:.1f} GiB of the host's memory, "
        f"and {room / 2**30:.1f} GiB can be had. Set it to {fits} or less."
    )


def _extra_bytes(costs: Costs) -> int:
    return costs.per_window_token or costs.per_state
