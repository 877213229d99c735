"""Builds the application, and lists its routes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from fastapi import FastAPI

from ..api import adapters, program, training
from ..api.anthropic.bodies import CountBody, MessagesBody
from ..api.anthropic.messages import count_tokens, messages_call
from ..api.body import Body
from ..api.openai.bodies import ChatBody, CompletionBody
from ..api.openai.chat import chat_call
from ..api.openai.completions import completion_call
from ..api.responses.bodies import ResponseBody
from ..api.responses.create import response_call
from ..api.service import Json, Prepared, Service
from ..api.sglang.bodies import GenerateBody
from ..api.sglang.generate import generate_call
from ..api.tokenizing import DetokenizeBody, TokenizeBody, detokenize, tokenize
from ..api.weights_folder import WeightsFolder
from ..common.version import package_version
from ..frontend.core_client import CoreClient
from ..frontend.frontend import Frontend
from .aborting import AbortBody, OpenRequests
from .chains import CHAIN_PATH, ChainEndpoint
from .config import ServerConfig
from .endpoints import (
    AnsweringEndpoint,
    GeneratingEndpoint,
    OperatorEndpoint,
    PlainEndpoints,
    ProfileEndpoints,
)
from .guards import add_guards
from .inline import ALWAYS_INLINE, API_INLINE, NEVER_INLINE, PROGRAM_INLINE, Inline
from .intake import Intake
from .metrics import Metrics, log_status
from .openapi import request_body

T = TypeVar("T")


class Route(NamedTuple, Generic[T]):
    """A route that is posted a JSON body."""

    handler: Callable[[Service, Json], T]
    body: type[Body] | None  # what /openapi.json describes. A private route has None.
    inline: Inline = API_INLINE


# By path, the routes that run the model.
GENERATING: dict[str, Route[Prepared]] = {
    "/v1/chat/completions": Route(chat_call, ChatBody),
    "/v1/completions": Route(completion_call, CompletionBody),
    "/v1/responses": Route(response_call, ResponseBody, NEVER_INLINE),
    "/v1/messages": Route(messages_call, MessagesBody, NEVER_INLINE),
    "/generate": Route(generate_call, GenerateBody),
    **{
        f"/_program/{name}": Route(handler, body=None, inline=PROGRAM_INLINE)
        for name, handler in program.CALLS.items()
    },
}
# Those whose handler returns the reply itself.
ANSWERING: dict[str, Route[Json]] = {
    "/v1/messages/count_tokens": Route(count_tokens, CountBody, NEVER_INLINE),
    "/tokenize": Route(tokenize, TokenizeBody),
    "/detokenize": Route(detokenize, DetokenizeBody),
    **{f"/_program/{name}": Route(handler, body=None) for name, handler in program.ANSWERS.items()},
}


class OperatorRoute(NamedTuple):
    """A route that changes the model. Its handler runs in a thread, and may wait for the core."""

    handler: Callable[[WeightsFolder, Service, Json], Json]
    body: type[Body]


# By path, the routes that exist only with --weights-dir, and so only behind the key.
OPERATING: dict[str, OperatorRoute] = {
    "/update_weights_from_disk": OperatorRoute(training.update_weights, training.UpdateWeightsBody),
    "/release_memory_occupation": OperatorRoute(training.sleep, training.SleepBody),
    "/resume_memory_occupation": OperatorRoute(training.wake, training.SleepBody),
    "/sleep": OperatorRoute(training.sleep, training.SleepBody),
    "/wake_up": OperatorRoute(training.wake, training.SleepBody),
    "/v1/load_lora_adapter": OperatorRoute(adapters.load_lora, adapters.LoadBody),  # vLLM's
    "/v1/unload_lora_adapter": OperatorRoute(adapters.unload_lora, adapters.UnloadBody),
    "/load_lora_adapter": OperatorRoute(adapters.load_lora, adapters.LoadBody),  # SGLang's
    "/unload_lora_adapter": OperatorRoute(adapters.unload_lora, adapters.UnloadBody),
}


def create_app(frontend: Frontend, config: ServerConfig, store_name: str = "0") -> FastAPI:
    """``store_name`` goes into the ids of responses, so that a replica's can be told apart."""
    app = FastAPI(
        title="radixlm",
        version=package_version(),
        lifespan=partial(_logging_status, frontend.core),
        # No documentation pages: they would load scripts from another host.
        docs_url=None,
        redoc_url=None,
    )
    service = Service(frontend, config.served_model_name, store_name, config.other_model_names)
    metrics = Metrics(frontend.core)
    _add_body_routes(app, service, Intake(service, config.max_queue))
    plain = PlainEndpoints(service, metrics)
    _add_plain_routes(app, plain)
    if config.profile_dir:
        _add_profile_routes(app, ProfileEndpoints(frontend.core, config.profile_dir))
    if config.weights_dir:
        _add_operator_routes(app, service, WeightsFolder(config.weights_dir))
        app.get("/is_sleeping")(plain.is_sleeping)
    add_guards(app, config, metrics.responses)
    return app


