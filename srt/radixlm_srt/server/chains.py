"""The route for a chain of a program's calls, whose reply is always a stream."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from ..api import program
from ..api.errors import ApiError
from ..api.service import Json, Prepared, Service
from ..common.errors import EngineError, GenerationError, RequestError
from .aborting import OpenRequests, aborted_error
from .events import HEADERS, OPENAI
from .http import wait_for_hang_up
from .inline import CHAIN_INLINE
from .intake import Intake
from .request_log import log_failure, request_id

CHAIN_PATH = "/_program/chain"


@dataclass(frozen=True)
class ChainEndpoint:
    """Takes in each link of a chain as if it were a request of its own."""

    service: Service
    intake: Intake
    open_requests: OpenRequests

    async def respond(self, request: Request) -> Response:
        self.intake.check_room(choices=1)
        body = await self.intake.handle(request, program.read_chain, CHAIN_INLINE)
        return ChainResponse(
            program.run_chain(self.service, body, self._prepare), self.open_requests
        )

    async def _prepare(self, name: str, fields: Json) -> Prepared:
        arrival = time.perf_counter()
        prepare = program.CALLS[name]
        if program.is_quick(fields):
            call = prepare(self.service, fields)
        else:
            call = await self.intake.in_thread(lambda: prepare(self.service, fields))
        self.intake.admit(call, arrival)
        return call


class ChainResponse(Response):
    """Sends a chain's events. As soon as the client hangs up, the chain ends."""

    def __init__(self, events: AsyncGenerator[Json, None], open_requests: OpenRequests) -> None:
        super().__init__()
        self._open_requests = open_requests
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(HEADERS)})
        sender = asyncio.create_task(self._stream(scope, send))
        watcher = asyncio.create_task(wait_for_hang_up(receive))

        def abort(wanted_id: str | None) -> bool:
            return wanted_id in (None, request_id(scope)) and sender.cancel()

        try:
            with self._open_requests.listing(abort):
                await asyncio.wait([sender, watcher], return_when=asyncio.FIRST_COMPLETED)
        finally:
            sender.cancel()
            watcher.cancel()
        if sender.cancelled():
            await _send_failure(scope, send, aborted_error())
        elif sender.done():
            sender.result()

    async def _stream(self, scope: Scope, send: Send) -> None:
        try:
            async with aclosing(self._events) as events:
                async for event in events:
                    body = b"".join(OPENAI.event_pieces([event]))
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        except (ApiError, EngineError, GenerationError, RequestError) as error:
            await _send_failure(scope, send, ApiError.of(error))
        else:
            await send({"type": "http.response.body", "body": OPENAI.ending([])})


async def _send_failure(scope: Scope, send: Send, error: ApiError) -> None:
    log_failure(scope, error.status, f"In mid-stream: {error}")
    await send({"type": "http.response.body", "body": OPENAI.ending([OPENAI.error_event(error)])})
