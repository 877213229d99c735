"""Carries one request to a replica, and its reply back."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Hashable
from contextlib import aclosing
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..api.errors import ApiError
from ..common.errors import EngineError
from ..server.events import error_events
from ..server.http import error_response, wait_for_hang_up
from .forwarding import Forwarded, ReplyChunk, Ticket
from .routing_key import RoutingKey

TRIES = 2  # No more, since the request itself may be what makes a replica fail.
ANSWER_SECONDS = 5  # for a replica to say that it has a request. Ray itself would wait for ever.
SUSPECT_SECONDS = 10  # for which a replica that has failed a request is passed over
# A request needs a turn from when Ray is given it until a replica says that it has it. Given
# thousands at once, Ray would be late with every one of them.
TURNS = 64
TURN_SECONDS = 60  # the longest wait for a turn
# Ray cannot slow a replica's stream, so a reader that is this many bytes behind is cut off.
MOST_UNSENT = 16 * 2**20
RAY_ERRORS = (RayError, RayServeException)


class Traffic:
    """What a front's relays share: the way to the replicas, the turns, and who has failed."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle.options(method_name="stream", stream=True)
        self.relays: set[Relay] = set()  # those whose client is being answered
        self.unanswered: set[Relay] = set()  # those that have a turn, or have yet to get one
        self.served_at = -math.inf  # when a replica was last heard to serve
        self._turns = asyncio.Semaphore(TURNS)
        self._suspects: dict[Hashable, float] = {}  # each replica, and until when

    @property
    def waiting(self) -> int:
        """How many requests have no turn yet."""
        return max(len(self.unanswered) - TURNS, 0)

    async def take_turn(self, relay: "Relay") -> None:
        self.unanswered.add(relay)  # again, on a second try
        async with asyncio.timeout(TURN_SECONDS):
            await self._turns.acquire()

    def end_turn(self, relay: "Relay") -> None:
        self._turns.release()
        self.unanswered.discard(relay)

    def suspect(self, replica: Hashable) -> None:
        """Have a replica passed over for a while."""
        self._suspects[replica] = time.monotonic() + SUSPECT_SECONDS

    def suspects(self) -> set[Hashable]:
        """The replicas to pass over at present."""
        now = time.monotonic()
        self._suspects = {name: until for name, until in self._suspects.items() if until > now}
        return set(self._suspects)


class Relay(Response):
    """A response that is fetched from a replica.

    One task fetches the reply into a buffer, and `__call__` sends the client what has gathered
    there. Until the client has been sent something, another replica may be tried.
    """

    def __init__(self, traffic: Traffic, request: Forwarded, key: RoutingKey) -> None:
        super().__init__()
        self._traffic = traffic
        self._request = request
        self._key = key
        self._first_chunk: ReplyChunk | None = None  # It has the status and headers.
        self._unsent = bytearray()
        self._more = True  # until the last chunk is in the buffer
        self._news = asyncio.Event()  # set when the buffer gains a chunk
        self._fetching = asyncio.create_task(self._fetch())
        # Counted at once: a whole burst can be let in before the first of its tasks runs.
        traffic.unanswered.add(self)
        self._fetching.add_done_callback(lambda _: traffic.unanswered.discard(self))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(wait_for_hang_up(receive))
        watcher.add_done_callback(lambda _: self.fail(ApiError(499, "The client has hung up")))
        self._traffic.relays.add(self)
        try:
            await self._send_head(send)
            await self._send_body(send)
        finally:
            self._traffic.relays.discard(self)
            watcher.cancel()

    def fail(self, error: Exception) -> None:
        """End the reply with an error, unless it has ended. A stream gets it as its last event."""
        if not self._more:
            return
        self._fetching.cancel()
        if self._first_chunk is None:
            response = error_response(error, self._request.path)
            chunk = ReplyChunk(
                bytes(response.body),
                more=False,
                status=response.status_code,
                headers=tuple(response.raw_headers),
            )
        else:
            chunk = ReplyChunk(error_events(error, self._request.path), more=False)
        self._buffer(chunk)

    async def _send_head(self, send: Send) -> None:
        await self._news.wait()
        head = self._first_chunk
        assert head is not None
        await send({"type": "http.response.start", "status": head.status, "headers": head.headers})

    async def _send_body(self, send: Send) -> None:
        more = True
        while more:
            await self._news.wait()
            self._news.clear()
            body = bytes(self._unsent)
            self._unsent = bytearray()
            more = self._more  # It may change during the send.
            await send({"type": "http.response.body", "body": body, "more_body": more})

    def _buffer(self, chunk: ReplyChunk) -> None:
        if self._first_chunk is None:
            self._first_chunk = chunk
        self._unsent += chunk.body
        self._more = chunk.more
        self._news.set()

    async def _fetch(self) -> None:
        """Try replicas until one begins the reply. However this ends, the reply ends too."""
        avoid: set[Hashable] = set()
        cause = "The reply could not be relayed"
        try:
            for number in range(1, TRIES + 1):
                ticket = Ticket(self._key, avoid)
                try:
                    await self._try(ticket, is_last=number == TRIES)
                except (*RAY_ERRORS, TimeoutError) as error:
                    cause = _describe_failure(error)
                    self._traffic.suspect(ticket.replica)
                if self._first_chunk is not None:
                    break
                avoid.add(ticket.replica)
        finally:
            self.fail(EngineError(cause))

    async def _try(self, ticket: Ticket, *, is_last: bool) -> None:
        """Buffer one replica's reply. If it is full or down, only the last try passes that on."""
        async with aclosing(self._call_replica(ticket)) as chunks:
            async for chunk in chunks:
                if chunk.status == 503:
                    self._traffic.suspect(ticket.replica)
                else:
                    self._traffic.served_at = time.monotonic()
                if chunk.status in (429, 503) and not is_last:
                    return
                if len(self._unsent) > MOST_UNSENT and not self._has_known_length():
                    limit = f"{MOST_UNSENT // 2**20} MiB"
                    self.fail(EngineError(f"The client is over {limit} behind the stream"))
                    return
                self._buffer(chunk)

    def _has_known_length(self) -> bool:
        """Whether the reply is a whole one. That has a limit of its own, and comes all at once."""
        head = self._first_chunk
        return head is not None and b"content-length" in dict(head.headers)

    async def _call_replica(self, ticket: Ticket) -> AsyncGenerator[ReplyChunk, None]:
        """Give Ray the request, and yield the reply. Closing this early cancels the request."""
        traffic = self._traffic
        call = None
        more = True
        await traffic.take_turn(self)
        try:
            try:
                ticket.avoid |= traffic.suspects()
                call = traffic.handle.remote(ticket, self._request)
                async with asyncio.timeout(ANSWER_SECONDS):
                    chunk = await anext(call)
            finally:
                traffic.end_turn(self)
            while True:
                if chunk is not None:  # A None only says that the request has arrived.
                    more = chunk.more
                    yield chunk
                if not more:
                    return
                chunk = await anext(call)
        finally:
            ticket.ended.set_result(None)
            if more and call is not None:
                call.cancel()


def _describe_failure(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "No replica answered in time"
    return f"The replica failed ({type(error).__name__})"
