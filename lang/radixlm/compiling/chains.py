"""Sends several of a state's calls as one request, and hands each its part of the reply.

The links after the first are a forecast. A call takes its link's events only if the runtime ran
exactly the request that the call would send. Otherwise the chain ends, and the call is sent anew.
"""

import asyncio
import base64
from collections import deque
from collections.abc import Sequence

from ..backends.base import Post
from ..bridge import OnEvent
from ..errors import BackendError
from ..ir import Json
from .forecast import CallPlace
from .links import Link, without_text

SHARED_FIELDS = ("ids", "text", "program", "cache_salt")  # By these a replica is chosen.


class Chain:
    """One request in progress. Its links are taken in order, on the backend's loop."""

    def __init__(self, post: Post, links: Sequence[Link], first_fields: Json) -> None:
        self._links = deque(links)  # that no call has taken
        self._ids: bytes = first_fields["ids"]  # that the next link goes on from
        self._events: asyncio.Queue[Json | None] = asyncio.Queue()  # None is the last.
        body = {name: first_fields[name] for name in SHARED_FIELDS if name in first_fields}
        body["links"] = [link.body() for link in links]
        self.request = asyncio.create_task(post("chain", body, self._events.put_nowait))
        self.request.add_done_callback(self._end)

    @property
    def next_place(self) -> CallPlace | None:
        return self._links[0].place if self._links else None

    async def answer(self, name: str, fields: Json, on_event: OnEvent) -> bool:
        """Hand on the next link's events, if it is this request. If not, end the chain."""
        link = self._links.popleft()
        try:
            if not await self._has_begun(link, name, fields):
                self.close()
                return False
            await self._hand_on(on_event)
            if not self._links:  # Read to the end, so that the connection can be used again.
                await asyncio.wait([self.request])
        except BaseException:
            self.close()
            raise
        return True

    def close(self) -> None:
        self._links.clear()
        self.request.cancel()

    async def _has_begun(self, link: Link, name: str, fields: Json) -> bool:
        is_forecast = name == link.name and _settings(fields) == _settings(link.fields)
        if not is_forecast or fields["ids"] != self._ids:
            return False
        event = await self._events.get()
        if event is not None:
            return bool(event.get("begins") == fields["text"])
        # Sent by itself, a call that was refused gets its own error, or waits for a busy server.
        # Only a silence is not sat through twice.
        error = self._error()
        if isinstance(error.__cause__, TimeoutError):
            raise error
        return False

    async def _hand_on(self, on_event: OnEvent) -> None:
        while event := await self._events.get():
            on_event(event)
            if "ids" in event:  # Only a call's last event has them.
                self._ids += base64.b64decode(event["ids"])
                return
        raise self._error()

    def _error(self) -> BaseException:
        error = None if self.request.cancelled() else self.request.exception()
        return error or BackendError("The server's reply ended before its text did")

    def _end(self, request: asyncio.Task[None]) -> None:
        self._error()  # That of a link which no call takes is not to be logged.
        self._events.put_nowait(None)


def _settings(fields: Json) -> str:
    """What decides a call's result, besides its text. Unlike ``==``, it minds a schema's order."""
    return repr(without_text(fields) | {"lease": ""})
