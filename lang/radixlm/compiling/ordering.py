"""Starts a batch's programs in the order of their prompts, so that a shared text is still cached.

The runtime does the same among the requests that it has, but those are only the first few hundred.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from ..body import Launch


class Held(NamedTuple):
    key: tuple[str, ...]
    launch: Launch


class PrefixOrder:
    """Holds runs back, and hands them to ``begin`` in sorted groups."""

    def __init__(self, begin: Callable[[Callable[[], None]], None], group_size: int) -> None:
        self._begin = begin
        self._group_size = group_size
        self._held: list[Held] = []

    def add(self, launch: Launch, key: tuple[str, ...]) -> None:
        """A run without a key starts at once."""
        if not key:
            self._begin(launch.start)
            return
        self._held.append(Held(key, launch))
        if len(self._held) >= self._group_size:
            self.start_all()

    def start_all(self) -> None:
        held = sorted(self._held, key=attrgetter("key"))
        self._held = []
        for _key, (state, start) in held:
            try:
                self._begin(start)
            except Exception as error:  # The batch is to wait for it, so it has to end.
                state._run.end_body(error=error)
