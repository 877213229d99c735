"""Has a state's text computed while its next call still waits for a tool or for another state."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from ..backends.loop import LoopThread
from ..carry import Carry
from ..contents import Contents
from ..errors import BackendError
from ..history import EMPTY, History
from ..ir import Call, ForkPath, Item
from ..waiting import awaiting
from .forecast import Forecast, has_result
from .pace import Pace

IDLE_SECONDS = 0.005  # for which the body has appended nothing
FEWEST_CHARACTERS = 400  # Less text is not worth a request.

Compute = Callable[[History, Carry, ForkPath], Awaitable[None]]


class Tip(NamedTuple):
    """A state as it was after an append."""

    history: History
    call_count: int
    last_call: Call | None
    carry: Carry


class Prefetcher:
    """The body's thread says what it appends. All else happens on the backend's loop.

    Nothing here can fail a run: whatever is wrong with a text, its call will meet it too.
    """

    def __init__(self, loop: LoopThread, pace: Pace, forecast: Forecast, compute: Compute) -> None:
        self._loop = loop
        self._pace = pace
        self._forecast = forecast
        self._compute = compute
        self._tips: dict[ForkPath, Tip] = {}  # of the states that have grown since the last look
        self._sent: dict[ForkPath, History] = {}  # what of each the runtime has, or is to get
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_watching = False
        self._is_stopped = False

    def appended(self, contents: Contents) -> None:
        tip = Tip(contents.history, contents.call_count, contents.last_call, contents.carry)
        self._tips[contents.path] = tip
        if not self._is_watching:
            self._is_watching = True
            self._loop.soon(self._look_later)

    def will_be_sent(self, call: Call) -> None:
        """A fork's call also computes the text that the fork has inherited."""
        for depth in range(len(call.path)):
            if tip := self._tips.get(call.path[:depth]):
                self._sent[call.path[:depth]] = tip.history

    def stop(self) -> None:
        """The body has ended, so every call that will ever be made is on its way."""
        self._is_stopped = True
        self._tips.clear()
        with suppress(BackendError):  # A closed backend has cancelled them.
            for task in list(self._tasks):
                self._loop.soon(task.cancel)

    def _look_later(self) -> None:
        self._loop.loop.call_later(IDLE_SECONDS, self._look, self._pace.appends)

    def _look(self, earlier_appends: int) -> None:
        if self._is_stopped:
            return
        if self._pace.appends != earlier_appends or self._pace.will_pause:
            self._look_later()
            return
        self._is_watching = False
        with suppress(KeyError):
            while True:
                path, tip = self._tips.popitem()  # This is atomic, and the body may add more.
                self._start(path, tip)

    def _start(self, path: ForkPath, tip: Tip) -> None:
        start = len(tip.last_call.before) + 1 if tip.last_call else 0
        items = tip.history.since(start)
        if upcoming := self._forecast.after(path, tip.call_count):
            items = upcoming.items
        known = list(takewhile(_is_known, items))
        sent = self._sent.get(path, EMPTY).since(start)
        if _characters(known) - _characters(sent) < FEWEST_CHARACTERS:
            return
        base = tip.last_call.before.plus(tip.last_call) if tip.last_call else EMPTY
        history = base.extended(known)
        self._sent[path] = history
        task = asyncio.create_task(self._compute_in_turn(history, tip, path))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _compute_in_turn(self, history: History, tip: Tip, path: ForkPath) -> None:
        with suppress(Exception):
            if tip.last_call:
                await awaiting(tip.last_call.outcome())
            if not self._is_stopped and not self._forecast.is_due(path, tip.call_count + 1):
                await self._compute(history, tip.carry, path)


def _is_known(item: Item) -> bool:
    return not isinstance(item, Call) or has_result(item)


def _characters(items: list[Item]) -> int:
    return sum(len(item) for item in items if isinstance(item, str))
