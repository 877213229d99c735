"""`radixlm bench --url`: loads any OpenAI-compatible server with streamed completions."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import aiohttp
import numpy as np
import orjson

from . import workloads

VOCAB = 32_000  # Ids stay under the smallest common vocabulary.
SILENCE_SECONDS = 600  # a request that hears nothing for this long has failed


@dataclass(frozen=True, kw_only=True)
class LoadConfig:
    url: str
    model: str
    api_key: str | None = None
    rate: float | None = None  # requests a second, as a Poisson process; None sends them all at once
    concurrency: int | None = None


@dataclass
class Reply:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the events that carry a choice
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


def synthetic(count: int, prompt_tokens: int, output_tokens: int) -> workloads.Workload:
    """Unrelated random prompts of one length."""
    return lambda generate, rng: generate(
        [workloads.Request(workloads.ids(rng, prompt_tokens), output_tokens, 0.6) for _ in range(count)]
    )


def run(config: LoadConfig, named: dict[str, workloads.Workload], seeds: Sequence[int]) -> bool:
    """Returns whether every request succeeded."""
    # Every run sends other ids in the same pattern, or a second run would only measure the server's cache.
    succeeded, shift = True, random.randrange(VOCAB)

    def generate(requests: list[workloads.Request]) -> list[list[int]]:
        nonlocal succeeded
        requests = [request._replace(prompt=[(i + shift) % VOCAB for i in request.prompt]) for request in requests]
        start = time.perf_counter()
        replies = asyncio.run(_send_all(config, requests))
        print(_report(name, time.perf_counter() - start, replies), flush=True)
        succeeded &= not any(reply.error for reply in replies)
        # The API returns no token ids, so a later turn continues from made-up ones.
        return [workloads.ids(rng, request.max_tokens) for request in requests]

    (warm_up,) = asyncio.run(_send_all(config, [workloads.Request([100] * 8, 4)]))
    if warm_up.error:
        raise OSError(f"The first request to {config.url} failed: {warm_up.error}")
    for name, workload in named.items():
        for seed in seeds:
            rng = random.Random(f"{name}-{seed}")
            workload(generate, rng)
    return succeeded


async def _send_all(config: LoadConfig, requests: list[workloads.Request]) -> list[Reply]:
    url = config.url.rstrip("/").removesuffix("/v1") + "/v1/completions"
    headers = {"Content-Type": "application/json"} | (
        {"Authorization": f"Bearer {config.api_key}"} if config.api_key else {}
    )
    slots, rng, tasks = asyncio.Semaphore(config.concurrency or len(requests)), random.Random(0), []
    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=SILENCE_SECONDS)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), headers=headers, timeout=timeout
    ) as session:

        async def send(request: workloads.Request) -> Reply:
            arrival = time.perf_counter()
            async with slots:
                # At a given rate, the wait for a free connection is part of a request's latency.
                reply = Reply(arrival if config.rate else time.perf_counter())
                try:
                    await _stream(session, url, config.model, request, reply)
                except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                    reply.error = str(error) or type(error).__name__
                return reply

        due = time.perf_counter()
        for request in requests:
            await asyncio.sleep(due - time.perf_counter())
            tasks.append(asyncio.create_task(send(request)))
            due += rng.expovariate(config.rate) if config.rate else 0
        return await asyncio.gather(*tasks)


async def _stream(
    session: aiohttp.ClientSession, url: str, model: str, request: workloads.Request, reply: Reply
) -> None:
    body = {"model": model, **request._asdict(), "top_p": 1, "ignore_eos": True, "stream": True}
    async with session.post(url, data=orjson.dumps(body | {"stream_options": {"include_usage": True}})) as response:
        if response.status != 200:
            raise ValueError(f"HTTP {response.status}: {(await response.text())[:300]}")
        rest = b""
        async for data in response.content.iter_any():
            now = time.perf_counter()
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    _read_event(orjson.loads(line[5:]), now, reply)
    if reply.output_tokens != request.max_tokens or not reply.arrivals:
        raise ValueError(
            "usage reports fewer tokens than max_tokens: the server must take ignore_eos and include_usage"
        )


def _read_event(event: dict[str, Any], now: float, reply: Reply) -> None:
    if "error" in event:
        raise ValueError(str(event["error"])[:300])
    if event.get("choices"):
        reply.arrivals.append(now)
    if usage := event.get("usage"):
        reply.prompt_tokens, reply.output_tokens = usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0)
        reply.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0


def _report(name: str, seconds: float, replies: list[Reply]) -> str:
    good = [reply for reply in replies if not reply.error]
    prompt, output = sum(reply.prompt_tokens for reply in good), sum(reply.output_tokens for reply in good)
    lines = [
        f"{name}: {len(good)} of {len(replies)} requests in {seconds:.2f} s; {len(good) / seconds:,.1f} requests/s, "
        f"{output / seconds:,.0f} output tok/s, {(prompt + output) / seconds:,.0f} all tok/s, "
        f"{sum(reply.cached_tokens for reply in good) / (prompt or 1):.1%} cache hits",
        f"  {'milliseconds':18}{'p50':>10}{'p90':>10}{'p99':>10}",
    ]
    latencies = {
        "first token": [r.arrivals[0] - r.sent for r in good],
        "per output token": [
            (r.arrivals[-1] - r.arrivals[0]) / (r.output_tokens - 1) for r in good if r.output_tokens > 1
        ],
        "between events": [later - earlier for r in good for earlier, later in pairwise(r.arrivals)],
        "whole request": [r.arrivals[-1] - r.sent for r in good],
    }
    for label, values in latencies.items():
        if values:
            lines.append(f"  {label:18}" + "".join(f"{1000 * p:10.1f}" for p in np.percentile(values, (50, 90, 99))))
    errors = Counter(reply.error for reply in replies if reply.error)
    return "\n".join(lines + [f"  {count} failed: {error}" for error, count in errors.most_common(3)])
