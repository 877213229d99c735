"""One engine as a Ray Serve deployment. It runs the ordinary server's routes, without a socket."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from typing import Any

from ray.serve import get_replica_context
from starlette.types import Message

from ..common.config import EngineConfig
from ..frontend.frontend import Frontend
from ..server.app import create_app
from ..server.config import ServerConfig
from ..server.http import error_events
from .forwarding import Forwarded, Part
from .loopback import keep_replica_on_loopback

PARTS_PER_SECOND = 500  # for all its streams together. Each costs Ray far more than a token costs the engine.
NOTICE_SECONDS = 0.1  # after which the front is told that its request has arrived, if nothing else has told it


logger = logging.getLogger("radixlm")


class EngineReplica:
    def __init__(self, engine_config: EngineConfig, config: ServerConfig) -> None:
        keep_replica_on_loopback()
        config.make_profile_dir()
        self._frontend = Frontend(engine_config)
        self._app = create_app(self._frontend, replace(config, api_key=None, allow_origin=None))  # The front's job.
        self._streams = 0
        gc.freeze()

    def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        self._frontend.core.check_alive()

    async def answer(self, request: Forwarded) -> tuple[str, Part]:
        """For a route that every replica is asked. Returns this one's name too."""

        parts: asyncio.Queue[Part] = asyncio.Queue()
        await self._call(request, parts.put)
        return get_replica_context().replica_id.unique_id, parts.get_nowait()

    async def stream(self, ticket: Any, request: Forwarded) -> AsyncIterator[Part | None]:
        parts: asyncio.Queue[Part | None] = asyncio.Queue()
        notice = asyncio.get_running_loop().call_later(NOTICE_SECONDS, parts.put_nowait, None)

        async def put(part: Part) -> None:
            notice.cancel()
            parts.put_nowait(part)
            self._streams += 1
            try:  # Meanwhile its tokens gather in the engine's mailbox, and then go as one event.
                await asyncio.sleep(part.more * self._streams / PARTS_PER_SECOND)
            finally:
                self._streams -= 1

        call = asyncio.create_task(self._call(request, put))
        try:
            while (part := await parts.get()) is None or part.more:
                yield part
            yield part
        finally:  # Also when the front cancels, which aborts the request.
            notice.cancel()
            call.cancel()

    async def _call(self, request: Forwarded, put: Callable[[Part], Awaitable[None]]) -> None:
        """The last part is always put, even if a route raises."""
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": request.body})
        head: list[Any] = []
        more = True

        async def send(message: Message) -> None:
            nonlocal head, more
            if message["type"] == "http.response.start":
                head = [message["status"], tuple(message["headers"])]
            else:
                more = message.get("more_body", False)
                part, head = Part(message["body"], more, *head), []
                await put(part)

        scope = {"type": "http", "method": request.method, "path": request.path, "query_string": b"", "headers": []}
        try:
            await self._app(scope, incoming.get, send)
        except Exception as error:
            logger.exception("A route failed")
            if more:
                await put(Part(error_events(error), False, *head))
