"""Runs the reference workloads through an engine in this process, and prints a table."""

import operator
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...common.errors import RequestError
from ...common.params import SamplingParams
from ...frontend.frontend import Frontend
from . import workloads
from .floor import Floor, Sizes
from .trace import decode_idle
from .workloads import Request, Workload

# The workloads whose calls get a line each in the table. The calls of any other are summed.
CALL_NAMES = {"long": ("long-prefill", "long-decode")}
COLUMNS = ("workload", "seconds", "output tok/s", "all tok/s", "cache hits", "floor s", "of limit")
TABLE_LINE = "{:14}{:>9}{:>14}{:>12}{:>12}{:>9}{:>10}"
EXPERT_COLUMNS = ("experts a step", "by chance")
EXPERTS_LINE = "{:>16}{:>11}"


class Timing(NamedTuple):
    """What was measured for one call, or for several together. Timings sort by their seconds."""

    seconds: float
    floor: float
    prompt_tokens: float
    cached_tokens: float
    output_tokens: float
    # Sums over the steps, and over the layers that have experts.
    routed_layers: float = 0
    experts_touched: float = 0
    experts_by_chance: float = 0  # as many as tokens that chose at random would have touched

    @classmethod
    def total(cls, timings: list["Timing"]) -> "Timing":
        return cls(*(sum(values) for values in zip(*timings, strict=True)))


class Timer:
    """A workload's ``generate``, which adds each call's `Timing` to `timings`."""

    def __init__(self, frontend: Frontend, floor: Floor) -> None:
        self._frontend = frontend
        self._floor = floor
        self.timings: list[Timing] = []

    def __call__(self, requests: list[Request]) -> list[list[int]]:
        model = self._frontend.model
        vocab = model.vocab
        if vocab < workloads.ID_LIMIT:
            requests = [_within_vocab(request, vocab) for request in requests]
        if model.experts and self._frontend.config.random_weights:
            # Greedy rows of a random model would all repeat one token, and take the same experts.
            requests = [_sampling(request) for request in requests]

        counts_before = self._count_experts()
        start = time.perf_counter()
        prompts = [request.prompt for request in requests]
        adapters = list(self._frontend.adapters.named)
        params = [_params(request, adapters) for request in requests]
        outputs = self._frontend.submit(prompts, params).get(whole=True)
        seconds = time.perf_counter() - start

        output_ids = [output.token_ids for output in outputs]
        workloads.check_lengths(requests, output_ids)
        routed, touched, by_chance = map(operator.sub, self._count_experts(), counts_before)
        timing = Timing(
            seconds=seconds,
            floor=self._floor.seconds(requests, output_ids),
            prompt_tokens=sum(output.prompt_tokens for output in outputs),
            cached_tokens=sum(output.cached_tokens for output in outputs),
            output_tokens=sum(len(ids) for ids in output_ids),
            routed_layers=routed,
            experts_touched=touched,
            experts_by_chance=by_chance,
        )
        self.timings.append(timing)
        return output_ids

    def measure(self, name: str, workload: Workload, seed: int) -> dict[str, Timing]:
        """Run a workload once, and return its lines of the table by their names."""
        self.timings = []
        workload(self, workloads.seeded_rng(name, seed))
        if name in CALL_NAMES:
            return dict(zip(CALL_NAMES[name], self.timings, strict=True))
        return {name: Timing.total(self.timings)}

    def _count_experts(self) -> list[float]:
        """The last three fields of `Timing`, since the engine started."""
        counts: list[float] = self._frontend.core.call("count_experts")
        return counts or [0, 0, 0]


def _sampling(request: Request) -> Request:
    return request._replace(temperature=request.temperature or workloads.SAMPLING_TEMPERATURE)


def _within_vocab(request: Request, vocab: int) -> Request:
    return request._replace(prompt=[token % vocab for token in request.prompt])


def _params(request: Request, adapters: list[str]) -> SamplingParams:
    """Give each setting a value, since the model's own defaults would change the work."""
    # The first token is random, and the same in requests that share a prefix.
    adapter = adapters[request.prompt[0] % len(adapters)] if adapters else None
    return SamplingParams(
        lora=adapter,
        max_tokens=request.max_tokens,
        temperature=request.temperature,
        ignore_eos=True,
        top_k=0,
        top_p=request.top_p,
        min_p=0,
        repetition_penalty=1,
    )


