"""The routes."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ..api import info, program
from ..api.body import Body, parse_json
from ..api.errors import queue_full
from ..api.openai.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from ..api.openai.chat import chat_call
from ..api.openai.completions import completion_call
from ..api.openai.constraint_fields import COMPILED_FIELDS
from ..api.service import Json, Prepared, Service
from ..api.sglang import GenerateBody, generate_call
from ..frontend.frontend import Frontend
from .config import ServerConfig
from .guards import add_guards
from .http import GenerationResponse, json_response, read_body
from .metrics import Metrics, log_status
from .openapi import request_body

T = TypeVar("T")


class Inline(NamedTuple):
    """Which requests are handled on the event loop. The rest go to a thread, to keep other streams moving."""

    most_bytes: int
    is_quick: Callable[[Json], bool]


API_INLINE = Inline(4096, COMPILED_FIELDS.isdisjoint)
PROGRAM_INLINE = Inline(2**17, program.is_quick)
# By path: the body to describe in /openapi.json, what prepares the request, and where that runs.
GENERATING: dict[str, tuple[type[Body] | None, Callable[[Service, Json], Prepared], Inline]] = {
    "/v1/chat/completions": (ChatBody, chat_call, API_INLINE),
    "/v1/completions": (CompletionBody, completion_call, API_INLINE),
    "/generate": (GenerateBody, generate_call, API_INLINE),
    **{f"/_program/{name}": (None, make_call, PROGRAM_INLINE) for name, make_call in program.CALLS.items()},
}


def create_app(frontend: Frontend, config: ServerConfig) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        status = asyncio.create_task(log_status(frontend.core))
        yield
        status.cancel()

    # No documentation pages: they would load scripts from another host.
    app = FastAPI(title="radixlm", version=info.package_version(), lifespan=lifespan, docs_url=None, redoc_url=None)
    service, metrics = Service(frontend, config.served_model_name), Metrics(frontend.core)
    _add_body_routes(app, service, config.max_queue)
    _add_plain_routes(app, service, metrics)
    if config.profile_dir:
        _add_profile_routes(app, frontend, config.profile_dir)
    add_guards(app, config, metrics.responses)
    return app


def _add_body_routes(app: FastAPI, service: Service, max_queue: int) -> None:
    core = service.frontend.core
    in_threads = 0

    async def handle(request: Request, handler: Callable[[Service, Json], T], inline: Inline = API_INLINE) -> T:
        nonlocal in_threads
        data = await read_body(request)
        fields = parse_json(data) if len(data) <= inline.most_bytes else None
        if fields is not None and inline.is_quick(fields):
            return handler(service, fields)
        check_room(1)  # Those that wait for a thread are part of the queue, or overload would pile up there.
        in_threads += 1
        try:
            return await asyncio.to_thread(lambda: handler(service, parse_json(data) if fields is None else fields))
        finally:
            in_threads -= 1

    def check_room(choices: int) -> None:
        taken = core.open_jobs + in_threads
        # An idle server takes any valid request, or a large one could never run.
        if taken and taken + choices > core.ready.limits.max_running + max_queue:
            raise queue_full()

    def described(body: type[Body] | None) -> dict[str, Any]:
        return {"openapi_extra": request_body(body, service)} if body else {"include_in_schema": False}

    def add_generating(
        path: str, body: type[Body] | None, make_call: Callable[[Service, Json], Prepared], inline: Inline
    ) -> None:
        @app.post(path, name=make_call.__name__, **described(body))
        async def route(request: Request) -> Response:
            arrival = time.perf_counter()
            check_room(1)
            call = await handle(request, make_call, inline)
            check_room(len(call.choices))
            for choice in call.choices:
                choice.waiting_since = arrival
            return GenerationResponse(call, core.submit(call.choices))

    def add_answering(path: str, body: type[Body] | None, answer: Callable[[Service, Json], Json]) -> None:
        @app.post(path, name=answer.__name__, **described(body))
        async def route(request: Request) -> Response:
            return json_response(await handle(request, answer))

    for path, route in GENERATING.items():
        add_generating(path, *route)
    add_answering("/tokenize", TokenizeBody, info.tokenize)
    add_answering("/detokenize", DetokenizeBody, info.detokenize)
    for name, answer in program.ANSWERS.items():
        add_answering(f"/_program/{name}", None, answer)


def _add_plain_routes(app: FastAPI, service: Service, metrics: Metrics) -> None:
    core, card = service.frontend.core, info.model_card(service, created=int(time.time()))

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        core.check_alive()
        return json_response({"status": "ok"})

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_model(name)
        return json_response(card)

    @app.get("/get_model_info")
    @app.get("/model_info")
    async def model_info() -> Response:
        return json_response(info.model_info(service))

    @app.get("/get_server_info")
    @app.get("/server_info")
    async def server_info() -> Response:
        return json_response(info.server_info(service))

    @app.get("/flush_cache")
    @app.post("/flush_cache")
    def flush_cache() -> Response:
        return json_response({"flushed_tokens": core.call("flush_cache")})

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _add_profile_routes(app: FastAPI, frontend: Frontend, folder: Path) -> None:
    @app.get("/start_profile")
    @app.post("/start_profile")
    def start_profile() -> Response:
        frontend.core.call("start_profile")
        return json_response({"status": "recording"})

    @app.get("/stop_profile")
    @app.post("/stop_profile")
    def stop_profile() -> Response:
        path = str(folder.resolve() / f"trace-{datetime.now():%Y%m%d-%H%M%S-%f}-{os.getpid()}.json")
        frontend.core.call("stop_profile", path)
        return json_response({"trace": path})
