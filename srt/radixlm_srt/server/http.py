"""HTTP mechanics: reading a body, replying with JSON, and noticing a client's hang-up."""

from typing import Any

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope

from ..api.body import MAX_BODY_BYTES
from ..api.errors import ApiError
from .events import dialect_of

JSON_TYPE = "application/json"
# By status.
ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
}


def json_response(value: Any) -> Response:
    return Response(orjson.dumps(value), media_type=JSON_TYPE)


def route_path(scope: Scope) -> str:
    """A request's path, without the prefix under which Ray Serve has mounted the application."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def error_response(error: Exception, path: str) -> Response:
    """An error in the shape of the API that ``path`` belongs to."""
    failure = ApiError.of(error)
    return Response(
        orjson.dumps(dialect_of(path).error_body(failure)),
        status_code=failure.status,
        headers=ERROR_HEADERS.get(failure.status),
        media_type=JSON_TYPE,
    )


async def read_body(request: Request) -> bytes:
    """Read a request's whole body, and refuse it as soon as it is known to be too large."""
    _check_size(int(request.headers.get("content-length", 0)))
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            _check_size(len(data))
    except ClientDisconnect:
        raise ApiError(400, "The request ended before its body did") from None
    return bytes(data)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"The request body is over {MAX_BODY_BYTES // 2**20} MiB")


async def wait_for_hang_up(receive: Receive) -> None:
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            return
