"""Runs all of a program's requests on one event loop, while its body goes on in the caller's thread."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from .backends import Backend, Complete

T = TypeVar("T")


class Executor:
    def __init__(self, loop: asyncio.AbstractEventLoop, complete: Complete) -> None:
        self.complete = complete
        self.started: list[Future[Any]] = []
        self._loop = loop

    def start(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        async def run() -> T:
            return await work()

        if self._loop.is_closed():
            raise RuntimeError("The program has ended, so its state can only be read")
        self.started.append(asyncio.run_coroutine_threadsafe(run(), self._loop))
        return self.started[-1]


@contextmanager
def execution(backend: Backend) -> Iterator[Executor]:
    """Ends when everything started has ended. On an exception, Ctrl-C too, that work is cancelled."""
    ready, stop = Future[Executor](), Future[None]()

    async def main() -> None:
        async with backend._connect() as complete:
            ready.set_result(Executor(asyncio.get_running_loop(), complete))
            await asyncio.wrap_future(stop)
            unfinished = asyncio.all_tasks() - {asyncio.current_task()}
            for task in unfinished:
                task.cancel()
            await asyncio.gather(*unfinished, return_exceptions=True)

    with ThreadPoolExecutor(1, "radixlm-program") as thread:
        try:
            running = thread.submit(asyncio.run, main())
            either: list[Future[Any]] = [ready, running]
            if ready not in wait(either, return_when=FIRST_COMPLETED).done:
                running.result()  # Raises why the backend could not connect.
            executor = ready.result()
            yield executor
            wait(executor.started)
        finally:
            stop.set_result(None)
