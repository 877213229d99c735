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
from ..server.events import error_events
from ..server.request_log import ID_HEADER
from .forwarding import Answer, Forwarded, Headers, ReplyChunk
from .loopback import keep_replica_on_loopback

# For all of a replica's streams together. A chunk costs Ray far more than a token costs the engine.
CHUNKS_PER_SECOND = 500
# After this long the front is told that its request has arrived, if nothing else has told it.
NOTICE_SECONDS = 0.1

PutChunk = Callable[[ReplyChunk], Awaitable[None]]

logger = logging.getLogger("radixlm")


class EngineReplica:
    """An engine and its routes. The front calls `stream` and `answer`, through Ray."""

    def __init__(self, engine_config: EngineConfig, config: ServerConfig) -> None:
        keep_replica_on_loopback()
        config.make_profile_dir()
        self._frontend = Frontend(engine_config)
        # The front does these.
        unguarded = replace(config, api_key=None, allow_origin=None, access_log=False)
        self._name: str = get_replica_context().replica_id.unique_id
        # The router reads this name from a response's id, to find the replica that stores it.
        self._app = create_app(self._frontend, unguarded, store_name=self._name)
        self._pausing = 0  # how many replies are in `_pause_after`
        gc.freeze()

    def check_health(self) -> None:
        """Raise if the core has failed. Ray then replaces this replica."""
        self._frontend.core.check_alive()

    async def answer(self, request: Forwarded) -> Answer:
        """Reply, in one chunk, to a request that every replica is sent."""
        chunks: asyncio.Queue[ReplyChunk] = asyncio.Queue()
        await self._run_route(request, chunks.put)
        return Answer(replica=self._name, reply=chunks.get_nowait())

    async def stream(self, ticket: Any, request: Forwarded) -> AsyncIterator[ReplyChunk | None]:
        """Yield the reply to a request that was routed here. The ticket was for the router.

        If the first chunk is slow to come, a None goes before it to say that the request arrived.
        """
        chunks: asyncio.Queue[ReplyChunk | None] = asyncio.Queue()
        notice = asyncio.get_running_loop().call_later(NOTICE_SECONDS, chunks.put_nowait, None)

        async def put(chunk: ReplyChunk) -> None:
            notice.cancel()
            chunks.put_nowait(chunk)
            await self._pause_after(chunk)

        route = asyncio.create_task(self._run_route(request, put))
        try:
            while True:
                chunk = await chunks.get()
                yield chunk
                if chunk is not None and not chunk.more:
                    return
        finally:  # Also when the front cancels, which aborts the request.
            notice.cancel()
            route.cancel()

    async def _pause_after(self, chunk: ReplyChunk) -> None:
        """Hold a stream back, so that all of them together keep to `CHUNKS_PER_SECOND`.

        Meanwhile its tokens gather in the engine's mailbox, and then go as one event.
        """
        self._pausing += 1
        try:
            await asyncio.sleep(self._pausing / CHUNKS_PER_SECOND if chunk.more else 0)
        finally:
            self._pausing -= 1

    async def _run_route(self, request: Forwarded, put: PutChunk) -> None:
        """Call the app as an ASGI server would. A last chunk is put even if the route raises."""
        scope = {
            "type": "http",
            "method": request.method,
            "path": request.path,
            "query_string": request.query,
            "headers": [(ID_HEADER, request.request_id.encode())],
        }
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": request.body})
        writer = _ChunkWriter(put)
        try:
            await self._app(scope, incoming.get, writer.send)
        except Exception as error:
            logger.exception("A route failed")
            if not writer.ended:
                await writer.write(error_events(error, request.path), more=False)


class _ChunkWriter:
    """Turns the ASGI messages of one reply into chunks."""

    def __init__(self, put: PutChunk) -> None:
        self._put = put
        self.ended = False
        # These two are held back, to go with the first bytes of the body.
        self._status = 0
        self._headers: Headers = ()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
            self._headers = tuple(message["headers"])
        else:
            await self.write(message["body"], more=message.get("more_body", False))

    async def write(self, body: bytes, *, more: bool) -> None:
        chunk = ReplyChunk(body, more, self._status, self._headers)
        self._status = 0
        self._headers = ()
        self.ended = not more
        await self._put(chunk)
