"""The event loop on which all of a backend's requests run."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable

import uvloop

from ..errors import BackendError

CLOSED = "The backend is closed"
CLOSE_SECONDS = 10  # for which `close` waits for the thread


class LoopThread:
    """An event loop in a thread of its own, which any thread can hand work to."""

    def __init__(self) -> None:
        self.loop = uvloop.new_event_loop()
        # Awaited as the loop closes, after its tasks are cancelled, the last added first.
        self.cleanups: list[Callable[[], Awaitable[None]]] = []
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._stopping = asyncio.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="radixlm-programs", daemon=True)
        self._thread.start()

    def is_current(self) -> bool:
        """Whether the caller is in the loop's own thread."""
        return threading.current_thread() is self._thread

    def soon(self, callback: Callable[..., object], *arguments: object) -> None:
        """Call ``callback`` on the loop.

        Either this raises, or the callback runs before the loop's tasks are cancelled.
        """
        if os.getpid() != self._pid:
            raise BackendError(
                "A backend cannot be used in a forked process. Make one there, or use threads."
            )
        with self._lock:
            if self._closed:
                raise BackendError(CLOSED)
            if self.is_current():
                self.loop.call_soon(callback, *arguments)
            else:
                self.loop.call_soon_threadsafe(callback, *arguments)

    def refuse_to_block(self, advice: str) -> None:
        """Raise if the caller, which is about to wait for the loop, is running on it."""
        if self.is_current():
            raise RuntimeError(f"This would block the loop that it waits for. {advice}")

    def close(self) -> None:
        """Cancel the loop's tasks, run its cleanups and end its thread."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if not self._closed:
                self.loop.call_soon_threadsafe(self._stopping.set)
            self._closed = True
        if not self.is_current():
            self._thread.join(CLOSE_SECONDS)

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
