"""Tells the runtime which programs have ended, so that it need not keep their text cached."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from ..errors import BackendError
from .loop import LoopThread

GATHER_SECONDS = 0.05  # for which ended leases are gathered into one request
SEND_SECONDS = 2  # after which such a request is given up


class Leases:
    """The leases of one backend's programs. If a release fails, the lease expires by itself."""

    def __init__(self, send: Callable[[list[str]], Awaitable[None]], loop: LoopThread) -> None:
        self._send = send
        self._live: set[str] = set()
        self._ended: list[str] = []  # and not yet sent
        self._sender: asyncio.Task[None] | None = None
        loop.cleanups.append(self._release_all)

    def hold(self, lease: str) -> None:
        """Note that a request carries this lease, so that closing the backend releases it."""
        self._live.add(lease)

    def release(self, lease: str) -> None:
        self._live.discard(lease)
        self._ended.append(lease)
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._keep_sending())

    async def _release_all(self) -> None:
        self._ended += self._live
        await self._send_ended()

    async def _keep_sending(self) -> None:
        while self._ended:
            await asyncio.sleep(GATHER_SECONDS)
            await self._send_ended()

    async def _send_ended(self) -> None:
        leases = self._ended.copy()
        if not leases:
            return
        with suppress(BackendError, TimeoutError):
            await asyncio.wait_for(self._send(leases), SEND_SECONDS)
        del self._ended[: len(leases)]  # More may have ended meanwhile.
