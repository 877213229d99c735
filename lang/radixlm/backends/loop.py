"""The event loop on which all of a backend's requests run."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable

import uvloop

from ..errors import BackendError

CLOSED = "The backend is closed"


class LoopThread:
    def __init__(self) -> None:
        self.loop = uvloop.new_event_loop()
        self.cleanups: list[Callable[[], Awaitable[None]]] = []
        self._pid, self._lock, self._stopping = os.getpid(), threading.RLock(), asyncio.Event()
        self.closed = False
        self.thread = threading.Thread(target=self._run, name="radixlm-programs", daemon=True)
        self.thread.start()

    def soon(self, callback: Callable[..., object], *arguments: object) -> None:
        """Either this raises, or the callback runs before the loop's tasks are cancelled."""
        if os.getpid() != self._pid:
            raise BackendError("A backend cannot be used in a forked process. Make one there, or use threads.")
        with self._lock:
            if self.closed:
                raise BackendError(CLOSED)
            here = threading.current_thread() is self.thread
            (self.loop.call_soon if here else self.loop.call_soon_threadsafe)(callback, *arguments)

    def refuse_to_block(self, advice: str) -> None:
        if threading.current_thread() is self.thread:
            raise RuntimeError(f"This would block the loop that it waits for. {advice}")

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if not self.closed:
                self.loop.call_soon_threadsafe(self._stopping.set)
            self.closed = True
        if threading.current_thread() is not self.thread:
            self.thread.join(10)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        await self._stopping.wait()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for cleanup in reversed(self.cleanups):
            await cleanup()
