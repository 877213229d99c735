"""`radixlm serve`: takes the port, starts an engine or its replicas, and serves until a signal."""

import resource
import signal
import socket
import sys
from contextlib import suppress

from ..common.config import EngineConfig
from ..common.errors import EngineError
from ..frontend.frontend import Frontend
from ..server.app import create_app
from ..server.config import ServerConfig
from .serve_draining import DrainingServer, cannot_listen
from .serve_restarting import RestartingServer

UNREAD_SECONDS = 600  # A client that takes nothing for this long is cut off, which frees its reply.


def serve(engine_config: EngineConfig, config: ServerConfig) -> None:
    config.check_certificate()
    _raise_open_file_limit()
    # uvicorn takes the signal over while it runs, and raises it again once it has drained.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # The port is taken before the model loads, so that one in use is reported at once.
    with _bind(config.host, config.port) as listener:
        if config.replicas or config.ray_address:
            _serve_replicas(engine_config, config, listener)
        else:
            _serve_engine(engine_config, config, listener)


def _serve_engine(
    engine_config: EngineConfig, config: ServerConfig, listener: socket.socket
) -> None:
    config.make_profile_dir()
    frontend = Frontend(engine_config)
    server = RestartingServer(create_app(frontend, config), frontend.core, config)
    server.listen(listener)
    if server.gave_up:
        raise EngineError(server.gave_up)


def _serve_replicas(
    engine_config: EngineConfig, config: ServerConfig, listener: socket.socket
) -> None:
    from ..replicas.launch import running_replicas  # Ray is optional.

    with running_replicas(engine_config, config) as front:
        DrainingServer(front.app, front, config).listen(listener)


def _raise_open_file_limit() -> None:
    """Allow as many open files as may be: each stream holds one, and the usual limit is 1,024."""
    with suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _bind(host: str, port: int) -> socket.socket:
    """Make a socket that holds the port, but does not listen yet."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio turns Nagle's delay off only on sockets that name their protocol.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Only Linux has it. Connections inherit it.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * UNREAD_SECONDS)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise cannot_listen(host, port, error) from error
    return listener
