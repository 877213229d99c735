"""`radixlm bench --url`: loads any OpenAI-compatible server with streamed completions."""

import asyncio
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
import orjson

from ...common.event_stream import read_events
from . import workloads
from .load_report import Measurement, report
from .workloads import Request, Workload

VOCAB = 32_000  # Ids stay under the smallest common vocabulary.
CONNECT_SECONDS = 30
SILENCE_SECONDS = 600  # A request that hears nothing for this long has failed.
ERROR_CHARACTERS = 300  # how much of a server's error is shown


@dataclass(frozen=True, kw_only=True)
class LoadConfig:
    url: str
    model: str
    api_key: str | None = None
    rate: float | None = None  # requests a second, as a Poisson process; None sends all at once
    concurrency: int | None = None

    @property
    def completions_url(self) -> str:
        return self.url.rstrip("/").removesuffix("/v1") + "/v1/completions"


def run(config: LoadConfig, named: dict[str, Workload], seeds: Sequence[int]) -> bool:
    """Run each workload with each seed, report on each call, and return whether all succeeded."""
    # Every run sends other ids in the same pattern, or a second run would only measure the
    # server's cache.
    shift = random.randrange(VOCAB)
    _warm_up(config)
    succeeded = True
    for name, workload in named.items():
        for seed in seeds:
            if not _run_workload(config, name, workload, seed, shift):
                succeeded = False
    return succeeded


def _warm_up(config: LoadConfig) -> None:
    """Send one small request, and raise if the server cannot answer it."""
    request = Request([workloads.FIRST_ID] * 8, max_tokens=4)
    (measurement,) = asyncio.run(_send_all(config, [request]))
    if measurement.error:
        raise OSError(f"The first request to {config.url} failed: {measurement.error}")


def _run_workload(config: LoadConfig, name: str, workload: Workload, seed: int, shift: int) -> bool:
    """Run a workload with ``shift`` added to its ids, and return whether all requests succeeded."""
    rng = workloads.seeded_rng(name, seed)
    errors: list[str] = []

    def generate(requests: list[Request]) -> list[list[int]]:
        shifted = [_shift_ids(request, shift) for request in requests]
        start = time.perf_counter()
        measurements = asyncio.run(_send_all(config, shifted))
        print(report(name, time.perf_counter() - start, measurements), flush=True)
        errors.extend(each.error for each in measurements if each.error)
        # The API returns no token ids, so a later turn continues from made-up ones.
        return [workloads.ids(rng, request.max_tokens) for request in requests]

    workload(generate, rng)
    return not errors


def _shift_ids(request: Request, shift: int) -> Request:
    return request._replace(prompt=[(token + shift) % VOCAB for token in request.prompt])


async def _send_all(config: LoadConfig, requests: list[Request]) -> list[Measurement]:
    """Start each request when it is due, and wait for them all."""
    turns = asyncio.Semaphore(config.concurrency or len(requests))
    gaps = random.Random(0)
    tasks = []
    async with _open_session(config) as session:
        due = time.perf_counter()
        for request in requests:
            await asyncio.sleep(due - time.perf_counter())
            tasks.append(asyncio.create_task(_send(session, config, turns, request)))
            if config.rate:
                due += gaps.expovariate(config.rate)
        return await asyncio.gather(*tasks)


def _open_session(config: LoadConfig) -> aiohttp.ClientSession:
    headers = {"Content-Type": "application/json"}
    if config.api_key:
        headers["Authorization"] = f"Bearer {config.api_key}"
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),  # no limit but --concurrency
        headers=headers,
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS),
    )


async def _send(
    session: aiohttp.ClientSession, config: LoadConfig, turns: asyncio.Semaphore, request: Request
) -> Measurement:
    """Send one request when its turn comes. A failure is recorded, not raised."""
    arrival = time.perf_counter()
    async with turns:
        # At a given rate, the wait for a free connection is part of a request's latency.
        measurement = Measurement(sent=arrival if config.rate else time.perf_counter())
        try:
            await _stream(session, config, request, measurement)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            measurement.error = str(error) or type(error).__name__
        return measurement


async def _stream(
    session: aiohttp.ClientSession, config: LoadConfig, request: Request, measurement: Measurement
) -> None:
    """Post a request, and record its events as they come."""
    body = {
        "model": config.model,
        "prompt": request.prompt,
        "max_tokens": request.max_tokens,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    async with session.post(config.completions_url, data=orjson.dumps(body)) as response:
        if response.status != 200:
            text = await response.text()
            raise ValueError(f"HTTP {response.status}: {text[:ERROR_CHARACTERS]}")
        async for event in read_events(response.content):
            _record_event(event, time.perf_counter(), measurement)
    if measurement.output_tokens != request.max_tokens or not measurement.arrivals:
        raise ValueError(
            "usage reports fewer tokens than max_tokens: "
            "the server must take ignore_eos and include_usage"
        )


def _record_event(event: dict[str, Any], now: float, measurement: Measurement) -> None:
    if "error" in event:
        raise ValueError(str(event["error"])[:ERROR_CHARACTERS])
    if event.get("choices"):
        measurement.arrivals.append(now)
    if usage := event.get("usage"):
        measurement.prompt_tokens = usage.get("prompt_tokens", 0)
        measurement.output_tokens = usage.get("completion_tokens", 0)
        details = usage.get("prompt_tokens_details") or {}  # Some servers send null for either.
        measurement.cached_tokens = details.get("cached_tokens") or 0
