"""What passes between the front, the router and a replica."""

from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple

from .routing_key import RoutingKey

Headers = tuple[tuple[bytes, bytes], ...]


class Forwarded(NamedTuple):
    """An HTTP request, as a replica is sent it."""

    method: str
    path: str
    body: bytes = b""
    query: bytes = b""
    request_id: str = ""


class ReplyChunk(NamedTuple):
    """Some bytes of an HTTP reply.

    Only a reply's first chunk has its status and headers. A stream's first waits for a token.
    """

    body: bytes
    more: bool  # whether another follows
    status: int = 0
    headers: Headers = ()


class Answer(NamedTuple):
    """One replica's whole reply to a request that all of them were sent."""

    replica: str
    reply: ReplyChunk


class Ticket:
    """One try at a request, shared by the relay and the router.

    It reaches the router as the first argument of the call to a replica.
    """

    def __init__(self, key: RoutingKey, avoid: set[Hashable]) -> None:
        self.key = key
        self.avoid = avoid  # the replicas to pass over
        self.replica: Hashable = None  # the router's choice, once it has made one
        self.asked = 0  # how many times Ray has asked the router about it
        self.ended: Future[None] = Future()  # set by the relay

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty tuple, so that the replica is sent nothing of it."""
        return tuple, ()
