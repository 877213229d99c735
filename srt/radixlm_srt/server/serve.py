"""`radixlm serve`: takes the port, starts the engine, and drains on SIGTERM."""

import gc
import logging
import resource
import signal
import socket
import sys
from contextlib import suppress

import uvicorn

from ..config import EngineConfig
from ..errors import StartupError
from ..runtime import Runtime
from .app import ServerConfig, create_app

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
            timeout_graceful_shutdown=config.drain_seconds,
        )
        gc.freeze()
        listener.listen(settings.backlog)
        host = f"[{config.host}]" if ":" in config.host else config.host
        print(f"Serving on http://{host}:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
        uvicorn.Server(settings).run([listener])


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
