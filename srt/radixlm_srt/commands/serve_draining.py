"""An HTTP server that lets open requests finish when it is told to stop."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from types import FrameType
from typing import Protocol

import uvicorn
from starlette.types import ASGIApp

from ..common.errors import StartupError
from ..server.config import ServerConfig

SHUTTING_DOWN = "The server is shutting down"
# Longer than clients and load balancers keep a connection, so that they close it first.
KEEP_ALIVE_SECONDS = 75
LAST_WORDS_SECONDS = 5  # after the drain, for the errors to be sent before connections are cut


def cannot_listen(host: str, port: int, error: OSError) -> StartupError:
    return StartupError(
        f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port."
    )


class Work(Protocol):
    """What is behind the routes: a core, or the front of some replicas."""

    @property
    def open_jobs(self) -> int: ...

    def close(self, cause: str) -> None:
        """End every open request with an error."""


class DrainingServer(uvicorn.Server):
    """On SIGTERM or Ctrl-C, waits ``drain_seconds`` for open requests and then ends the work."""

    def __init__(self, app: ASGIApp, work: Work, config: ServerConfig) -> None:
        settings = uvicorn.Config(
            app,
            log_config=None,  # Its lines then have the form of ours.
            log_level=max(logging.WARNING, logging.getLogger("radixlm").level),
            access_log=False,
            server_header=False,
            ws="none",
            ssl_certfile=config.ssl_certfile,
            ssl_keyfile=config.ssl_keyfile,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=config.drain_seconds + LAST_WORDS_SECONDS,
        )
        super().__init__(settings)
        self._work = work
        self._host = config.host
        self._drain_seconds = config.drain_seconds

    def listen(self, listener: socket.socket) -> None:
        """Serve on a bound socket, and return after the shutdown."""
        gc.freeze()  # Later collections then skip all that was loaded at the start.
        host = f"[{self._host}]" if ":" in self._host else self._host
        _, port, *_ = listener.getsockname()
        try:
            listener.listen(self.config.backlog)
        except OSError as error:  # Two servers that start together can both bind one port.
            raise cannot_listen(host, port, error) from error
        scheme = "https" if self.config.is_ssl else "http"
        print(f"Serving on {scheme}://{host}:{port}", file=sys.stderr, flush=True)
        self.run([listener])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin to shut down or, on Ctrl-C during the wait, end the work at once."""
        if self.should_exit and sig == signal.SIGINT:
            asyncio.get_running_loop().call_soon_threadsafe(self._end_work)
        else:
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Wait for open requests. Those that outlast it get an error, not a cut connection."""
        if jobs := self._work.open_jobs:
            waiting = f"Waiting up to {self._drain_seconds} s for {jobs} requests."
            print(f"{waiting} Ctrl-C ends them now.", file=sys.stderr)
        asyncio.get_running_loop().call_later(self._drain_seconds, self._end_work)
        await super().shutdown(sockets)
        self._end_work()  # Even with no request open, a core may be starting.

    def _end_work(self) -> None:
        self._work.close(SHUTTING_DOWN)
