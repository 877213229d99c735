"""The response to a request that runs the model."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..api.service import Prepared
from ..common.errors import EngineError, GenerationError
from ..common.outputs import Output
from ..frontend.mailbox import Mailbox
from .events import DONE, HEADERS, encode_events, error_events
from .http import error_response, json_response, wait_for_hang_up

INLINE_LOGPROBS = 512  # the most that are written on the event loop

T = TypeVar("T")


class GenerationResponse(Response):
    """Sends a started call's outputs, whole or as server-sent events.

    However the response ends, and as soon as the client hangs up, the call's jobs are aborted.
    """

    def __init__(self, call: Prepared, mailbox: Mailbox) -> None:
        super().__init__()
        self._call = call
        self._mailbox = mailbox

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._abort_on_hang_up(receive))
        try:
            if self._call.stream:
                await self._stream(send)
            else:
                response = await self._whole()
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._mailbox.abort()

    async def _abort_on_hang_up(self, receive: Receive) -> None:
        await wait_for_hang_up(receive)
        self._mailbox.abort()

    async def _whole(self) -> Response:
        try:
            outputs = await self._mailbox.get_async(whole=True)
        except (EngineError, GenerationError) as error:
            return error_response(error)
        return json_response(await _write(self._call.writer.whole, outputs))

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(HEADERS)})
        try:
            while parts := await self._mailbox.get_async(whole=False):
                body = await _write(self._encode, parts)
                if body:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            ending = encode_events(self._call.writer.last_events()) + DONE
        except (EngineError, GenerationError) as error:
            ending = error_events(error)
        await send({"type": "http.response.body", "body": ending})

    def _encode(self, parts: list[Output]) -> bytes:
        """Encode each part's events before the next part is written, which may change them."""
        writer = self._call.writer
        return encode_events(event for part in parts for event in writer.events(part))


async def _write(write: Callable[[list[Output]], T], outputs: list[Output]) -> T:
    """Write outputs: in a thread if they hold many logprobs, to keep other streams moving."""
    logprobs = 0
    for output in outputs:
        logprobs += len(output.logprobs or ()) + len(output.prompt_logprobs or ())
    if logprobs > INLINE_LOGPROBS:
        return await asyncio.to_thread(write, outputs)
    return write(outputs)
