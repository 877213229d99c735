"""The one URL before the replicas. It checks the key, routes what generates, and gathers what concerns them all."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from ..api.body import parse_json
from ..api.errors import ApiError, queue_full
from ..common.errors import EngineError, RequestError
from ..server.app import GENERATING
from ..server.config import ServerConfig
from ..server.guards import add_guards, route_path
from ..server.http import json_response, read_body
from ..server.metrics import response_counter
from .forwarding import Forwarded, Part
from .prompts import Prompt, read_prompt
from .relay import RAY_ERRORS, Relay, Traffic

INLINE_BYTES = 2**17  # A larger body is read in a thread, to keep streams moving.
QUICK = ("/health", "/metrics", "/server_info", "/get_server_info", "/_program/release")
ASKING_SECONDS = 3  # for those
WORKING_SECONDS = 600  # for the others, which wait for a step or write a trace
HEALTHY_SECONDS = 1  # after a replica was last heard to serve. Under load, /health thus never queues.


class Front:
    def __init__(self, handle: Any, config: ServerConfig) -> None:
        self._handle, self._traffic, self._max_queue = handle, Traffic(handle), config.max_queue
        self._registry = CollectorRegistry()
        self.app = FastAPI(openapi_url=None)  # The replicas have it.
        add = self.app.router.add_route
        add("/health", self._health, ["GET"])
        add("/metrics", self._metrics, ["GET"])
        add("/flush_cache", self._flush_cache, ["GET", "POST"])
        add("/_program/release", self._tell_all, ["POST"])
        for path in ("/server_info", "/get_server_info"):
            add(path, self._server_info, ["GET"])
        for path in ("/start_profile", "/stop_profile"):
            add(path, self._tell_all, ["GET", "POST"])
        add("/{path:path}", self._relay, ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"])
        add_guards(self.app, config, response_counter(self._registry))

    @property
    def open_jobs(self) -> int:
        return len(self._traffic.relays)

    def close(self, cause: str) -> None:
        for relay in self._traffic.relays:
            relay.fail(EngineError(cause))

    async def _relay(self, request: Request) -> Response:
        self._check_room()
        forwarded, prompt = await _forwarded(request), Prompt()
        if forwarded.path in GENERATING:
            small = len(forwarded.body) <= INLINE_BYTES
            prompt = _prompt(forwarded.body) if small else await asyncio.to_thread(_prompt, forwarded.body)
        self._check_room()
        return Relay(self._traffic, forwarded, prompt)

    def _check_room(self) -> None:
        if self._traffic.waiting >= self._max_queue:
            raise queue_full()

    async def _health(self, request: Request) -> Response:
        if time.monotonic() > self._traffic.served_at + HEALTHY_SECONDS:
            await self._ask_all(request, one_will_do=True)
        return json_response({"status": "ok"})

    async def _ask_all(self, request: Request, one_will_do: bool = False) -> dict[str, bytes]:
        """By replica. One that has failed or is silent is left out, since Ray is replacing it."""
        forwarded = (await _forwarded(request))._replace(method=request.method.replace("HEAD", "GET"))
        parts: dict[str, Part] = {}
        answers: list[asyncio.Task[tuple[str, Part]]] = []
        with suppress(*RAY_ERRORS, TimeoutError):
            async with asyncio.timeout(ASKING_SECONDS if forwarded.path in QUICK else WORKING_SECONDS):
                # Ray's public call gives either every answer or none.
                asked = await self._handle.broadcast("answer", forwarded)._fetch_replica_results_async()
                answers = [asyncio.create_task(each.get_async()) for each in asked]
                for answer in asyncio.as_completed(answers):
                    with suppress(*RAY_ERRORS):
                        name, parts[name] = await answer
                        if one_will_do and parts[name].status == 200:
                            break
        for task in answers:
            task.cancel()
        if refusal := next((part for part in parts.values() if part.status not in (200, 503)), None):
            fault = orjson.loads(refusal.body)["error"]
            raise ApiError(refusal.status, fault["message"], fault["param"], fault["code"])
        if bodies := {name: part.body for name, part in parts.items() if part.status == 200}:
            return bodies
        raise EngineError("No replica is serving")

    async def _replies(self, request: Request) -> dict[str, Any]:
        return {name: orjson.loads(body) for name, body in (await self._ask_all(request)).items()}

    async def _tell_all(self, request: Request) -> Response:
        replies = await self._replies(request)
        return json_response(next(iter(replies.values())) | {"replicas": replies})

    async def _flush_cache(self, request: Request) -> Response:
        replies = await self._replies(request)
        return json_response({"flushed_tokens": sum(reply["flushed_tokens"] for reply in replies.values())})

    async def _server_info(self, request: Request) -> Response:
        infos = await self._replies(request)
        first, each = next(iter(infos.values())), {name: info["stats"] for name, info in infos.items()}
        totals = {name: sum(stats[name] for stats in each.values()) for name in first["stats"]}
        return json_response(first | {"stats": totals, "replicas": each})

    async def _metrics(self, request: Request) -> Response:
        try:
            pages = await self._ask_all(request)
        except EngineError:  # The front's own are still worth having.
            pages = {}
        text = await asyncio.to_thread(generate_latest, _Labelled(pages))
        return Response(generate_latest(self._registry) + text, media_type=CONTENT_TYPE_LATEST)


class _Labelled(Collector):
    """The replicas' metrics, each with its replica's name. Responses are counted at the front instead."""

    def __init__(self, pages: dict[str, bytes]) -> None:
        self._pages = pages

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for replica, page in self._pages.items():
            for family in text_string_to_metric_families(page.decode()):
                samples = [sample._replace(labels=sample.labels | {"replica": replica}) for sample in family.samples]
                whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                whole.samples += samples
        return (family for name, family in merged.items() if not name.startswith("radixlm_responses"))


async def _forwarded(request: Request) -> Forwarded:
    return Forwarded(request.method, route_path(request.scope), await read_body(request))


def _prompt(body: bytes) -> Prompt:
    try:
        return read_prompt(parse_json(body))
    except RequestError:  # The replica will say what is wrong, or that the method is.
        return Prompt()
