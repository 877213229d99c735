"""Runs the reference workloads through an engine in this process, and prints a table."""

import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...common.errors import RequestError
from ...common.params import SamplingParams
from ...frontend.frontend import Frontend
from . import workloads
from .floor import Floor, Sizes
from .trace import decode_idle

ROW_NAMES = {"long": ("long-prefill", "long-decode")}  # The calls of any other workload are summed.
ROW = "{:14}{:>9}{:>14}{:>12}{:>12}{:>9}{:>10}"


class Timing(NamedTuple):
    seconds: float
    floor: float
    prompt_tokens: float
    cached_tokens: float
    output_tokens: float


class Timer:
    """A workload's ``generate``, which records each call."""

    def __init__(self, frontend: Frontend, floor: Floor) -> None:
        self._frontend, self._floor = frontend, floor
        self.timings: list[Timing] = []

    def __call__(self, requests: list[workloads.Request]) -> list[list[int]]:
        if (vocab := self._frontend.model.vocab) < workloads.ID_LIMIT:
            requests = [request._replace(prompt=[i % vocab for i in request.prompt]) for request in requests]
        start = time.perf_counter()
        # Each setting is given, since the model's own defaults would change the work.
        params = [
            SamplingParams(
                max_tokens=count, temperature=t, ignore_eos=True, top_k=0, top_p=1, min_p=0, repetition_penalty=1
            )
            for _, count, t in requests
        ]
        outputs = self._frontend.submit([request.prompt for request in requests], params).get(whole=True)
        seconds, ids = time.perf_counter() - start, [output.token_ids for output in outputs]
        if [len(output) for output in ids] != [request.max_tokens for request in requests]:
            raise RuntimeError("An output is not max_tokens long")
        prompt_tokens, cached = sum(o.prompt_tokens for o in outputs), sum(o.cached_tokens for o in outputs)
        self.timings.append(
            Timing(seconds, self._floor.seconds(requests, ids), prompt_tokens, cached, sum(map(len, ids)))
        )
        return ids

    def rows(self, name: str, workload: workloads.Workload, seed: int) -> list[Timing]:
        self.timings = []
        workload(self, random.Random(f"{name}-{seed}"))
        return self.timings if name in ROW_NAMES else [Timing(*map(sum, zip(*self.timings, strict=True)))]


def run(
    frontend: Frontend,
    names: Sequence[str] | None,
    repeat: int,
    profile: Path | None,
    own: workloads.Workload | None = None,
) -> bool:
    """``own`` runs in place of the reference workloads. Returns whether any ran, and every document was valid."""
    on_gpu, rates = frontend.core.ready.device != "cpu", frontend.core.call("measure_device")
    print(
        f"This device reads {rates['bytes_per_s'] / 1e9:,.0f} GB/s and multiplies {rates['flops'] / 1e12:.2f} TFLOP/s."
    )
    rates = {name: rate * frontend.config.tp for name, rate in rates.items()}
    timer = Timer(frontend, Floor(frontend.model, Sizes.of(frontend), **rates))
    known = {"random": own} if own else workloads.WORKLOADS
    names = names or (list(known) if on_gpu or own else ["single"])
    try:
        if on_gpu and not own and set(names) != {"json"}:
            workloads.warm_up(timer)
        else:  # The full warm-up would take a CPU minutes.
            timer([workloads.Request(workloads.ids(random.Random("warm-up"), 128), 16)])
    except RequestError as error:
        print(f"The warm-up was cut short: {error}")

    if profile:
        frontend.core.call("start_profile")
    print(ROW.format("workload", "seconds", "output tok/s", "all tok/s", "cache hits", "floor s", "of limit"))
    ran, valid = False, True
    for name in names:
        try:
            if name == "json":
                ran, valid = True, _run_json(frontend, repeat)
                continue
            runs = [timer.rows(name, known[name], seed) for seed in range(repeat)]
        except RequestError as error:
            print(f"{name:14}skipped: {error}")
            continue
        ran = True
        for row_name, timings in zip(ROW_NAMES.get(name, [name]), zip(*runs, strict=True), strict=True):
            print(_row(row_name, sorted(timings)[repeat // 2]), flush=True)
    if profile:
        frontend.core.call("stop_profile", str(profile.resolve()))
        print(f"The trace is in {profile}. Profiling slows the times above.")
        if idle := decode_idle(profile):
            print(f"The GPU was idle for {idle.share:.1%} of {idle.steps} decode steps of {idle.step_ms:.2f} ms.")
    return ran and valid


def _run_json(frontend: Frontend, repeat: int) -> bool:
    """Returns whether every document was valid. It needs real weights, and has no floor."""
    from . import json_workload

    def generate(prompts: list[str], schema: dict[str, Any]) -> list[str]:
        params = SamplingParams(max_tokens=256, temperature=0, json_schema=schema)
        return [output.text for output in frontend.submit(prompts, [params] * len(prompts)).get(whole=True)]

    runs = [list(json_workload.run(generate, seed)) for seed in range(repeat)]
    for rows in zip(*runs, strict=True):
        name, seconds, _ = sorted(rows)[repeat // 2]
        print(f"{name:14}{seconds:9.2f}    {sum(invalid for _, _, invalid in rows)} invalid documents", flush=True)
    return not any(invalid for rows in runs for _, _, invalid in rows)


def _row(name: str, timing: Timing) -> str:
    seconds, floor, prompt, cached, output = timing
    rates = f"{output / seconds:,.0f}", f"{(prompt + output) / seconds:,.0f}"
    return ROW.format(
        name, f"{seconds:.2f}", *rates, f"{cached / prompt:.1%}", f"{floor:.2f}", f"{floor / seconds:.0%}"
    )
