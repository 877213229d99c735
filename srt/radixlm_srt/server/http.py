"""HTTP mechanics: reading a body, and replies that notice a client's hang-up."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..api.body import MAX_BODY_BYTES
from ..api.errors import ApiError
from ..api.service import Json, Prepared
from ..common.errors import EngineError, GenerationError
from ..common.outputs import Output
from ..frontend.mailbox import Mailbox

DONE = b"data: [DONE]\n\n"
INLINE_TOKENS = 512  # a reply with more logprobs than this is written in a thread, to keep other streams moving

T = TypeVar("T")


def json_response(value: Any) -> Response:
    return Response(orjson.dumps(value), media_type="application/json")


def error_response(error: Exception) -> Response:
    error = ApiError.of(error)
    return Response(orjson.dumps(error.body()), error.status, error.headers(), "application/json")


def error_events(error: Exception) -> bytes:
    """How a stream that has begun ends in failure."""
    return _encode([ApiError.of(error).body()]) + DONE


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"The request body is over {MAX_BODY_BYTES // 2**20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "The request ended before its body did") from None
    return bytes(data)


async def wait_for_hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class GenerationResponse(Response):
    """Sends a started call's outputs, whole or as server-sent events."""

    def __init__(self, call: Prepared, mailbox: Mailbox) -> None:
        super().__init__()
        self._call, self._mailbox = call, mailbox

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def abort_on_hang_up() -> None:
            await wait_for_hang_up(receive)
            self._mailbox.abort()

        watcher = asyncio.create_task(abort_on_hang_up())
        try:
            if self._call.stream:
                await self._stream(send)
            else:
                await (await self._whole())(scope, receive, send)
        finally:
            watcher.cancel()
            self._mailbox.abort()

    async def _whole(self) -> Response:
        try:
            outputs = await self._mailbox.get_async(whole=True)
        except (EngineError, GenerationError) as error:
            return error_response(error)
        return json_response(await _write(outputs, lambda: self._call.writer.whole(outputs)))

    async def _stream(self, send: Send) -> None:
        # The last header keeps nginx from collecting the events.
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        writer = self._call.writer
        try:
            while outputs := await self._mailbox.get_async(whole=False):
                if body := await _write(
                    outputs, lambda: _encode(e for output in outputs for e in writer.events(output))
                ):
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            last = _encode(writer.last_events()) + DONE
        except (EngineError, GenerationError) as error:
            last = error_events(error)
        await send({"type": "http.response.body", "body": last})


async def _write(outputs: list[Output], write: Callable[[], T]) -> T:
    scored = sum(len(output.logprobs or ()) + len(output.prompt_logprobs or ()) for output in outputs)
    return await asyncio.to_thread(write) if scored > INLINE_TOKENS else write()


def _encode(events: Iterable[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % orjson.dumps(event) for event in events)
