"""Reads from a torch.profiler trace how long the GPU sat idle while decoding."""

import gzip
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import orjson

GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")

# An event has a start "ts" and a length "dur", in microseconds. Work on the GPU has the same
# "correlation" as the call on the host that launched it.
Event = dict[str, Any]


class Idle(NamedTuple):
    steps: int
    step_ms: float
    share: float  # of the time with no kernel or copy running, gaps inside a graph included


def decode_idle(path: Path) -> Idle | None:
    """Measure the decode steps in a trace, or return None if it has none.

    A decode step runs from one CUDA graph's launch to the next, with no prefill between.
    """
    steps = _decode_steps(_read_events(path))
    if not steps:
        return None
    total_us = sum(step[-1]["ts"] - step[0]["ts"] for step in steps)
    idle_us = sum(_idle_microseconds(step) for step in steps)
    return Idle(len(steps), step_ms=total_us / len(steps) / 1000, share=idle_us / total_us)


def _read_events(path: Path) -> list[Event]:
    data = path.read_bytes()
    if path.suffix == ".gz":
        data = gzip.decompress(data)
    events: list[Event] = orjson.loads(data)["traceEvents"]
    return events


def _decode_steps(events: list[Event]) -> list[list[Event]]:
    """The GPU's work in each step, up to and including the first event of the next step."""
    work = [event for event in events if event.get("cat") in GPU_WORK]
    work.sort(key=lambda event: event["ts"])
    graph_launches = {
        event["args"]["correlation"]
        for event in events
        if event.get("name", "").startswith("cudaGraphLaunch")
    }

    positions_by_launch = defaultdict(list)  # where each graph's events lie in `work`
    for position, event in enumerate(work):
        launch = event["args"].get("correlation")
        if launch in graph_launches:
            positions_by_launch[launch].append(position)

    steps = []
    for graph, next_graph in pairwise(positions_by_launch.values()):
        eager_pass_between = next_graph[0] - graph[-1] > len(graph) // 2
        if not eager_pass_between:
            steps.append(work[graph[0] : next_graph[0] + 1])
    return steps


def _idle_microseconds(events: list[Event]) -> float:
    """The gaps between events, which are in order of their starts and may overlap."""
    idle = 0.0
    busy_until = events[0]["ts"]
    for event in events:
        idle += max(event["ts"] - busy_until, 0)
        busy_until = max(busy_until, event["ts"] + event["dur"])
    return idle
