"""Reads from a torch.profiler trace how long the GPU sat idle while decoding."""

import gzip
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import orjson

GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")


class Idle(NamedTuple):
    steps: int
    step_ms: float
    share: float  # of the time with no kernel or copy running, gaps inside a graph included


def decode_idle(path: Path) -> Idle | None:
    """Over the steps from one CUDA graph's launch to the next with no prefill between; None if there are none."""
    data = path.read_bytes()
    events = orjson.loads(gzip.decompress(data) if path.suffix == ".gz" else data)["traceEvents"]
    graphs = {event["args"]["correlation"] for event in events if event.get("name", "").startswith("cudaGraphLaunch")}
    work = sorted((event for event in events if event.get("cat") in GPU_WORK), key=lambda event: event["ts"])
    members = defaultdict(list)
    for at, event in enumerate(work):
        if event["args"].get("correlation") in graphs:
            members[event["args"]["correlation"]].append(at)
    steps, total, idle = 0, 0.0, 0.0
    for graph, following in pairwise(members.values()):
        if following[0] - graph[-1] > len(graph) // 2:  # An eager forward pass ran between them.
            continue
        start = busy_until = work[graph[0]]["ts"]
        for event in work[graph[0] : following[0] + 1]:
            idle += max(event["ts"] - busy_until, 0)
            busy_until = max(busy_until, event["ts"] + event["dur"])
        steps, total = steps + 1, total + work[following[0]]["ts"] - start
    return Idle(steps, total / steps / 1000, idle / total) if steps else None
