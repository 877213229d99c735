"""Runs the scheduler and the device in turn, so that the host plans while the device computes.

The order is: plan N+1, launch forward N+1, commit N, fill grammar masks, launch sample N+1.
Without overlap it is the same loop, which commits N+1 at once.
"""

import os
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import cycle
from typing import Any, NamedTuple

from ..common.config import EngineConfig
from ..common.errors import RequestError
from ..common.messages import Job, Limits, Update
from ..grammar.compiled import Compiled, GrammarError, Source
from ..grammar.compiler import Compiler
from ..grammar.masks import MaskFiller
from ..grammar.remote import Remotes, RemoteState
from ..grammar.state import GrammarState
from .adapters import Seating
from .request import Request
from .resume_points import Spell
from .scheduler import Scheduler
from .step import Masks, Runner, Step

MAX_LANES = 12
LANES_PER_CPU = 0.75
LANES_FROM = 16  # open requests. With fewer, masks cost less than compiling a grammar again.
EARLY_COMMIT_FROM = 16  # masked rows in a step
GRAMMAR_WAIT_SECONDS = 0.01  # the longest that a step with nothing to run waits for a grammar
IMAGE_WAIT_SECONDS = 0.01  # and for an image
QUEUE_SECONDS = 0.05  # the longest that a step spends on queueing jobs with grammars


class Compiling(NamedTuple):
    """A job that joins the queue once a thread has compiled its grammar."""

    job: Job
    source: Source
    grammar: Future[Compiled]


class StepLoop:
    """Takes jobs, and turns them into updates one `step` at a time."""

    def __init__(
        self,
        runner: Runner[Any, Any],
        limits: Limits,
        config: EngineConfig,
        compiler: Compiler,
        spell: Spell | None = None,
    ) -> None:
        self.runner = runner
        decode_image = runner.decode_image if limits.image_tokens else None
        self.scheduler = Scheduler(
            limits, config.prefix_cache, config.lease_seconds, config.speculate, decode_image, spell
        )
        self.seating: Seating | None = None  # in an engine with room for adapters
        self._config = config
        self._compiler = compiler
        lane_count = _lane_count()
        self._mask_filler = MaskFiller(lane_count, limits.vocab)
        self._lanes = cycle(range(lane_count))
        self._compiling: dict[int, Compiling] = {}  # by job id
        self._remotes: Remotes | None = None
        if not compiler.unusable:
            self._remotes = Remotes(compiler.vocabulary, config.jump_forward, lane_count)
        self._idle = False  # whether the last step had nothing to run and nothing to report
        # The step that is launched but not committed, and the runner's handle on its results.
        self._in_flight: Step | None = None
        self._sampled: Any = None

    @property
    def busy(self) -> bool:
        host = self.scheduler.host
        return bool(self.scheduler.requests or self._compiling or (host and host.busy))

    def add(self, job: Job, grammar: str | None = None, heavy: bool = False) -> None:
        """Queue a job, once its grammar is compiled: in a thread or, if ``heavy``, in a sandbox."""
        if self.seating:
            try:
                job = self.seating.bind(job)
            except RequestError as error:
                self.scheduler.refuse(job.id, "error", str(error))
                return
        if grammar is None:
            self.scheduler.add(job)
            return
        source = Source(grammar, job.close_within_budget)
        if heavy:
            self.scheduler.add(job, RemoteState(source, may_spread=False))
            return
        open_requests = len(self.scheduler.requests) + len(self._compiling)
        lane = next(self._lanes) if open_requests >= LANES_FROM else 0
        compiled = self._compiler.compile(grammar, job.close_within_budget, lane)
        self._compiling[job.id] = Compiling(job, source, compiled)

    def open_jobs(self) -> list[Job]:
        """Those that have been added, and that a step may yet run or is still running."""
        holders: list[Request | Compiling] = [*self.scheduler.requests.values()]
        holders += self._compiling.values()
        return [holder.job for holder in holders]

    def abort(self, job_id: int) -> None:
        if self._compiling.pop(job_id, None):
            self.scheduler.refuse(job_id, "abort")
        self.scheduler.abort(job_id)

    def step(self) -> list[Update]:
        """Launch the next step, commit the one before it, and return the updates that are ready."""
        if self._compiling:
            self._queue_compiled()
        remotes = self._remotes
        if remotes and remotes.jobs:
            self._take_answers(remotes)

        host = self.scheduler.host
        if host:
            self.scheduler.end_copies(self.runner.take_ended_copies())
        step = self.scheduler.plan()
        if host:  # A load need not wait for this step, but a store reads what the step writes.
            for load in host.loads.take_copies():
                self.runner.start_copy(load)
        if step is None:
            self._commit()
        else:
            self._launch(step)
        if host and (store := host.stores.take_copy()):
            self.runner.start_copy(store)

        updates = self.scheduler.take_updates()
        self._idle = step is None and not updates
        if self._idle and self.scheduler.images:
            self.scheduler.images.wait(IMAGE_WAIT_SECONDS)
        if remotes:
            self._tell_sandboxes(remotes, updates)
        return updates

    def _launch(self, step: Step) -> None:
        forward = self.runner.forward(step)
        self._commit()  # The device has the next forward pass queued while the host waits here.
        masks = self._fill_masks(step)
        overlaps = self._may_stay_in_flight(step, masks)
        self._sampled = self.runner.sample(step, forward, masks)
        self._in_flight = step
        if not overlaps:
            self._commit()

    def _queue_compiled(self) -> None:
        """Pass the scheduler the jobs whose grammars are ready."""
        if not self.scheduler.requests:
            futures = {entry.grammar for entry in self._compiling.values()}
            wait(futures, timeout=GRAMMAR_WAIT_SECONDS, return_when=FIRST_COMPLETED)
        ready = [entry for entry in self._compiling.values() if entry.grammar.done()]
        deadline = time.perf_counter() + QUEUE_SECONDS
        for entry in ready:
            del self._compiling[entry.job.id]
            self._queue(entry)
            if time.perf_counter() > deadline:
                return

    def _queue(self, entry: Compiling) -> None:
        try:
            compiled = entry.grammar.result()
        except GrammarError as error:
            if self._remotes:  # A sandbox has wider limits.
                self.scheduler.add(entry.job, RemoteState(entry.source, may_spread=False))
            else:
                self.scheduler.refuse(entry.job.id, "error", str(error))
            return
        state = GrammarState(compiled, self._compiler.vocabulary, self._config.jump_forward)
        self.scheduler.add(entry.job, state)

    def _take_answers(self, remotes: Remotes) -> None:
        """Resume the requests whose sandboxes have answered, up to a step's worth of tokens."""
        room = self.scheduler.limits.step_tokens
        for answer in remotes.take_answers(timeout=GRAMMAR_WAIT_SECONDS if self._idle else 0):
            self.scheduler.resume(answer)
            room -= len(answer.tokens)
            if room <= 0:
                return

    def _tell_sandboxes(self, remotes: Remotes, updates: list[Update]) -> None:
        for state, question in self.scheduler.take_questions():
            remotes.ask(state, question)
        if remotes.jobs:
            for update in updates:
                if update.finish:
                    remotes.forget(update.id)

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
