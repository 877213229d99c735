"""What answers each route. app.py gives them their paths.

FastAPI publishes an endpoint's name and docstring in /openapi.json. It runs one that is not
``async`` in a thread, which suits those that wait for the core.
"""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool

from ..api import info
from ..api.body import parse_json
from ..api.errors import UNSUPPORTED
from ..api.responses import stored
from ..api.service import Json, Prepared, Service
from ..common.errors import RequestError
from ..frontend.core_client import CoreClient
from .aborting import OpenRequests
from .generation import GenerationResponse
from .health import check_generates
from .http import JSON_TYPE, json_response, read_body, route_path
from .inline import Inline
from .intake import Intake
from .metrics import Metrics


@dataclass(frozen=True)
class GeneratingEndpoint:
    """Prepares a request, and starts its jobs if the queue has room for them."""

    intake: Intake
    open_requests: OpenRequests
    prepare: Callable[[Service, Json], Prepared]
    inline: Inline

    async def respond(self, request: Request) -> Response:
        arrival = time.perf_counter()
        self.intake.check_room(choices=1)  # before any work is spent on it
        call = await self.intake.handle(request, self.prepare, self.inline)
        self.intake.admit(call, arrival)
        mailbox = self.intake.core.submit(call.choices)
        return GenerationResponse(call, mailbox, route_path(request.scope), self.open_requests)


@dataclass(frozen=True)
class AnsweringEndpoint:
    """Answers a request that has a body, and does not run the model."""

    intake: Intake
    answer: Callable[[Service, Json], Json]
    inline: Inline

    async def respond(self, request: Request) -> Response:
        return json_response(await self.intake.handle(request, self.answer, self.inline))


@dataclass(frozen=True)
class OperatorEndpoint:
    """Answers a request that changes the model. A full queue does not turn it away."""

    service: Service
    answer: Callable[[Service, Json], Json]

    async def respond(self, request: Request) -> Response:
        # vLLM's routes take their options in the query, and have no body.
        fields = dict(request.query_params) | parse_json(await read_body(request) or b"{}")
        return json_response(await run_in_threadpool(self.answer, self.service, fields))


class PlainEndpoints:
    """The routes that take no body."""

    def __init__(self, service: Service, metrics: Metrics) -> None:
        self._service = service
        self._core = service.frontend.core
        self._metrics = metrics
        self._created = int(time.time())
        self._model_card = info.model_card(service, self._created)

    async def health(self) -> Response:
        self._core.check_alive()
        return json_response({"status": "ok"})

    async def health_generate(self) -> Response:
        await check_generates(self._service.frontend)
        return json_response({"status": "ok"})

    async def models(self) -> Response:
        others = [self._model_card | {"id": name} for name in self._service.other_names]
        adapters = info.adapter_cards(self._service, self._created).values()
        return json_response({"object": "list", "data": [self._model_card, *others, *adapters]})

    async def model(self, name: str) -> Response:
        adapters = info.adapter_cards(self._service, self._created)
        adapter = self._service.check_model(name)
        if name in self._service.other_names:
            return json_response(self._model_card | {"id": name})
        return json_response(adapters.get(adapter or "", self._model_card))

    async def get_response(self, id: str, request: Request) -> Response:
        if request.query_params.get("stream") == "true":
            raise RequestError("A stored response cannot be streamed", "stream", UNSUPPORTED)
        return Response(stored.get_response(self._service.responses, id), media_type=JSON_TYPE)

    async def delete_response(self, id: str) -> Response:
        return json_response(stored.delete_response(self._service.responses, id))

    async def model_info(self) -> Response:
        return json_response(info.model_info(self._service))

    async def server_info(self) -> Response:
        return json_response(info.server_info(self._service))

    async def is_sleeping(self) -> Response:
        self._core.check_alive()
        return json_response({"is_sleeping": self._core.asleep})

    def flush_cache(self) -> Response:
        return json_response({"flushed_tokens": self._core.call("flush_cache")})

    async def prometheus(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)


class ProfileEndpoints:
    """The routes that record a trace of the core, and write it to a folder."""

    def __init__(self, core: CoreClient, folder: Path) -> None:
        self._core = core
        self._folder = folder

    def start_profile(self) -> Response:
        self._core.call("start_profile")
        return json_response({"status": "recording"})

    def stop_profile(self) -> Response:
        name = f"trace-{datetime.now():%Y%m%d-%H%M%S-%f}-{os.getpid()}.json"
        path = str(self._folder.resolve() / name)
        self._core.call("stop_profile", path)
        return json_response({"trace": path})
