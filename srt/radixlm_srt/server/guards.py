"""What stands around every route: errors in OpenAI's shape, the key, CORS and the count of responses.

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
from .http import error_response


def add_guards(app: FastAPI, config: ServerConfig, responses: Counter) -> None:
    async def on_error(request: Request, error: Exception) -> Response:
        if not isinstance(error, HTTPException):
            return error_response(error)
        response = error_response(ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}"))
        response.headers.update(error.headers or {})
        return response

    for kind in (ApiError, RequestError, EngineError, HTTPException, Exception):
        app.add_exception_handler(kind, on_error)
    # The last added runs first. A browser's preflight carries no key, so CORS must come before that check.
    if config.api_key:
        app.add_middleware(RequireKey, key=config.api_key)
    if config.allow_origin:
        app.add_middleware(CORSMiddleware, allow_origins=config.allow_origin, allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(CountResponses, counter=responses)


def route_path(scope: Scope) -> str:
    """Without the prefix under which Ray Serve has mounted the application."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        # Digests have one length, so the comparison does not give away the key's.
        self._digest = hashlib.sha256(key.strip().encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and route_path(scope) != "/health":
            scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if (
                not hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._digest)
                or scheme.lower() != b"bearer"
            ):
                message = "Missing or incorrect API key. Send it as `Authorization: Bearer KEY`."
                app = error_response(ApiError(401, message, code="invalid_api_key"))
        await app(scope, receive, send)


class CountResponses:
    def __init__(self, app: ASGIApp, counter: Counter) -> None:
        self._app, self._counter = app, counter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._counter.labels(message["status"]).inc()
            await send(message)

        await self._app(scope, receive, counting)
