"""The one URL before the replicas.

It checks the API key, and relays most requests to one replica. Those that concern every replica go
to all of them, and their replies are merged.
"""

import asyncio
import time
from collections.abc import Iterator
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from ..api.body import parse_json
from ..api.errors import queue_full
from ..api.responses.store import store_name
from ..common.errors import EngineError, RequestError
from ..server.app import GENERATING
from ..server.chains import CHAIN_PATH
from ..server.config import ServerConfig
from ..server.guards import add_guards
from ..server.http import json_response, read_body, route_path
from ..server.inline import PARSED_BYTES
from ..server.metrics import response_counter
from ..server.request_log import request_id
from .broadcast import ask_all
from .forwarding import Forwarded
from .relay import Relay, Traffic
from .routing_key import RoutingKey, read_routing_key

STORED = "/v1/responses/"  # and then a response's id
# For this long after a replica was last heard to serve, /health asks none. So under load it never
# queues.
HEALTHY_SECONDS = 1


class Front:
    """Serves the ordinary server's routes, as ``app``, from a Ray handle to the replicas."""

    def __init__(self, handle: Any, config: ServerConfig) -> None:
        self._handle = handle
        self._traffic = Traffic(handle)
        self._max_queue = config.max_queue
        self._registry = CollectorRegistry()
        self.app = FastAPI(openapi_url=None)  # The replicas serve that page.
        self._add_routes()
        add_guards(self.app, config, response_counter(self._registry))

    @property
    def open_jobs(self) -> int:
        """How many requests are being relayed."""
        return len(self._traffic.relays)

    def close(self, cause: str) -> None:
        """End every open request with an error."""
        for relay in self._traffic.relays:
            relay.fail(EngineError(cause))

    def _add_routes(self) -> None:
        add = self.app.router.add_route
        add("/health", self._health, ["GET"])
        add("/health_generate", self._health_generate, ["GET"])
        add("/abort_request", self._abort_request, ["POST"])
        add("/metrics", self._metrics, ["GET"])
        add("/flush_cache", self._flush_cache, ["GET", "POST"])
        add("/_program/release", self._tell_all, ["POST"])
        add("/_program/image", self._tell_all, ["POST"])
        add("/server_info", self._server_info, ["GET"])
        add("/get_server_info", self._server_info, ["GET"])
        add("/start_profile", self._tell_all, ["GET", "POST"])
        add("/stop_profile", self._tell_all, ["GET", "POST"])
        add("/{path:path}", self._relay, ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"])

    async def _relay(self, request: Request) -> Response:
        """Pass a request to one replica."""
        self._check_room()
        forwarded = await _read_request(request)
        key = await _routing_key(forwarded)
        self._check_room()  # Others may have come in meanwhile.
        return Relay(self._traffic, forwarded, key)

    def _check_room(self) -> None:
        if self._traffic.waiting >= self._max_queue:
            raise queue_full()

    async def _health(self, request: Request) -> Response:
        """Answer 200 while any replica serves."""
        if time.monotonic() > self._traffic.served_at + HEALTHY_SECONDS:
            await self._ask_all(request, one_will_do=True)
        return json_response({"status": "ok"})

    async def _health_generate(self, request: Request) -> Response:
        await self._ask_all(request, one_will_do=True)
        return json_response({"status": "ok"})

    async def _abort_request(self, request: Request) -> Response:
        replies = await self._json_from_all(request)
        return json_response({"aborted": sum(reply["aborted"] for reply in replies.values())})

    async def _tell_all(self, request: Request) -> Response:
        """Give the first replica's reply, with each one's under ``replicas``."""
        replies = await self._json_from_all(request)
        first = next(iter(replies.values()))
        return json_response(first | {"replicas": replies})

    async def _flush_cache(self, request: Request) -> Response:
        replies = await self._json_from_all(request)
        flushed = sum(reply["flushed_tokens"] for reply in replies.values())
        return json_response({"flushed_tokens": flushed})

    async def _server_info(self, request: Request) -> Response:
        """Give the first replica's reply, with the sum of all their stats, and each one's."""
        infos = await self._json_from_all(request)
        first = next(iter(infos.values()))
        stats_by_replica = {name: info["stats"] for name, info in infos.items()}
        totals = {}
        for name in first["stats"]:
            totals[name] = sum(stats[name] for stats in stats_by_replica.values())
        return json_response(first | {"stats": totals, "replicas": stats_by_replica})

    async def _metrics(self, request: Request) -> Response:
        try:
            pages = await self._ask_all(request)
        except EngineError:  # The front's own are still worth having.
            pages = {}
        of_replicas = await asyncio.to_thread(generate_latest, _ReplicaMetrics(pages))
        of_front = generate_latest(self._registry)
        return Response(of_front + of_replicas, media_type=CONTENT_TYPE_LATEST)

    async def _ask_all(self, request: Request, *, one_will_do: bool = False) -> dict[str, bytes]:
        forwarded = await _read_request(request)
        if forwarded.method == "HEAD":  # A replica takes HEAD on /health alone.
            forwarded = forwarded._replace(method="GET")
        return await ask_all(self._handle, forwarded, one_will_do=one_will_do)

    async def _json_from_all(self, request: Request) -> dict[str, Any]:
        bodies = await self._ask_all(request)
        return {name: orjson.loads(body) for name, body in bodies.items()}


class _ReplicaMetrics(Collector):
    """Merges the replicas' pages of metrics, and labels each sample with its replica's name."""

    def __init__(self, pages: dict[str, bytes]) -> None:
        self._pages = pages

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for replica, page in self._pages.items():
            for family in text_string_to_metric_families(page.decode()):
                if family.name.startswith("radixlm_responses"):  # The front counts these itself.
                    continue
                if family.name not in merged:
                    merged[family.name] = Metric(family.name, family.documentation, family.type)
                for sample in family.samples:
                    labels = sample.labels | {"replica": replica}
                    merged[family.name].samples.append(sample._replace(labels=labels))
        return iter(merged.values())


async def _read_request(request: Request) -> Forwarded:
    body = await read_body(request)
    scope = request.scope
    return Forwarded(
        request.method, route_path(scope), body, scope["query_string"], request_id(scope)
    )


async def _routing_key(request: Forwarded) -> RoutingKey:
    if request.path.startswith(STORED):
        return RoutingKey(store=store_name(request.path.removeprefix(STORED)))
    if request.path not in GENERATING and request.path != CHAIN_PATH:
        return RoutingKey()
    if len(request.body) <= PARSED_BYTES:
        return _parse_routing_key(request.body)
    return await asyncio.to_thread(_parse_routing_key, request.body)


def _parse_routing_key(body: bytes) -> RoutingKey:
    try:
        return read_routing_key(parse_json(body))
    except RequestError:  # The replica will say what is wrong with the body, or with the method.
        return RoutingKey()
