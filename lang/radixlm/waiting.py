"""Waiting, written once for threads and event loops: a generator yields each signal that it needs."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, Generic, NoReturn, TypeVar

T = TypeVar("T")


class Signal:
    """An event that any thread can set once, and that threads and loops can wait for.

    A run makes several, and a concurrent Future would cost it more than all else that it does.
    """

    __slots__ = ("_callbacks", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._callbacks: deque[Callable[[], object]] = deque()

    def set(self) -> None:
        self.is_set = True
        with suppress(IndexError):
            while self._callbacks:
                self._callbacks.popleft()()  # Popping is atomic, so each runs once even if two threads get here.

    def then(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        if self.is_set:
            self.set()

    def wait(self) -> None:
        if not self.is_set:
            (lock := threading.Lock()).acquire()
            self.then(lock.release)
            lock.acquire()

    async def wait_async(self) -> None:
        loop, thread = asyncio.get_running_loop(), threading.get_ident()
        future = loop.create_future()

        def wake() -> None:
            if threading.get_ident() != thread:
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(wake)
            elif not future.done():
                future.set_result(None)

        self.then(wake)
        await future


Steps = Generator[Signal, None, T]


class Work(Generic[T]):
    """Ends once, in a result or an error."""

    result: T

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self.done = Signal()
        self.news = self.done  # Streamed work has a new one for each part.

    def outcome(self) -> Steps[T]:
        if not self.done.is_set:
            yield self.done
        if self.error:
            raise self.error
        return self.result


def blocking(steps: Steps[T], wait: Callable[[Signal], None]) -> T:
    try:
        while True:
            wait(next(steps))
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


async def awaiting(steps: Steps[T]) -> T:
    try:
        while True:
            await next(steps).wait_async()
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


class Pending(Generic[T]):
    """What a read gives in an async body. Used without ``await``, it raises rather than pass for the value."""

    def __init__(self, steps: Steps[T]) -> None:
        self._steps: Steps[T] | None = steps

    def __await__(self) -> Generator[Any, None, T]:
        steps, self._steps = self._steps, None
        if steps is None:
            raise RuntimeError("This read has been awaited already. Keep its value, or read it again.")
        return awaiting(steps).__await__()

    def _refuse(self, *arguments: object) -> NoReturn:
        raise TypeError('In an async program, a read must be awaited: write `await s["name"]`')

    __str__ = __format__ = __bool__ = __eq__ = __iter__ = __contains__ = __add__ = __radd__ = _refuse
    __hash__ = object.__hash__
