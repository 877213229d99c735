"""Loads adapters into the core, between two steps."""

import torch

from ..models.adapters.read import blaming_adapter
from ..models.adapters.seats import read_adapter_weights
from ..models.adapters.spec import AdapterSpec
from ..scheduler.adapters import Seated, Seating
from ..scheduler.loop import StepLoop
from .changes import Changes
from .parallel import Leader, NewAdapter


class AdapterLoader:
    """All that can fail comes before the first write, so a bad adapter changes nothing."""

    def __init__(self, seats: int, loop: StepLoop, changes: Changes, dtype: torch.dtype) -> None:
        self._seating = Seating(seats)
        loop.seating = self._seating
        self._loop = loop
        self._changes = changes
        self._dtype = dtype

    def load(self, name: str, adapter: AdapterSpec) -> None:
        """Give ``name`` to an adapter, in place of any that has it."""
        with blaming_adapter(name):
            seat = self._seating.free_seat(name, self._loop.open_jobs())
            weights = read_adapter_weights(adapter, self._dtype)
        if isinstance(self._loop.runner, Leader):
            self._loop.runner.announce(NewAdapter(seat, weights))
        self._changes.write_adapter(seat, weights)
        self._seating.by_name[name] = Seated(seat, adapter.digest)

    def unload(self, name: str) -> None:
        self._seating.by_name.pop(name, None)
