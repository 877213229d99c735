"""Prometheus metrics, and the status line. Neither holds any of a request's text."""

import asyncio
import logging
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..frontend.choice import Choice
from ..frontend.core_client import CoreClient

STATUS_SECONDS = 10
BUCKETS = tuple(step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5))

logger = logging.getLogger("radixlm")


def response_counter(registry: CollectorRegistry) -> Counter:
    return Counter("radixlm_responses", "HTTP responses", ["status"], registry=registry)


class Metrics(Collector):
    def __init__(self, core: CoreClient) -> None:
        self._core = core
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.responses = response_counter(self.registry)
        self._first_token, self._between_tokens = (
            Histogram(name, text, buckets=BUCKETS, registry=self.registry)
            for name, text in (
                ("radixlm_time_to_first_token_seconds", "From a request's arrival to its first token"),
                ("radixlm_inter_token_latency_seconds", "From one token of a request to the next"),
            )
        )
        core.on_token = self._observe

    def _observe(self, choice: Choice) -> None:
        if not choice.finish_reason:
            now = time.perf_counter()
            (self._between_tokens if choice.token_count else self._first_token).observe(now - choice.waiting_since)
            choice.waiting_since = now

    def collect(self) -> Iterator[Metric]:
        stats, pool = self._core.stats, self._core.ready.limits.kv_tokens
        for name, text, value in (
            ("requests_running", "Requests in the batch", stats.running),
            ("requests_waiting", "Requests in the queue", stats.waiting),
            ("kv_pool_tokens", "Size of the KV pool", pool),
            ("kv_pool_usage_ratio", "Share of the pool that requests and leases hold", stats.used_slots / pool),
            ("kv_pool_leased_ratio", "Share of the pool that programs' leases hold", stats.leased_slots / pool),
            ("kv_pool_cached_ratio", "Share of the pool that only the cache holds", stats.cached_slots / pool),
            (
                "cache_hit_ratio",
                "Share of all prompt tokens that were cached",
                stats.cached_tokens / (stats.prompt_tokens or 1),
            ),
        ):
            yield GaugeMetricFamily(f"radixlm_{name}", text, value)
        for name, text, value in (
            ("prompt_tokens", "Prompt tokens admitted", stats.prompt_tokens),
            ("cached_tokens", "Prompt tokens found in the cache", stats.cached_tokens),
            ("output_tokens", "Tokens generated", stats.output_tokens),
            ("preemptions", "Requests sent back to the queue for lack of KV slots", stats.preemptions),
            ("drafted_tokens", "Tokens that speculation guessed", stats.drafted_tokens),
            ("accepted_tokens", "Guessed tokens that were right", stats.accepted_tokens),
            ("core_restarts", "Times that the core process failed and was started again", self._core.restarts),
        ):
            yield CounterMetricFamily(f"radixlm_{name}", text, value)


async def log_status(core: CoreClient) -> None:
    """Silent while nothing happens."""
    old = core.stats
    while True:
        await asyncio.sleep(STATUS_SECONDS)
        new = core.stats
        prompt, cached = new.prompt_tokens - old.prompt_tokens, new.cached_tokens - old.cached_tokens
        if new != old and new.prompt_tokens >= old.prompt_tokens:  # A new core counts from nothing.
            output, pool = new.output_tokens - old.output_tokens, core.ready.limits.kv_tokens
            logger.info(
                f"{new.running} running, {new.waiting} waiting; {prompt / STATUS_SECONDS:,.0f} prompt tok/s "
                f"({cached / (prompt or 1):.0%} cached), {output / STATUS_SECONDS:,.0f} output tok/s; "
                f"pool {new.used_slots / pool:.0%} in use; {new.preemptions - old.preemptions} preemptions"
            )
        old = new
