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
from ..server.http import error_events, error_response, wait_for_hang_up
from .forwarding import Forwarded, Part, Ticket
from .prompts import Prompt

ANSWER_SECONDS = 5  # for a replica to say that it has a request. Ray itself would wait for ever.
SUSPECT_SECONDS = 10  # for which a replica that has failed a request is passed over
UNANSWERED = 64  # requests that Ray holds at once. With thousands, it would be late with every one of them.
TURN_SECONDS = 60  # the longest wait to be among those
MOST_UNSENT = 16 * 2**20  # Ray cannot slow a replica's stream, so a reader this many bytes behind is cut off.
RAY_ERRORS = (RayError, RayServeException)


class Traffic:
    """What a front's relays share."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle.options(method_name="stream", stream=True)
        self.relays: set[Relay] = set()
        self.turns = asyncio.Semaphore(UNANSWERED)
        self.unanswered: set[Relay] = set()  # those that have a turn, or have yet to get one
        self.served_at = -math.inf
        self._suspects: dict[Hashable, float] = {}

    @property
    def waiting(self) -> int:
        return max(len(self.unanswered) - UNANSWERED, 0)

    def suspect(self, replica: Hashable) -> None:
        self._suspects[replica] = time.monotonic() + SUSPECT_SECONDS

    def suspects(self) -> set[Hashable]:
        now = time.monotonic()
        self._suspects = {replica: until for replica, until in self._suspects.items() if until > now}
        return set(self._suspects)


class Relay(Response):
    """Until the client has been sent something, another replica may be tried. Only one: a request may be the cause."""

    def __init__(self, traffic: Traffic, request: Forwarded, prompt: Prompt) -> None:
        super().__init__()
        self._traffic, self._request, self._prompt = traffic, request, prompt
        self._head: Part | None = None
        self._unsent, self._more, self._news = bytearray(), True, asyncio.Event()
        self._fetching = asyncio.create_task(self._fetch())
        # Counted at once: a whole burst can be let in before the first of its tasks runs.
        traffic.unanswered.add(self)
        self._fetching.add_done_callback(lambda _: traffic.unanswered.discard(self))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(wait_for_hang_up(receive))
        watcher.add_done_callback(lambda _: self.fail(ApiError(499, "The client has hung up")))
        self._traffic.relays.add(self)
        try:
            await self._news.wait()
            assert self._head is not None
            await send({"type": "http.response.start", "status": self._head.status, "headers": self._head.headers})
            more = True
            while more:
                await self._news.wait()
                self._news.clear()
                body, more, self._unsent = bytes(self._unsent), self._more, bytearray()
                await send({"type": "http.response.body", "body": body, "more_body": more})
        finally:
            self._traffic.relays.discard(self)
            watcher.cancel()

    def fail(self, error: Exception) -> None:
        if not self._more:
            return
        self._fetching.cancel()
        if self._head is None:
            response = error_response(error)
            self._add(Part(bytes(response.body), False, response.status_code, tuple(response.raw_headers)))
        else:
            self._add(Part(error_events(error), False))

    def _add(self, part: Part) -> None:
        self._head, self._more = self._head or part, part.more
        self._unsent += part.body
        self._news.set()

    async def _fetch(self) -> None:
        avoid, cause = set[Hashable](), "The reply could not be relayed"
        try:
            for last in (False, True):
                ticket = Ticket(self._prompt, avoid)
                try:
                    await self._try(ticket, last)
                except (*RAY_ERRORS, TimeoutError) as error:
                    late = isinstance(error, TimeoutError)
                    cause = "No replica answered in time" if late else f"The replica failed ({type(error).__name__})"
                    self._traffic.suspect(ticket.replica)
                if self._head:
                    break
                avoid.add(ticket.replica)
        finally:
            self.fail(EngineError(cause))

    async def _try(self, ticket: Ticket, last: bool) -> None:
        async with aclosing(self._parts(ticket)) as parts:
            async for part in parts:
                if part.status == 503:
                    self._traffic.suspect(ticket.replica)
                else:
                    self._traffic.served_at = time.monotonic()
                if part.status in (429, 503) and not last:
                    return
                if len(self._unsent) > MOST_UNSENT:
                    return self.fail(EngineError(f"The client is over {MOST_UNSENT // 2**20} MiB behind the stream"))
                self._add(part)

    async def _parts(self, ticket: Ticket) -> AsyncGenerator[Part, None]:
        traffic, replies, more = self._traffic, None, True
        traffic.unanswered.add(self)  # again, on a second try
        async with asyncio.timeout(TURN_SECONDS):
            await traffic.turns.acquire()
        try:
            try:
                ticket.avoid |= traffic.suspects()
                replies = traffic.handle.remote(ticket, self._request)
                async with asyncio.timeout(ANSWER_SECONDS):
                    part = await anext(replies)
            finally:
                traffic.turns.release()
                traffic.unanswered.discard(self)
            while True:
                if part:
                    more = part.more
                    yield part
                if not more:
                    return
                part = await anext(replies)
        finally:
            ticket.ended.set_result(None)
            if more and replies is not None:
                replies.cancel()
