"""The overlap loop: plan N+1, launch forward N+1, commit N, fill grammar masks, launch sample N+1."""

import os
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import cycle
from typing import Any

from ..common.config import EngineConfig
from ..common.messages import Job, Limits, Update
from ..grammar.compiler import Compiled, Compiler, GrammarError
from ..grammar.state import GrammarState, MaskFiller
from .scheduler import Scheduler
from .step import Masks, Runner, Step

MAX_LANES = 12
LANES_FROM = 16  # open requests. With fewer, masks cost less than compiling a grammar again.
EARLY_COMMIT_FROM = 16  # masked rows in a step


class StepLoop:
    def __init__(self, runner: Runner[Any, Any], limits: Limits, config: EngineConfig, compiler: Compiler) -> None:
        self.runner = runner
        self.scheduler = Scheduler(limits, config.prefix_cache, config.lease_seconds, config.speculate)
        lanes = min(max((os.cpu_count() or 1) * 3 // 4, 1), MAX_LANES)
        self._config, self._compiler, self._mask_filler = config, compiler, MaskFiller(lanes, limits.vocab)
        self._lanes = cycle(range(lanes))
        self._compiling: dict[int, tuple[Job, Future[Compiled]]] = {}
        self._in_flight: tuple[Step, Any] | None = None

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.requests or self._compiling)

    def add(self, job: Job, grammar: str | None = None) -> None:
        if grammar is None:
            self.scheduler.add(job)
        else:
            lane = next(self._lanes) if len(self.scheduler.requests) + len(self._compiling) >= LANES_FROM else 0
            self._compiling[job.id] = job, self._compiler.compile(grammar, job.close_within_budget, lane)

    def abort(self, job_id: int) -> None:
        if self._compiling.pop(job_id, None):
            self.scheduler.refuse(job_id, "abort")
        self.scheduler.abort(job_id)

    def step(self) -> list[Update]:
        if self._compiling:
            self._start_compiled()
        step = self.scheduler.plan()
        forward = self.runner.forward(step) if step else None
        self._commit()  # The device has the next forward pass queued while the host waits here.
        overlap = self._config.overlap
        if step:
            masks = self._masks(step)
            # If the device waits for the host, planning ahead gains nothing, and puts off forced tokens by a step.
            overlap = overlap and not (masks and len(masks.job_ids) >= EARLY_COMMIT_FROM and self.runner.is_idle())
            overlap = overlap and not self.scheduler.needs_commit(step)
            self._in_flight = step, self.runner.sample(step, forward, masks)
        if not overlap:
            self._commit()
        return self.scheduler.take_updates()

    def _start_compiled(self) -> None:
        if not self.scheduler.requests:
            wait({future for _, future in self._compiling.values()}, 0.01, FIRST_COMPLETED)
        for job, future in [entry for entry in self._compiling.values() if entry[1].done()]:
            del self._compiling[job.id]
            try:
                self.scheduler.add(job, GrammarState(future.result(), self._compiler.vocabulary, self._config.jump_forward))
            except GrammarError as error:
                self.scheduler.refuse(job.id, "error", str(error))

    def _masks(self, step: Step) -> Masks | None:
        if limits := self.scheduler.constraints(step):
            return Masks(list(limits), self._mask_filler.fill(list(limits.values())))
        return None

    def _commit(self) -> None:
        if self._in_flight:
            (step, sampled), self._in_flight = self._in_flight, None
            self.scheduler.commit(step, self.runner.wait(sampled))
