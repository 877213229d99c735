"""Waiting, written once for threads and event loops: a generator yields each signal that it needs."""

import asyncio
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, Generic, NoReturn, TypeVar

T = TypeVar("T")
Signal = Future[None]
Steps = Generator[Signal, None, T]


def signal() -> Signal:
    future = Signal()
    future.set_running_or_notify_cancel()  # Otherwise one waiter that is cancelled would cancel it for all.
    return future


class Work(Generic[T]):
    """Ends once, in a result or an error."""

    result: T

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self.done = signal()
        self.news = self.done  # Streamed work has a new one for each part.

    def outcome(self) -> Steps[T]:
        if not self.done.done():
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
            if not (needed := next(steps)).done():
                await asyncio.wrap_future(needed)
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
