"""An HTTP server that restarts its engine's core when that fails."""

import asyncio
import logging
import time

from starlette.types import ASGIApp

from ..common.errors import StartupError
from ..frontend.core_client import CoreClient
from ..server.config import ServerConfig
from .serve_draining import DrainingServer

RESTART_MINUTES = 10  # the time within which --max-restarts counts
PAUSE_SECONDS = 10  # before a restart, for each one that has failed, since its cause may pass

logger = logging.getLogger("radixlm")


class RestartingServer(DrainingServer):
    """Restarts a failed core. Past ``max_restarts`` it shuts down, with the cause in `gave_up`."""

    def __init__(self, app: ASGIApp, core: CoreClient, config: ServerConfig) -> None:
        super().__init__(app, core, config)
        self.gave_up: str | None = None
        self._core = core
        self._max_restarts = config.max_restarts
        self._restart: asyncio.Task[None] | None = None
        # A restart that fails counts until one succeeds, however long each takes. Only then is it
        # given a time, from which it ages.
        self._attempts = 0  # since the core last served
        self._restarted_at: list[float] = []

    async def on_tick(self, counter: int) -> bool:
        """Restart the core if it has failed, and return whether to shut down.

        uvicorn calls this ten times a second.
        """
        restarting = self._restart is not None and not self._restart.done()
        if self._core.failure and not self.should_exit and not restarting:
            cause = self._core.failure.rstrip(".")
            if self._count_recent_restarts() >= self._max_restarts:
                limit = f"--max-restarts is {self._max_restarts} in {RESTART_MINUTES} minutes"
                self.gave_up = f"{cause}. It is not restarted: {limit}."
                return True
            logger.error("%s. Restarting it.", cause)
            self._restart = asyncio.create_task(self._restart_core())
        return await super().on_tick(counter)

    def _count_recent_restarts(self) -> int:
        since = time.monotonic() - 60 * RESTART_MINUTES
        self._restarted_at = [moment for moment in self._restarted_at if moment > since]
        return len(self._restarted_at) + self._attempts

    async def _restart_core(self) -> None:
        pause = PAUSE_SECONDS * self._attempts
        self._attempts += 1
        await asyncio.sleep(pause)
        try:
            await asyncio.to_thread(self._core.restart)
        except (StartupError, OSError) as error:
            self._core.failure = f"The core could not be restarted: {error}"
            return
        self._restarted_at += [time.monotonic()] * self._attempts
        self._attempts = 0
        logger.warning("The core is serving again, with an empty cache.")
