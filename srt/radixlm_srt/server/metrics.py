"""Prometheus metrics, and the status line. Neither holds any of a request's text."""

import asyncio
import logging
import time
from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..common.messages import Stats
from ..common.outputs import FinishReason
from ..frontend.choice import Choice
from ..frontend.core_client import CoreClient

STATUS_SECONDS = 10
# From a millisecond to 500 seconds.
BUCKETS = tuple(factor * 10.0**power for power in range(-3, 3) for factor in (1, 2.5, 5))
TOKEN_BUCKETS = tuple(factor * 10**power for power in range(6) for factor in (1, 2, 5))

logger = logging.getLogger("radixlm")


def response_counter(registry: CollectorRegistry) -> Counter:
    return Counter("radixlm_responses", "HTTP responses", ["status"], registry=registry)


class Metrics(Collector):
    """One server's metrics. It times each token, and reads the core's counts when it is scraped."""

    def __init__(self, core: CoreClient) -> None:
        self._core = core
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.responses = response_counter(self.registry)
        self._first_token = self._seconds("time_to_first_token", "From arrival to the first token")
        self._between_tokens = self._seconds("inter_token_latency", "From one token to the next")
        self._latency = self._seconds("request_latency", "From arrival to the last token")
        self._queue_time = self._seconds("request_queue_time", "From the queue to the first step")
        self._prompt_length = self._tokens("request_prompt", "The length of a prompt")
        self._output_length = self._tokens("request_output", "The length of an output")
        self._finished = Counter(
            "radixlm_requests_finished", "Requests that ended", ["reason"], registry=self.registry
        )
        for reason in get_args(FinishReason):  # A rate needs a series before its first event.
            self._finished.labels(reason)
        core.observer = self

    def _seconds(self, name: str, description: str) -> Histogram:
        name = f"radixlm_{name}_seconds"
        return Histogram(name, description, buckets=BUCKETS, registry=self.registry)

    def _tokens(self, name: str, description: str) -> Histogram:
        name = f"radixlm_{name}_tokens"
        return Histogram(name, description, buckets=TOKEN_BUCKETS, registry=self.registry)

    def on_admitted(self, queue_seconds: float) -> None:
        self._queue_time.observe(queue_seconds)

    def on_finish(self, choice: Choice) -> None:
        if not choice.arrival:  # It is the server's own, for /health_generate.
            return
        self._finished.labels(choice.finish_reason).inc()
        self._latency.observe(time.perf_counter() - choice.arrival)
        self._prompt_length.observe(choice.job.prompt_length)
        self._output_length.observe(choice.token_count)

    def on_token(self, choice: Choice) -> None:
        """Record how long a choice has waited for the token that it is about to be given."""
        if choice.finish_reason or not choice.arrival:
            return
        now = time.perf_counter()
        histogram = self._between_tokens if choice.token_count else self._first_token
        histogram.observe(now - choice.waiting_since)
        choice.waiting_since = now

    def collect(self) -> Iterator[Metric]:
        stats = self._core.stats
        yield from _gauges(stats, self._core.ready.limits.kv_tokens)
        yield from _counters(stats, self._core.restarts)
        yield from _host_tier(stats, self._core.ready.limits.host_tokens)


def _gauges(stats: Stats, pool_size: int) -> Iterator[Metric]:
    yield _gauge("requests_running", "Requests in the batch", stats.running)
    yield _gauge("requests_waiting", "Requests in the queue", stats.waiting)
    yield _gauge("kv_pool_tokens", "Size of the KV pool", pool_size)

    used = stats.used_slots / pool_size
    leased = stats.leased_slots / pool_size
    cached = stats.cached_slots / pool_size
    yield _gauge("kv_pool_usage_ratio", "Share of the pool that requests and leases hold", used)
    yield _gauge("kv_pool_leased_ratio", "Share of the pool that programs' leases hold", leased)
    yield _gauge("kv_pool_cached_ratio", "Share of the pool that only the cache holds", cached)

    hits = _share(stats.cached_tokens, stats.prompt_tokens)
    yield _gauge("cache_hit_ratio", "Share of all prompt tokens that were cached", hits)


def _counters(stats: Stats, restarts: int) -> Iterator[Metric]:
    yield _counter("prompt_tokens", "Prompt tokens admitted", stats.prompt_tokens)
    yield _counter("cached_tokens", "Prompt tokens found in the cache", stats.cached_tokens)
    yield _counter("output_tokens", "Tokens generated", stats.output_tokens)
    yield _counter(
        "preemptions", "Requests sent back to the queue for lack of KV slots", stats.preemptions
    )
    yield _counter("drafted_tokens", "Tokens that speculation guessed", stats.drafted_tokens)
    yield _counter("accepted_tokens", "Guessed tokens that were right", stats.accepted_tokens)
    yield _counter(
        "core_restarts", "Times that the core process failed and was started again", restarts
    )


def _host_tier(stats: Stats, size: int) -> Iterator[Metric]:
    yield _gauge("host_pool_tokens", "Size of the tier in host memory", size)
    usage = _share(stats.host_slots, size)
    yield _gauge("host_pool_usage_ratio", "Share of that tier that is in use", usage)

    description = "Prompt tokens found in the cache, by the tier that held them"
    hits = CounterMetricFamily("radixlm_tier_cached_tokens", description, labels=["tier"])
    hits.add_metric(["device"], stats.cached_tokens - stats.host_cached_tokens)
    hits.add_metric(["host"], stats.host_cached_tokens)
    yield hits


def _gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"radixlm_{name}", description, value)


def _counter(name: str, description: str, value: float) -> Metric:
    return CounterMetricFamily(f"radixlm_{name}", description, value)


def _share(count: int, total: int) -> float:
    return count / total if total else 0.0


async def log_status(core: CoreClient) -> None:
    """Log a line of counts every few seconds, unless nothing has happened."""
    old = core.stats
    while True:
        await asyncio.sleep(STATUS_SECONDS)
        new = core.stats
        restarted = new.prompt_tokens < old.prompt_tokens  # A new core counts from nothing.
        if new != old and not restarted:
            logger.info(_status_line(old, new, core.ready.limits.kv_tokens))
        old = new


def _status_line(old: Stats, new: Stats, pool_size: int) -> str:
    prompt_tokens = new.prompt_tokens - old.prompt_tokens
    hits = _share(new.cached_tokens - old.cached_tokens, prompt_tokens)
    output_tokens = new.output_tokens - old.output_tokens
    return (
        f"{new.running} running, {new.waiting} waiting; "
        f"{prompt_tokens / STATUS_SECONDS:,.0f} prompt tok/s ({hits:.0%} cached), "
        f"{output_tokens / STATUS_SECONDS:,.0f} output tok/s; "
        f"pool {new.used_slots / pool_size:.0%} in use; "
        f"{new.preemptions - old.preemptions} preemptions"
    )
