"""`radixlm serve`: takes the port, starts the engine, restarts its core, and drains on SIGTERM."""

import asyncio
import gc
import logging
import math
import resource
import signal
import socket
import sys
import time
from contextlib import suppress
from types import FrameType
from typing import Protocol

import uvicorn
from starlette.types import ASGIApp

from ..common.config import EngineConfig
from ..common.errors import EngineError, StartupError
from ..frontend.core_client import CoreClient
from ..frontend.frontend import Frontend
from ..server.app import create_app
from ..server.config import ServerConfig

SHUTTING_DOWN = "The server is shutting down"
KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep a connection, so that they close it first
UNREAD_SECONDS = 600  # A client that takes nothing for this long is cut off, which frees its reply.
RESTART_MINUTES = 10
PAUSE_SECONDS = 10  # for each restart that has failed, since its cause may pass

logger = logging.getLogger("radixlm")


class Work(Protocol):
    """What is behind the routes."""

    @property
    def open_jobs(self) -> int: ...

    def close(self, cause: str) -> None:
        """End every open request with an error."""


def serve(engine_config: EngineConfig, config: ServerConfig) -> None:
    with suppress(ValueError, OSError):  # Each stream holds a socket, and the usual soft limit is 1,024.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # uvicorn takes the signal over while it runs, and raises it again once it has drained.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with _bind(config.host, config.port) as listener:
        if config.replicas or config.ray_address:
            from ..replicas.launch import running_replicas

            with running_replicas(engine_config, config) as front:
                DrainingServer(front.app, front, config).listen(listener)
        else:
            config.make_profile_dir()
            frontend = Frontend(engine_config)
            (server := RestartingServer(create_app(frontend, config), frontend.core, config)).listen(listener)
            if server.gave_up:
                raise EngineError(server.gave_up)


class DrainingServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, work: Work, config: ServerConfig) -> None:
        settings = uvicorn.Config(
            app,
            log_level=logging.WARNING,
            access_log=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=config.drain_seconds + 5,
        )
        super().__init__(settings)
        self._work, self._host, self._seconds = work, config.host, config.drain_seconds

    def listen(self, listener: socket.socket) -> None:
        gc.freeze()
        listener.listen(self.config.backlog)
        host = f"[{self._host}]" if ":" in self._host else self._host
        print(f"Serving on http://{host}:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
        self.run([listener])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT:
            asyncio.get_running_loop().call_soon_threadsafe(self._work.close, SHUTTING_DOWN)
        else:
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """When the wait is over it ends the work, so that open requests get an error and not a cut connection."""
        if jobs := self._work.open_jobs:
            print(f"Waiting up to {self._seconds} s for {jobs} requests. Ctrl-C ends them now.", file=sys.stderr)
        asyncio.get_running_loop().call_later(self._seconds, self._work.close, SHUTTING_DOWN)
        await super().shutdown(sockets)
        self._work.close(SHUTTING_DOWN)  # A core may be starting.


class RestartingServer(DrainingServer):
    def __init__(self, app: ASGIApp, core: CoreClient, config: ServerConfig) -> None:
        super().__init__(app, core, config)
        self._core, self._max_restarts = core, config.max_restarts
        self._restart: asyncio.Task[None] | None = None
        self._restarted_at: list[float] = []
        self.gave_up: str | None = None

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls this ten times a second, and shuts down once it returns true."""
        if self._core.failure and not self.should_exit and (self._restart is None or self._restart.done()):
            now, cause = time.monotonic(), self._core.failure.rstrip(".")
            self._restarted_at = [at for at in self._restarted_at if at > now - 60 * RESTART_MINUTES]
            if len(self._restarted_at) >= self._max_restarts:
                limit = f"--max-restarts is {self._max_restarts} in {RESTART_MINUTES} minutes"
                self.gave_up = f"{cause}. It is not restarted: {limit}."
                return True
            logger.error("%s. Restarting it.", cause)
            self._restart = asyncio.create_task(self._restart_core())
        return await super().on_tick(counter)

    async def _restart_core(self) -> None:
        failures = self._restarted_at.count(math.inf)
        self._restarted_at.append(math.inf)  # One that fails counts until one succeeds, however long each takes.
        await asyncio.sleep(PAUSE_SECONDS * failures)
        try:
            await asyncio.to_thread(self._core.restart)
        except (StartupError, OSError) as error:
            self._core.failure = f"The core could not be restarted: {error}"
        else:
            self._restarted_at = [min(at, time.monotonic()) for at in self._restarted_at]
            logger.warning("The core is serving again, with an empty cache.")


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is reported at once."""
    # asyncio turns Nagle's delay off only on sockets that name their protocol.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux's. Connections inherit it.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * UNREAD_SECONDS)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise StartupError(f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port.") from error
    return listener
