"""Where a call's news waits for its reader, a thread or an event loop alike."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress

from ..common.errors import EngineError, GenerationError
from ..common.messages import Update
from ..common.outputs import Output
from .choice import Choice

Waiter = threading.Event | asyncio.Future[None]


class Mailbox:
    """Between the thread that hears from the core and a call's reader.

    News piles up in the choices, not in a queue, so a slow reader gets fewer and larger parts and costs
    no more memory than its result.
    """

    def __init__(self, choices: list[Choice], abort_jobs: Callable[[list[int]], None]) -> None:
        self.choices = choices
        self._abort_jobs = abort_jobs
        self._lock = threading.Lock()
        self._running = len(choices)
        self._news: dict[Choice, None] = {}
        self._failure: str | None = None
        self._waiter: Waiter | None = None
        self._whole = False

    def put(self, choice: Choice, update: Update) -> Waiter | None:
        """Returns whom to wake, so that the caller can wake a whole step's readers at once."""
        with self._lock:
            if choice.finish_reason:  # The core ran on until it heard of a stop string.
                return None
            choice.feed(update)
            if choice.finish_reason:
                self._running -= 1
                if not update.finish:
                    self._abort_jobs([choice.job.id])
            if update.token is not None or update.finish:
                self._news[choice] = None
            if self._waiter is None or (self._whole and self._running):
                return None
            waiter, self._waiter = self._waiter, None
            return waiter

    def abort(self) -> None:
        """Takes no lock: the garbage collector may call it, in a thread that holds this one or any other."""
        if self._running:
            self._abort_jobs([choice.job.id for choice in self.choices if not choice.finish_reason])

    def fail(self, cause: str) -> None:
        with self._lock:
            self._failure = cause if self._running else None
            waiter, self._waiter = self._waiter, None
        wake([waiter] if waiter else [])

    def get(self, whole: bool) -> list[Output]:
        """Wait for news or, if ``whole``, for the end. Empty once everything has been taken."""
        try:
            while (outputs := self._take(whole, event := threading.Event())) is None:
                event.wait()
        except BaseException:  # Ctrl-C too.
            self.abort()
            raise
        return outputs

    async def get_async(self, whole: bool) -> list[Output]:
        try:
            while (outputs := self._take(whole, future := asyncio.get_running_loop().create_future())) is None:
                await future
        except BaseException:  # Cancellation too.
            self.abort()
            raise
        return outputs

    def _take(self, whole: bool, waiter: Waiter) -> list[Output] | None:
        with self._lock:
            if self._failure:
                raise EngineError(self._failure)
            ready = list(self._news)
            if self._running:
                ready = [] if whole else [c for c in ready if c.error or not c.scores or c.scores.complete]
                if not ready:
                    self._waiter, self._whole = waiter, whole
                    return None
            for choice in ready:
                del self._news[choice]
            outputs = [choice.take() for choice in sorted(ready, key=lambda choice: choice.index)]
        if failed := next((choice for choice in ready if choice.error), None):
            raise GenerationError(f"Request {failed.index} failed: {failed.error}", outputs)
        return outputs


def wake(waiters: Iterable[Waiter]) -> None:
    by_loop = defaultdict(list)
    for waiter in waiters:
        if isinstance(waiter, threading.Event):
            waiter.set()
        else:
            by_loop[waiter.get_loop()].append(waiter)
    for loop, futures in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