@asynccontextmanager
async def _logging_status(core: CoreClient, app: FastAPI) -> AsyncIterator[None]:
    """Log the status line for as long as the application runs."""
    task = asyncio.create_task(log_status(core))
    yield
    task.cancel()


def _add_body_routes(app: FastAPI, service: Service, intake: Intake) -> None:
    open_requests = OpenRequests()
    for path, generating in GENERATING.items():
        endpoint = GeneratingEndpoint(intake, open_requests, generating.handler, generating.inline)
        app.post(path, **_documentation(generating, service))(endpoint.respond)
    abort = Route(open_requests.abort_request, AbortBody, ALWAYS_INLINE)
    for path, answering in (ANSWERING | {"/abort_request": abort}).items():
        answer = AnsweringEndpoint(intake, answering.handler, answering.inline).respond
        app.post(path, **_documentation(answering, service))(answer)
    chains = ChainEndpoint(service, intake, open_requests)
    app.post(CHAIN_PATH, include_in_schema=False)(chains.respond)


def _add_operator_routes(app: FastAPI, service: Service, folder: WeightsFolder) -> None:
    for path, route in OPERATING.items():
        answer = OperatorEndpoint(service, partial(route.handler, folder)).respond
        body = request_body(route.body, service)
        app.post(path, name=route.handler.__name__, openapi_extra=body)(answer)


def _documentation(route: Route[Any], service: Service) -> dict[str, Any]:
    """FastAPI's options for how a route appears in /openapi.json."""
    name = route.handler.__name__
    if route.body is None:
        return {"name": name, "include_in_schema": False}
    return {"name": name, "openapi_extra": request_body(route.body, service)}


def _add_plain_routes(app: FastAPI, endpoints: PlainEndpoints) -> None:
    app.get("/health")(endpoints.health)
    app.head("/health", include_in_schema=False)(endpoints.health)
    app.get("/health_generate")(endpoints.health_generate)
    app.get("/v1/models")(endpoints.models)
    app.get("/v1/models/{name:path}")(endpoints.model)
    app.get("/v1/responses/{id}")(endpoints.get_response)
    app.delete("/v1/responses/{id}")(endpoints.delete_response)
    app.get("/model_info")(endpoints.model_info)
    app.get("/get_model_info")(endpoints.model_info)
    app.get("/server_info")(endpoints.server_info)
    app.get("/get_server_info")(endpoints.server_info)
    app.post("/flush_cache")(endpoints.flush_cache)
    app.get("/flush_cache")(endpoints.flush_cache)
    app.get("/metrics")(endpoints.prometheus)


def _add_profile_routes(app: FastAPI, endpoints: ProfileEndpoints) -> None:
    app.post("/start_profile")(endpoints.start_profile)
    app.get("/start_profile")(endpoints.start_profile)
    app.post("/stop_profile")(endpoints.stop_profile)
    app.get("/stop_profile")(endpoints.stop_profile)
