"""Where a call's news waits for its reader, a thread or an event loop alike.

`Mailbox.put` runs for every token, and so do the ways to get the news when the reader streams.
"""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import attrgetter

from ..common.errors import EngineError, GenerationError, TooCostlyError
from ..common.messages import Update
from ..common.outputs import Output
from .choice import Choice

Waiter = threading.Event | asyncio.Future[None]  # what a thread waits on, or a task

TICK_SECONDS = 0.25
_BY_INDEX = attrgetter("index")


class Mailbox:
    """Passes one call's outputs from the thread that hears from the core to the call's reader.

    News piles up in the choices, not in a queue, so a slow reader gets fewer and larger parts and
    costs no more memory than its result.
    """

    def __init__(self, choices: list[Choice], abort_jobs: Callable[[list[int]], None]) -> None:
        self.choices = choices
        self._abort_jobs = abort_jobs
        self._lock = threading.Lock()
        self._running = len(choices)
        self._with_news: dict[Choice, None] = {}  # an ordered set
        self._failure: str | None = None
        self._waiter: Waiter | None = None
        self._waiter_wants_whole = False

    def put(self, choice: Choice, update: Update) -> Waiter | None:
        """Feed an update to its choice, and return whom to wake, if anyone.

        The caller does the waking, so that it can wake a whole step's readers at once.
        """
        with self._lock:
            if choice.finish_reason:  # The core ran on until it heard of a stop string.
                return None
            choice.feed(update)
            if choice.finish_reason:
                self._running -= 1
                if not update.finish:  # It met a stop string, and the core must be told.
                    self._abort_jobs([choice.job.id])
            if update.token is not None or update.finish:
                self._with_news[choice] = None

            waiter = self._waiter
            if waiter is None or (self._waiter_wants_whole and self._running):
                return None
            self._waiter = None
            return waiter

    def abort(self) -> None:
        """Ask the core to end the jobs that are still running.

        It takes no lock: the garbage collector may call it, in a thread that holds this one or any
        other.
        """
        if self._running:
            self._abort_jobs([choice.job.id for choice in self.choices if not choice.finish_reason])

    def abort_some(self, choices: Iterable[Choice]) -> None:
        self._abort_jobs([choice.job.id for choice in choices])

    def fail(self, cause: str) -> None:
        """Make the reader raise `EngineError`, unless every choice has finished."""
        with self._lock:
            self._failure = cause if self._running else None
            waiter = self._waiter
            self._waiter = None
        if waiter:
            wake([waiter])

    def get(self, whole: bool, on_tick: Callable[[], None] | None = None) -> list[Output]:
        """Wait for news or, if ``whole``, for the end. Empty once everything has been taken.

        Meanwhile ``on_tick`` is called a few times a second, in this thread.
        """
        try:
            while True:
                event = threading.Event()
                outputs = self._take(whole, event)
                if outputs is not None:
                    return outputs
                while on_tick and not event.wait(TICK_SECONDS):
                    on_tick()
                event.wait()
        except BaseException:  # Ctrl-C too.
            self.abort()
            raise

    async def get_async(self, whole: bool) -> list[Output]:
        """`get` for an event loop."""
        try:
            while True:
                future = asyncio.get_running_loop().create_future()
                outputs = self._take(whole, future)
                if outputs is not None:
                    return outputs
                await future
        except BaseException:  # Cancellation too.
            self.abort()
            raise

    def _take(self, whole: bool, waiter: Waiter) -> list[Output] | None:
        """Take the outputs that are ready, or leave ``waiter`` to be woken and return None."""
        with self._lock:
            if self._failure:
                raise EngineError(self._failure)
            if not self._running:
                ready = list(self._with_news)
            elif whole:
                ready = []
            else:  # A choice's first part carries its prompt's scores, so it waits for them.
                ready = [
                    choice
                    for choice in self._with_news
                    if choice.error or not choice.scores or choice.scores.complete
                ]
            if self._running and not ready:
                self._waiter = waiter
                self._waiter_wants_whole = whole
                return None
            for choice in ready:
                del self._with_news[choice]
            outputs = [choice.take() for choice in sorted(ready, key=_BY_INDEX)]

        for choice in ready:
            if choice.error:
                raise failure_of(choice, outputs)
        return outputs


def failure_of(choice: Choice, outputs: list[Output]) -> GenerationError:
    """The error of a choice that failed as it ran."""
    kind = TooCostlyError if choice.is_at_fault else GenerationError
    return kind(f"Request {choice.index} failed: {choice.error}", outputs)


def wake(waiters: Iterable[Waiter]) -> None:
    """Wake readers, with one call to each event loop however many of them wait in it."""
    futures_by_loop = defaultdict(list)
    for waiter in waiters:
        if isinstance(waiter, threading.Event):
            waiter.set()
        else:
            futures_by_loop[waiter.get_loop()].append(waiter)
    for loop, futures in futures_by_loop.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():  # Its reader may have been cancelled.
            future.set_result(None)
