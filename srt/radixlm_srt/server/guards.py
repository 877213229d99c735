"""What stands around every route: the shape of errors, who may call, and a count of responses.

The middleware is plain ASGI. Starlette's BaseHTTPMiddleware would hide a client's hang-up.
"""

import hashlib
import hmac

from fastapi import FastAPI, Request, Response
from prometheus_client import Counter
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..api.errors import ApiError
from ..common.errors import EngineError, RequestError
from .config import ServerConfig
from .http import error_response, route_path
from .pages import EVERY_ADDRESS, RefusePages
from .request_log import ID_HEADER, LogRequests, request_id


def add_guards(app: FastAPI, config: ServerConfig, responses: Counter) -> None:
    for kind in (ApiError, RequestError, EngineError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)

    # The last added runs first. A browser's preflight carries no key, so CORS must come before
    # that check.
    if config.api_key:
        app.add_middleware(RequireKey, key=config.api_key)
    if config.allow_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.allow_origin,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[ID_HEADER.decode()],
        )
    origins = config.allow_origin or []
    if not config.api_key and config.host not in EVERY_ADDRESS and "*" not in origins:
        app.add_middleware(RefusePages, allowed=origins)
    app.add_middleware(CountResponses, counter=responses)
    app.add_middleware(LogRequests, access=config.access_log)


async def _on_error(request: Request, error: Exception) -> Response:
    path = route_path(request.scope)
    if not isinstance(error, HTTPException):
        response = error_response(error, path)
        # An error that nothing expected is answered outside the middleware that adds this.
        response.headers[ID_HEADER.decode()] = request_id(request.scope)
        return response
    # The router's own: an unknown path, or a wrong method.
    message = f"{error.detail}: {request.method} {request.url.path}"
    response = error_response(ApiError(error.status_code, message), path)
    if error.headers:
        response.headers.update(error.headers)
    return response


class RequireKey:
    """Answers 401 to a request without the API key, on every route but /health."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        # Digests have one length, so the comparison does not give away the key's.
        self._digest = hashlib.sha256(key.strip().encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        needs_no_key = scope["type"] == "lifespan" or route_path(scope) == "/health"
        if needs_no_key or self._has_key(scope):
            await self._app(scope, receive, send)
        else:
            message = (
                "Missing or incorrect API key. "
                "Send it as `Authorization: Bearer KEY` or as `x-api-key: KEY`."
            )
            error = ApiError(401, message, code="invalid_api_key")
            await error_response(error, route_path(scope))(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        """Either header will do. Some clients send both, and only one is meant for us."""
        headers: dict[bytes, bytes] = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        is_bearer = self._is_key(token) and scheme.lower() == b"bearer"
        return is_bearer or self._is_key(headers.get(b"x-api-key", b""))

    def _is_key(self, key: bytes) -> bool:
        return hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._digest)


class CountResponses:
    """Counts responses by their status."""

    def __init__(self, app: ASGIApp, counter: Counter) -> None:
        self._app = app
        self._counter = counter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_counted = scope["type"] != "http"

        async def count_and_send(message: Message) -> None:
            nonlocal is_counted
            if message["type"] == "http.response.start":
                is_counted = True
                self._counter.labels(message["status"]).inc()
            await send(message)

        try:
            await self._app(scope, receive, count_and_send)
        except Exception:
            if not is_counted:  # Starlette answers it, outside every middleware.
                self._counter.labels(500).inc()
            raise
