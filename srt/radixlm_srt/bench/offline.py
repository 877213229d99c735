"""Runs the reference workloads through an engine in this process, and prints a table."""

import random
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import RequestError
from ..params import SamplingParams
from ..runtime import Runtime
from . import workloads
from .floor import Floor
from .trace import decode_idle

# A workload with two calls of different kinds gets a row for each.
ROW_NAMES = {"long": ("long-prefill", "long-decode")}


class Call(NamedTuple):
    seconds: float
    floor: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


def run(runtime: Runtime, names: Sequence[str] | None, repeat: int, profile: Path | None) -> None:
    on_gpu = runtime.core.ready.device != "cpu"
    names = names or (list(workloads.WORKLOADS) if on_gpu else ["single"])
    rates = runtime.core.call("measure_device")
    print(
        f"This device reads {rates['bytes_per_s'] / 1e9:,.0f} GB/s and multiplies at {rates['flops'] / 1e12:,.2f} TFLOP/s."
    )
    floor = Floor(runtime.model, runtime.core.ready.itemsize, **rates)
    calls: list[Call] = []

    def generate(requests: list[workloads.Request]) -> list[list[int]]:
        start = time.perf_counter()
        params = [_params(request) for request in requests]
        outputs = runtime.submit([request.prompt for request in requests], params).get(whole=True)
        seconds, ids = time.perf_counter() - start, [output.token_ids for output in outputs]
        if [len(output) for output in ids] != [request.max_tokens for request in requests]:
            raise RuntimeError("An output is not max_tokens long")
        prompt_tokens, cached = sum(o.prompt_tokens for o in outputs), sum(o.cached_tokens for o in outputs)
        calls.append(Call(seconds, floor.seconds(requests, ids), prompt_tokens, cached, sum(map(len, ids))))
        return ids

    try:
        if on_gpu:
            workloads.warm_up(generate)
        else:  # The full warm-up would take a CPU minutes.
            generate([workloads.Request(workloads.ids(random.Random("warm-up"), 128), 16)])
    except RequestError as error:
        print(f"The warm-up was cut short: {error}")

    if profile:
        runtime.core.call("start_profile")
    print(
        f"{'workload':14}{'seconds':>9}{'output tok/s':>14}{'all tok/s':>12}{'cache hits':>12}{'floor s':>9}{'of limit':>10}"
    )
    for name in names:
        runs = []
        try:
            for seed in range(repeat):
                calls.clear()
                workloads.WORKLOADS[name](generate, random.Random(f"{name}-{seed}"))
                runs.append(list(calls) if name in ROW_NAMES else [Call(*map(sum, zip(*calls, strict=True)))])  # type: ignore[arg-type]
        except RequestError as error:
            print(f"{name:14}skipped: {error}")
            continue
        for row_name, results in zip(ROW_NAMES.get(name, [name]), zip(*runs, strict=True), strict=True):
            print(_row(row_name, statistics.median_low(results)), flush=True)  # type: ignore[type-var]
    if profile:
        runtime.core.call("stop_profile", str(profile.resolve()))
        print(f"The trace is in {profile}. Profiling slows the times above.")
        if idle := decode_idle(profile):
            print(
                f"In {idle.steps} steady decode steps of {idle.step_ms:.2f} ms, the GPU was idle {idle.share:.1%} of the time."
            )


def _params(request: workloads.Request) -> SamplingParams:
    # The model's own sampling defaults would change the work.
    plain = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    return SamplingParams(max_tokens=request.max_tokens, temperature=request.temperature, ignore_eos=True, **plain)  # type: ignore[arg-type]


def _row(name: str, call: Call) -> str:
    output_rate, rate = call.output_tokens / call.seconds, (call.prompt_tokens + call.output_tokens) / call.seconds
    hits, share = call.cached_tokens / call.prompt_tokens, call.floor / call.seconds
    return f"{name:14}{call.seconds:9.2f}{output_rate:14,.0f}{rate:12,.0f}{hits:12.1%}{call.floor:9.2f}{share:10.0%}"
