"""The overlap loop: plan N+1, launch forward N+1, commit N, launch sample N+1."""

from typing import Any

from ..messages import Limits, Update
from .scheduler import Scheduler
from .step import Runner, Step


class Core:
    def __init__(self, runner: Runner[Any, Any], limits: Limits, overlap: bool, prefix_cache: bool) -> None:
        self.runner = runner
        self.scheduler = Scheduler(limits, prefix_cache)
        self._overlap = overlap
        self._in_flight: tuple[Step, Any] | None = None

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.requests)

    def step(self) -> list[Update]:
        step = self.scheduler.plan()
        forward = self.runner.forward(step) if step else None
        self._commit()  # The device has the next forward pass queued while the host waits here.
        if step:
            self._in_flight = step, self.runner.sample(step, forward)
        if not self._overlap:
            self._commit()
        return self.scheduler.take_updates()

    def _commit(self) -> None:
        if self._in_flight:
            (step, sampled), self._in_flight = self._in_flight, None
            self.scheduler.commit(step, self.runner.wait(sampled))
