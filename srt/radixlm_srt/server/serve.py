"""`radixlm serve`: takes the port, starts the engine, and drains on SIGTERM."""

import asyncio
import gc
import logging
import resource
import signal
import socket
import sys
from contextlib import suppress
from types import FrameType

import uvicorn

from ..config import EngineConfig
from ..core_client import CoreClient
from ..errors import StartupError
from ..runtime import Runtime
from .app import ServerConfig, create_app

SHUTTING_DOWN = "The server is shutting down"
KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep a connection, so that they close it first


def serve(engine_config: EngineConfig, config: ServerConfig) -> None:
    if config.api_key is not None and not config.api_key.strip():
        raise StartupError("The API key is empty. Give one, or leave it out to serve without.")
    if config.profile_dir:
        config.profile_dir.mkdir(parents=True, exist_ok=True)
    with suppress(ValueError, OSError):  # Each stream holds a socket, and the usual soft limit is 1,024.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # uvicorn takes the signal over while it runs, and raises it again once it has drained.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with _bind(config.host, config.port) as listener:
        runtime = Runtime(engine_config)
        settings = uvicorn.Config(
            create_app(runtime, config),
            log_level=logging.WARNING,
            access_log=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=config.drain_seconds + 5,
        )
        gc.freeze()
        listener.listen(settings.backlog)
        host = f"[{config.host}]" if ":" in config.host else config.host
        print(f"Serving on http://{host}:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
        DrainingServer(settings, runtime.core, config.drain_seconds).run([listener])


class DrainingServer(uvicorn.Server):
    """When the wait is over it ends the core, so that open requests get an error and not a cut connection."""

    def __init__(self, settings: uvicorn.Config, core: CoreClient, seconds: int) -> None:
        super().__init__(settings)
        self._core, self._seconds = core, seconds

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT:
            self._core.close(SHUTTING_DOWN)
        else:
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if jobs := self._core.open_jobs:
            print(f"Waiting up to {self._seconds} s for {jobs} requests. Ctrl-C ends them now.", file=sys.stderr)
        asyncio.get_running_loop().call_later(self._seconds, self._core.close, SHUTTING_DOWN)
        await super().shutdown(sockets)


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is reported at once."""
    # asyncio turns Nagle's delay off only on sockets that name their protocol.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise StartupError(f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port.") from error
    return listener
