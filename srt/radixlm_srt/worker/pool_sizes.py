"""Sizes the main pool and those of windows and of states, which share what memory is left."""

from bisect import bisect_right
from typing import NamedTuple

from ..common.errors import StartupError
from ..scheduler.windows import most_held

MAX_KV_TOKENS = 2**24
# By default the pools fill together when requests are so many windows long. Shorter ones run
# out of window slots first, and longer ones out of main slots.
WINDOWS_PER_REQUEST = 6
# No more is of use than so many windows for each row: its own, and others to resume from.
WINDOWS_PER_ROW = 3
STATES_PER_ROW = 3  # Likewise: its own, and checkpoints.
STATES_SHARE = 0.5  # of the pools' memory, at most, by default
FEWEST_STATES = 2  # a request's own, and one to resume from


class Costs(NamedTuple):
    """What the pools take, in bytes."""

    per_position: int  # of the context
    per_token: int  # in the main pool
    per_window_token: int
    per_state: int


class PoolSizes(NamedTuple):
    """The pools of a model whose widest window is ``window``, or 0 if it has none."""

    costs: Costs
    context: int
    window: int
    rows: int
    step_tokens: int
    wanted_window_tokens: int | None
    wanted_state_slots: int | None
    is_pool_given: bool  # whether the user chose the main pool's size

    def window_tokens(self, kv_tokens: int) -> int:
        """The size of the pool of windows that goes with a main pool."""
        if not self.window:
            return 0
        if kv_tokens <= self.window:  # No request could outgrow its window.
            return kv_tokens
        held = most_held(self.window)
        if self.wanted_window_tokens:
            if self.wanted_window_tokens <= min(held, kv_tokens - 1):
                raise StartupError(f"window_tokens must be over {held} for this model's window.")
            return min(self.wanted_window_tokens, kv_tokens)
        useful = WINDOWS_PER_ROW * self.rows * held + self.step_tokens
        if self.is_pool_given:
            return min(useful, kv_tokens)
        request_length = min(WINDOWS_PER_REQUEST * self.window, self.context)
        balanced = kv_tokens * self.window // request_length + held + self.step_tokens
        return min(useful, balanced, kv_tokens)

    def pool_bytes(self, kv_tokens: int) -> int:
        in_windows = self.window_tokens(kv_tokens) * self.costs.per_window_token
        return kv_tokens * self.costs.per_token + in_windows

    def tokens_that_fit(self, room: int) -> int:
        """The largest main pool in ``room``. The context shrinks to it, where it is smaller."""
        return bisect_right(range(MAX_KV_TOKENS + 1), room, key=self._total_bytes) - 1

    def state_slots(self, room: int, usual_room: int, kv_tokens: int) -> int:
        """The size of the pool of states, which leaves ``room`` for ``kv_tokens`` if it can.

        ``usual_room`` is what the pools would share if the user had chosen no size.
        """
        if not self.costs.per_state:
            return 0
        if self.wanted_state_slots:
            if self.wanted_state_slots < FEWEST_STATES:
                raise StartupError(f"state_slots must be at least {FEWEST_STATES}.")
            return self.wanted_state_slots
        own_room = min(int(usual_room * STATES_SHARE), room - self._total_bytes(kv_tokens))
        fits = own_room // self.costs.per_state - 1
        return max(min(fits, STATES_PER_ROW * self.rows), FEWEST_STATES)

    def state_bytes(self, state_slots: int) -> int:
        return (state_slots + 1) * self.costs.per_state  # with the empty state

    def _total_bytes(self, kv_tokens: int) -> int:
        positions = min(self.context, kv_tokens)
        return self.pool_bytes(kv_tokens) + positions * self.costs.per_position