def run(
    frontend: Frontend,
    names: Sequence[str] | None,
    repeat: int,
    profile: Path | None,
    own: Workload | None = None,
) -> bool:
    """Time the named workloads, or ``own`` in their place, and print each one's median.

    Returns whether any ran, and every JSON document was valid.
    """
    on_gpu = frontend.core.ready.device != "cpu"
    known = {"random": own} if own else workloads.WORKLOADS
    if not names:
        names = list(known) if on_gpu or own else ["single"]

    timer = Timer(frontend, _measure_floor(frontend))
    if on_gpu and not own and set(names) != {"json"}:
        _warm_up(timer, workloads.warm_up)
    else:  # The full warm-up would take a CPU minutes.
        _warm_up(timer, workloads.short_warm_up)

    if profile:
        frontend.core.call("start_profile")
    experts_heading = EXPERTS_LINE.format(*EXPERT_COLUMNS) if frontend.model.experts else ""
    print(TABLE_LINE.format(*COLUMNS) + experts_heading)
    any_ran = False
    all_valid = True
    for name in names:
        try:
            if name == "json":
                all_valid = _run_json(frontend, repeat)
            else:
                _run_workload(timer, name, known[name], repeat)
            any_ran = True
        except RequestError as error:
            print(f"{name:14}skipped: {error}")
    if profile:
        _finish_profile(frontend, profile)
    return any_ran and all_valid


def _measure_floor(frontend: Frontend) -> Floor:
    """Measure and print one device's rates, and return the floor for all the ranks together."""
    rates = frontend.core.call("measure_device")
    flops = rates["flops"]
    bytes_per_s = rates["bytes_per_s"]
    print(
        f"This device reads {bytes_per_s / 1e9:,.0f} GB/s "
        f"and multiplies {flops / 1e12:.2f} TFLOP/s."
    )
    ranks = frontend.config.tp
    return Floor(frontend.model, Sizes.of(frontend), flops * ranks, bytes_per_s * ranks)


def _warm_up(timer: Timer, warm_up: Callable[[workloads.Generate], None]) -> None:
    try:
        warm_up(timer)
    except RequestError as error:
        print(f"The warm-up was cut short: {error}")


def _run_workload(timer: Timer, name: str, workload: Workload, repeat: int) -> None:
    runs = [timer.measure(name, workload, seed) for seed in range(repeat)]
    for line_name in runs[0]:
        timings = sorted(each[line_name] for each in runs)
        print(_table_line(line_name, timings[repeat // 2]), flush=True)


def _table_line(name: str, timing: Timing) -> str:
    all_tokens = timing.prompt_tokens + timing.output_tokens
    line = TABLE_LINE.format(
        name,
        f"{timing.seconds:.2f}",
        f"{timing.output_tokens / timing.seconds:,.0f}",
        f"{all_tokens / timing.seconds:,.0f}",
        f"{timing.cached_tokens / timing.prompt_tokens:.1%}",
        f"{timing.floor:.2f}",
        f"{timing.floor / timing.seconds:.0%}",
    )
    if not timing.routed_layers:
        return line
    return line + EXPERTS_LINE.format(
        f"{timing.experts_touched / timing.routed_layers:.1f}",
        f"{timing.experts_by_chance / timing.routed_layers:.1f}",
    )


def _run_json(frontend: Frontend, repeat: int) -> bool:
    """Time the JSON workload, and return whether every document was valid.

    It needs real weights, and has no floor.
    """
    from . import json_workload

    def generate(prompts: list[str], schema: dict[str, Any]) -> list[str]:
        params = SamplingParams(
            max_tokens=json_workload.MAX_TOKENS, temperature=0, json_schema=schema
        )
        outputs = frontend.submit(prompts, [params] * len(prompts)).get(whole=True)
        return [output.text for output in outputs]

    runs = [list(json_workload.run(generate, seed)) for seed in range(repeat)]
    all_invalid = 0
    for results in zip(*runs, strict=True):  # one line of the table, from every run
        median = sorted(results, key=lambda result: result.seconds)[repeat // 2]
        invalid = sum(result.invalid for result in results)
        print(f"{median.name:14}{median.seconds:9.2f}    {invalid} invalid documents", flush=True)
        all_invalid += invalid
    return all_invalid == 0


def _finish_profile(frontend: Frontend, path: Path) -> None:
    frontend.core.call("stop_profile", str(path.resolve()))
    print(f"The trace is in {path}. Profiling slows the times above.")
    if idle := decode_idle(path):
        print(
            f"The GPU was idle for {idle.share:.1%} "
            f"of {idle.steps} decode steps of {idle.step_ms:.2f} ms."
        )
