"""What is measured of each request to a server, and the report that sums it up."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

PERCENTILES = (50, 90, 99)
ERRORS_SHOWN = 3  # the commonest ones


@dataclass
class Measurement:
    """One request's times, by time.perf_counter, and the usage that the server reported."""

    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the events that carry a choice
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


def report(name: str, seconds: float, measurements: list[Measurement]) -> str:
    """The throughput and latencies of the requests that succeeded, and the others' errors."""
    good = [each for each in measurements if not each.error]
    count = f"{len(good)} of {len(measurements)} requests in {seconds:.2f} s"
    lines = [f"{name}: {count}; {_throughput(good, seconds)}", *_latency_table(good)]

    errors = Counter(each.error for each in measurements if each.error)
    lines += [f"  {times} failed: {error}" for error, times in errors.most_common(ERRORS_SHOWN)]
    return "\n".join(lines)


def _throughput(measurements: list[Measurement], seconds: float) -> str:
    prompt_tokens = sum(each.prompt_tokens for each in measurements)
    cached_tokens = sum(each.cached_tokens for each in measurements)
    output_tokens = sum(each.output_tokens for each in measurements)
    return (
        f"{len(measurements) / seconds:,.1f} requests/s, "
        f"{output_tokens / seconds:,.0f} output tok/s, "
        f"{(prompt_tokens + output_tokens) / seconds:,.0f} all tok/s, "
        f"{cached_tokens / max(prompt_tokens, 1):.1%} cache hits"
    )


def _latency_table(measurements: list[Measurement]) -> list[str]:
    lines = [_table_line("milliseconds", [f"p{percent}" for percent in PERCENTILES])]
    for label, values in _latencies(measurements).items():
        if values:
            cells = [f"{1000 * seconds:.1f}" for seconds in np.percentile(values, PERCENTILES)]
            lines.append(_table_line(label, cells))
    return lines


def _table_line(label: str, cells: list[str]) -> str:
    return f"  {label:18}" + "".join(f"{cell:>10}" for cell in cells)


def _latencies(measurements: list[Measurement]) -> dict[str, list[float]]:
    """Every value of each kind of latency, in seconds."""
    first_token = []
    per_token = []
    between_events = []
    whole_request = []
    for each in measurements:
        first = each.arrivals[0]
        last = each.arrivals[-1]
        first_token.append(first - each.sent)
        if each.output_tokens > 1:
            per_token.append((last - first) / (each.output_tokens - 1))
        between_events += [later - earlier for earlier, later in pairwise(each.arrivals)]
        whole_request.append(last - each.sent)
    return {
        "first token": first_token,
        "per output token": per_token,
        "between events": between_events,
        "whole request": whole_request,
    }
