"""Waiting, written once for threads and event loops.

Whatever may have to wait is a generator that yields each `Signal` that it needs, and returns its
value. `blocking` drives such a generator in a thread, and `awaiting` drives it on a loop.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from contextvars import copy_context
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
        # Popping is atomic, so each callback runs once even if two threads get here.
        with suppress(IndexError):
            while self._callbacks:
                callback = self._callbacks.popleft()
                callback()

    def then(self, callback: Callable[[], object]) -> None:
        """Call ``callback`` when the signal is set, or at once if it has been."""
        self._callbacks.append(callback)
        if self.is_set:
            self.set()

    def wait(self) -> None:
        if self.is_set:
            return
        gate = threading.Lock()
        gate.acquire()
        self.then(gate.release)
        gate.acquire()  # Blocks until the callback releases it.

    async def wait_async(self) -> None:
        loop = asyncio.get_running_loop()
        loop_thread = threading.get_ident()
        future = loop.create_future()

        def wake() -> None:
            if threading.get_ident() != loop_thread:
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(wake)
            elif not future.done():
                future.set_result(None)

        self.then(wake)
        await future


Waits = Generator[Signal, None, T]


class Work(Generic[T]):
    """Something that ends once, in a result or an error."""

    result: T

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self.done = Signal()
        # Set at the next change. Streamed work has a new one for each piece of its text.
        self.news = self.done

    def outcome(self) -> Waits[T]:
        """Wait for the end, then give the result or raise the error."""
        if not self.done.is_set:
            yield self.done
        if self.error:
            raise self.error
        return self.result


def blocking(waits: Waits[T], wait: Callable[[Signal], None]) -> T:
    """Get the generator's value in this thread, calling ``wait`` on each signal."""
    try:
        while True:
            wait(next(waits))
    except StopIteration as end:
        value: T = end.value
        return value


async def awaiting(waits: Waits[T]) -> T:
    """Get the generator's value on the running loop."""
    try:
        while True:
            await next(waits).wait_async()
    except StopIteration as end:
        value: T = end.value
        return value


async def in_own_thread(function: Callable[[], T], name: str) -> T:
    """Await a plain function, which sees this context.

    In a pool, as with `asyncio.to_thread`, functions that wait would hold up those they wait for.
    """
    work = Work[T]()

    def run() -> None:
        try:
            work.result = function()
        except BaseException as error:
            work.error = error
        work.done.set()

    threading.Thread(target=copy_context().run, args=[run], name=name, daemon=True).start()
    return await awaiting(work.outcome())


class Pending(Generic[T]):
    """What a read gives in an async body.

    Used without ``await``, it raises rather than pass for the value.
    """

    def __init__(self, waits: Waits[T]) -> None:
        self._waits: Waits[T] | None = waits

    def __await__(self) -> Generator[Any, None, T]:
        waits = self._waits
        if waits is None:
            raise RuntimeError(
                "This read has been awaited already. Keep its value, or read it again."
            )
        self._waits = None
        return awaiting(waits).__await__()

    def _refuse(self, *arguments: object) -> NoReturn:
        raise TypeError('In an async program, a read must be awaited: write `await s["name"]`')

    __str__ = __format__ = __add__ = __radd__ = _refuse
    __bool__ = __eq__ = __iter__ = __contains__ = _refuse
    __hash__ = object.__hash__
