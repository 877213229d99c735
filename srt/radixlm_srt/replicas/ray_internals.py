"""Every use of a private name of Ray's. Ray has no public way to do any of these.

pyproject.toml pins the release that was tried, and a test checks each name. If one is renamed all
the same, its function raises: no Ray starts, and no port opens, without the change made here.

Ray is imported inside the functions, since `loopback` must set its environment first.
"""

from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def without_api_server() -> Iterator[None]:
    """Keep a Ray that starts in this block from running the dashboard's process.

    Even with the dashboard and statistics off, that process would ask the clouds' metadata servers
    where it is.
    """
    from ray._private import services

    def start_nothing(*arguments: Any, **options: Any) -> tuple[None, None]:
        return None, None  # no URL, and no process

    module: Any = services
    start_api_server = module.start_api_server
    module.start_api_server = start_nothing
    try:
        yield
    finally:
        module.start_api_server = start_api_server


def bind_replica_port_to(host: str) -> None:
    """Make Serve open this replica's gRPC port on one address, and not on every interface."""
    from ray.serve._private import replica

    module: Any = replica
    add_port = module.add_port_to_grpc_server

    def add_port_on_host(server: Any, address: str) -> Any:
        return add_port(server, address.replace("[::]", host))

    module.add_port_to_grpc_server = add_port_on_host


async def separate_results(broadcast: Any) -> list[Coroutine[Any, Any, Any]]:
    """Split the response to a handle's ``broadcast`` into one coroutine for each replica.

    Ray's public call gives either every result or none, so one silent replica would hide the rest.
    """
    results = await broadcast._fetch_replica_results_async()
    return [result.get_async() for result in results]
