"""Changes a loaded model between steps: new weights, sleep and waking. Every rank does the same.

A change first does all that may fail, while nothing has been touched, and the ranks agree on the
result. An error after that ends the core, so a model that is half changed never serves.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..common.errors import StartupError
from ..common.messages import Change
from ..models.adapters.seats import AdapterWeights
from ..models.base import Model
from ..models.weights.in_place import Visit, check_fits, copy_part
from .device import free_memory
from .ranks import Ranks
from .runner import ModelRunner
from .sleep import Sleep

LoadAgain = Callable[[Model, Change, Visit], None]  # as `Rank.load_again`


class Changes:
    """No step and no copy between the tiers may be under way during a change."""

    def __init__(self, runner: ModelRunner, load_again: LoadAgain, ranks: Ranks | None) -> None:
        self._runner = runner
        self._load_again = load_again
        self._ranks = ranks
        self._sleep: Sleep | None = None

    def make(self, change: Change) -> str | None:
        """Make a change, or else return why not. Everything is then as it was."""
        self._synchronize()
        self._runner.latest = ()  # The watch on the GPU must not take this work for a hung step.
        match change.action:
            case "update_weights":
                refusal = self._update(change)
            case "sleep":
                refusal = None if self._sleep else self._fall_asleep()
            case "wake":
                refusal = self._wake(self._sleep) if self._sleep else None
        self._synchronize()  # A step's kernels read weights before they wait for earlier work.
        free_memory(self._runner.device)
        return refusal

    def write_adapter(self, seat: int, weights: AdapterWeights) -> None:
        """Fill a seat that no job has. Unlike a change, this may come between any two steps."""
        assert self._runner.adapters is not None
        self._runner.adapters.write(seat, weights, self._memory_of)

    def _update(self, change: Change) -> str | None:
        """Load the weights twice, to check and then to copy: two whole models may not fit."""
        model = self._runner.model
        refusal = self._attempt(partial(self._load_again, model, change, check_fits))
        if refusal:
            return f"The weights were not updated. {refusal}"
        try:
            self._load_again(model, change, self._copy)
        except StartupError as error:
            raise RuntimeError(f"The files changed while they were being copied: {error}") from None
        return None

    def _copy(self, name: str, old: object, new: object) -> None:
        check_fits(name, old, new)
        copy_part(old, new, self._memory_of)

    def _memory_of(self, tensor: Tensor) -> Tensor:
        return self._sleep.memory_of(tensor) if self._sleep else tensor

    def _fall_asleep(self) -> str | None:
        sleep = Sleep(self._runner)
        refusal = self._attempt(partial(sleep.save, self._ranks.size if self._ranks else 1))
        if refusal:
            return f"The engine cannot sleep. {refusal}"
        sleep.begin()
        self._sleep = sleep
        return None

    def _wake(self, sleep: Sleep) -> str | None:
        refusal = self._attempt(sleep.reserve)
        if refusal:
            sleep.release()
            return f"The engine is still asleep. {refusal} Free some memory, and wake it again."
        sleep.restore()
        self._sleep = None
        self._synchronize()
        self._runner.recapture_graphs()
        return None

    def _attempt(self, work: Callable[[], None]) -> str | None:
        """Do work that changes nothing that serves. Returns the first error of any rank."""
        error = None
        try:
            work()
        except (StartupError, MemoryError) as failure:
            error = str(failure) or "There is too little memory."
        except torch.OutOfMemoryError as failure:
            error, _, _ = str(failure).partition(" If")  # The rest is advice on torch's allocator.
        except Exception as failure:  # The libraries that read files let many kinds through.
            error = f"{type(failure).__name__}: {failure}"
        errors = self._ranks.exchange(error) if self._ranks else [error]
        return next(filter(None, errors), None)

    def _synchronize(self) -> None:
        if self._runner.device.type == "cuda":
            torch.cuda.synchronize(self._runner.device)
