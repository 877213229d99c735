"""Runs the scheduler and the device in turn, so that the host plans while the device computes.

The order is: plan N+1, launch forward N+1, commit N, fill grammar masks, launch sample N+1.
Without overlap it is the same loop, which commits N+1 at once.
"""

import os
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import cycle
from typing import Any, NamedTuple

from ..common.config import EngineConfig
from ..common.messages import Job, Limits, Update
from ..grammar.compiler import Compiled, Compiler, GrammarError
from ..grammar.state import GrammarState, MaskFiller
from .scheduler import Scheduler
from .step import Masks, Runner, Step

MAX_LANES = 12
LANES_PER_CPU = 0.75
LANES_FROM = 16  # open requests. With fewer, masks cost less than compiling a grammar again.
EARLY_COMMIT_FROM = 16  # masked rows in a step
COMPILE_WAIT_SECONDS = 0.01  # the longest that a step with nothing to run waits for a grammar


class Compiling(NamedTuple):
    """A job that joins the queue once a thread has compiled its grammar."""

    job: Job
    grammar: Future[Compiled]


class StepLoop:
    """Takes jobs, and turns them into updates one `step` at a time."""

    def __init__(
        self, runner: Runner[Any, Any], limits: Limits, config: EngineConfig, compiler: Compiler
    ) -> None:
        self.runner = runner
        self.scheduler = Scheduler(
            limits, config.prefix_cache, config.lease_seconds, config.speculate
        )
        self._config = config
        self._compiler = compiler
        lane_count = _lane_count()
        self._mask_filler = MaskFiller(lane_count, limits.vocab)
        self._lanes = cycle(range(lane_count))
        self._compiling: dict[int, Compiling] = {}  # by job id
        # The step that is launched but not committed, and the runner's handle on its results.
        self._in_flight: Step | None = None
        self._sampled: Any = None

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.requests or self._compiling)

    def add(self, job: Job, grammar: str | None = None) -> None:
        """Queue a job, after compiling its grammar in a thread if it has one."""
        if grammar is None:
            self.scheduler.add(job)
            return
        open_requests = len(self.scheduler.requests) + len(self._compiling)
        lane = next(self._lanes) if open_requests >= LANES_FROM else 0
        compiled = self._compiler.compile(grammar, job.close_within_budget, lane)
        self._compiling[job.id] = Compiling(job, compiled)

    def abort(self, job_id: int) -> None:
        if self._compiling.pop(job_id, None):
            self.scheduler.refuse(job_id, "abort")
        self.scheduler.abort(job_id)

    def step(self) -> list[Update]:
        """Launch the next step, commit the one before it, and return the updates that are ready."""
        if self._compiling:
            self._queue_compiled()
        step = self.scheduler.plan()
        if step is None:
            self._commit()
            return self.scheduler.take_updates()

        forward = self.runner.forward(step)
        self._commit()  # The device has the next forward pass queued while the host waits here.
        masks = self._fill_masks(step)
        overlaps = self._may_stay_in_flight(step, masks)
        self._sampled = self.runner.sample(step, forward, masks)
        self._in_flight = step
        if not overlaps:
            self._commit()
        return self.scheduler.take_updates()

    def _queue_compiled(self) -> None:
        """Pass the scheduler the jobs whose grammars are ready."""
        if not self.scheduler.requests:
            futures = {entry.grammar for entry in self._compiling.values()}
            wait(futures, timeout=COMPILE_WAIT_SECONDS, return_when=FIRST_COMPLETED)
        ready = [entry for entry in self._compiling.values() if entry.grammar.done()]
        for job, grammar in ready:
            del self._compiling[job.id]
            try:
                compiled = grammar.result()
                state = GrammarState(compiled, self._compiler.vocabulary, self._config.jump_forward)
                self.scheduler.add(job, state)
            except GrammarError as error:
                self.scheduler.refuse(job.id, "error", str(error))

    def _fill_masks(self, step: Step) -> Masks | None:
        allowed = self.scheduler.constraints(step)
        if not allowed:
            return None
        bits = self._mask_filler.fill(list(allowed.values()))
        return Masks(list(allowed), bits)

    def _may_stay_in_flight(self, step: Step, masks: Masks | None) -> bool:
        """Whether to plan the next step before this one is committed."""
        if not self._config.overlap:
            return False
        if masks and len(masks.job_ids) >= EARLY_COMMIT_FROM and self.runner.is_idle():
            # The device waits for the host, so planning ahead would gain nothing, and would put
            # off forced tokens by a step.
            return False
        return not self.scheduler.needs_commit(step)

    def _commit(self) -> None:
        """Wait for the step in flight, if there is one, and pass the scheduler its results."""
        step = self._in_flight
        if step is None:
            return
        sampled = self._sampled
        self._in_flight = None
        self._sampled = None
        self.scheduler.commit(step, self.runner.wait(sampled))


def _lane_count() -> int:
    cpu_count = os.cpu_count() or 1
    return min(max(int(cpu_count * LANES_PER_CPU), 1), MAX_LANES)
