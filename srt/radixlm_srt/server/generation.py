"""The response to a request that runs the model."""

import asyncio
from collections.abc import Sequence
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..api.errors import ApiError
from ..api.json_pieces import CHUNK_BYTES, encode, in_chunks
from ..api.responses.writer import ResponseWriter
from ..api.service import INLINE_CHOICES, Json, Prepared
from ..common.errors import EngineError, GenerationError
from ..common.outputs import Output
from ..frontend.choice import Choice
from ..frontend.mailbox import Mailbox
from .aborting import OpenRequests, aborted_error
from .events import HEADERS, dialect_of
from .http import JSON_TYPE, error_response, wait_for_hang_up
from .request_log import log_failure, request_id

# The most that is written on the event loop at once, a few milliseconds' worth. The rest goes to a
# thread, to keep other streams moving.
INLINE_LOGPROBS = 2048  # alternatives included
# These APIs have no way to say that a reply was aborted, so there it is an error.
ABORT_IS_ERROR = ("/v1/messages", "/_program/")
FAILURES = (ApiError, EngineError, GenerationError)


class GenerationResponse(Response):
    """Sends a started call's outputs, whole or as server-sent events.

    However the response ends, and as soon as the client hangs up, the call's jobs are aborted.
    """

    def __init__(
        self, call: Prepared, mailbox: Mailbox, path: str, open_requests: OpenRequests
    ) -> None:
        super().__init__()
        self._open_requests = open_requests
        self._has_hung_up = False
        self._call = call
        self._mailbox = mailbox
        self._path = path
        self._dialect = dialect_of(path)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._abort_on_hang_up(receive))
        try:
            with self._open_requests.listing(partial(self._abort, request_id(scope))):
                if self._call.stream:
                    await self._stream(scope, send)
                else:
                    await self._whole(scope, receive, send)
        finally:
            watcher.cancel()
            self._mailbox.abort()

    def _abort(self, own_id: str, wanted_id: str | None) -> bool:
        choices: Sequence[Choice] = self._call.choices
        if wanted_id is not None and wanted_id != own_id:
            choices = self._call.ids.get(wanted_id, ())
        running = [choice for choice in choices if not choice.finish_reason]
        if running:
            self._mailbox.abort_some(running)
        return bool(running)

    async def _abort_on_hang_up(self, receive: Receive) -> None:
        await wait_for_hang_up(receive)
        self._has_hung_up = True
        self._mailbox.abort()

    async def _next_outputs(self, whole: bool) -> list[Output]:
        outputs = await self._mailbox.get_async(whole)
        is_aborted = any(output.finish_reason == "abort" for output in outputs)
        if is_aborted and not self._has_hung_up and self._path.startswith(ABORT_IS_ERROR):
            raise aborted_error()
        return outputs

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            outputs = await self._next_outputs(whole=True)
        except FAILURES as error:
            await error_response(error, self._path)(scope, receive, send)
            return
        if len(outputs) > INLINE_CHOICES or sum(map(_count_logprobs, outputs)) > INLINE_LOGPROBS:
            pieces = await asyncio.to_thread(self._encode_whole, outputs)
        else:
            pieces = self._encode_whole(outputs)

        length = sum(map(len, pieces))
        headers = [(b"content-length", b"%d" % length), (b"content-type", JSON_TYPE.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _send_pieces(send, pieces, more=False)

    def _encode_whole(self, outputs: list[Output]) -> list[bytes]:
        pieces = encode(self._call.writer.whole(outputs))
        while outputs:  # One at a time, since freeing them holds the GIL too.
            outputs.pop()
        return pieces

    async def _stream(self, scope: Scope, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(HEADERS)})
        try:
            while parts := await self._next_outputs(whole=False):
                await self._send_parts(send, parts)
            last_events = self._call.writer.last_events()
        except FAILURES as error:
            failure = ApiError.of(error)
            log_failure(scope, failure.status, f"In mid-stream: {failure}")
            last_events = self._failure_events(failure)
        await send({"type": "http.response.body", "body": self._dialect.ending(last_events)})

    def _failure_events(self, error: ApiError) -> list[Json]:
        if isinstance(self._call.writer, ResponseWriter):  # Its events depend on those before.
            return self._call.writer.failure_events(error)
        return [self._dialect.error_event(error)]

    async def _send_parts(self, send: Send, parts: list[Output]) -> None:
        """Send the parts' events together, or a chunk at a time if they come to more than one."""
        unsent: list[bytes] = []
        size = 0
        for part in parts:
            if _count_logprobs(part) > INLINE_LOGPROBS:
                pieces = await asyncio.to_thread(self._encode_part, part)
            else:
                pieces = self._encode_part(part)
            unsent += pieces
            size += sum(map(len, pieces))
            if size > CHUNK_BYTES:
                await _send_pieces(send, unsent, more=True)
                unsent = []
                size = 0
        if unsent:
            await send({"type": "http.response.body", "body": b"".join(unsent), "more_body": True})

    def _encode_part(self, part: Output) -> list[bytes]:
        return self._dialect.event_pieces(self._call.writer.events(part))


async def _send_pieces(send: Send, pieces: list[bytes], more: bool) -> None:
    """Send some of a body, and let other tasks run between its chunks."""
    unsent = sum(map(len, pieces))
    for chunk in in_chunks(pieces):
        unsent -= len(chunk)
        more_body = more or unsent > 0
        await send({"type": "http.response.body", "body": chunk, "more_body": more_body})
        if more_body:
            await asyncio.sleep(0)  # A send waits only if the client is behind.


def _count_logprobs(output: Output) -> int:
    count = 0
    for scores in (output.logprobs, output.prompt_logprobs):
        if scores:
            last = scores[-1]  # Each has as many alternatives.
            count += len(scores) * (1 + len(last.top) if last else 1)
    return count
