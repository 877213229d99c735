"""Tells when a body has appended all that it can for now."""

import asyncio
from contextlib import suppress

from ..waiting import Signal

QUIET_SECONDS = 0.002  # A body that appends nothing for so long is taken to be in a tool.
PURE_SECONDS = 1  # the same for a body whose whole trace has shown no tool
MOST_ROUNDS = 5  # of waiting for a body that goes on appending


class Pace:
    """The body's thread reports what it does, and the backend's loop waits for a pause."""

    def __init__(self, body_done: Signal) -> None:
        self.is_async = False
        self.is_pure = False
        self.appends = 0
        self._body_done = body_done
        self._awaited: Signal | None = None  # the last that the body blocked on
        self._paused = Signal()  # set the next time that it blocks or ends
        body_done.then(self._announce)

    def blocks_on(self, needed: Signal) -> None:
        self._awaited = needed
        self._announce()

    @property
    def is_blocked(self) -> bool:
        return self._awaited is not None and not self._awaited.is_set

    @property
    def will_pause(self) -> bool:
        """Whether it is known to block or end soon. An async body does not say when it waits."""
        return self.is_pure and not self.is_async and not self.is_blocked

    def _announce(self) -> None:
        paused = self._paused
        self._paused = Signal()
        paused.set()

    async def pause(self, callers_loop: asyncio.AbstractEventLoop | None) -> None:
        """Wait until the body has ended, waits for a value, or is busy with something else."""
        if self.is_async and callers_loop is None:
            return  # It shares this loop, so it is at an await.
        for _ in range(MOST_ROUNDS):
            paused = self._paused  # Taken first, so that nothing is missed.
            appends = self.appends
            if self._body_done.is_set or self.is_blocked:
                return
            seconds = PURE_SECONDS if self.will_pause else QUIET_SECONDS
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await paused.wait_async()
            if self.appends == appends:
                return
