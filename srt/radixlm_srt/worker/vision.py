"""Gives a rank its vision tower, or else the reason why it has none.

A model whose tower cannot run still serves text, and each image is refused with that reason.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ..checkpoint.config import read_config
from ..checkpoint.hub import PROCESSOR_FILES, is_pickled
from ..common.errors import StartupError
from ..common.images import SEEING_TYPES
from .memory import wanted_context
from .start import Start

if TYPE_CHECKING:
    from ..models.bridge.tower import Tower

MOST_POOLED_TOKENS = 2**15  # and so the most in one request's images


class Vision:
    """A tower that is described at once, so that memory can be planned, and loaded later."""

    def __init__(self, start: Start, dtype: torch.dtype) -> None:
        self._start = start
        self._dtype = dtype
        self.tower: Tower | None = None
        self.refusal = _reason_against(start)
        if self.refusal:
            return
        from ..models.bridge import tower  # It takes seconds to import.

        try:
            self.tower = tower.Tower(start.folder, dtype)
        except Exception as error:  # transformers raises many kinds.
            self.give_up(f"transformers could not build its vision tower ({error})")

    def give_up(self, reason: str) -> None:
        self.tower = None
        self.refusal = reason

    def pooled_tokens(self, context_length: int) -> int:
        return min(context_length, MOST_POOLED_TOKENS)

    def planned_bytes(self) -> int:
        """The tower's weights and working space, the pool of embeddings, and attention's extra."""
        if not self.tower:
            return 0
        config = self._start.config
        model = self._start.model
        context = wanted_context(config, model)
        itemsize = self._dtype.itemsize
        embeddings = 2 * self.pooled_tokens(context) * model.hidden * itemsize  # and a step's copy

        sight = self.tower.sight
        attending = 0
        for index, kind in enumerate(model.shard(config.tp).attention_kinds(context)):
            if sight.looks_both_ways(index):
                keys = kind.cache.window + sight.most_tokens if kind.cache.window else context
                attending = max(attending, keys * (3 * kind.cache.key_size + sight.most_tokens))
        working = max(self.tower.working_bytes, attending * torch.float32.itemsize)
        return self.tower.weight_bytes + embeddings + working

    def load(self, device: torch.device) -> None:
        if self.tower:
            try:
                self.tower.load(self._start.tower_weights or self._start.weights, device)
            except StartupError as error:
                self.give_up(str(error))


def _reason_against(start: Start) -> str:
    family = start.model.family
    folder = Path(start.folder)
    if family not in SEEING_TYPES:
        return f"it is a {family}, and images need one of {', '.join(SEEING_TYPES)}"
    if not start.config.images:
        return "the engine was started with --no-images"
    if not start.model.decoder:
        return "it has a setting that only transformers' code can run"
    if any(map(is_pickled, start.weights)):
        return "its vision tower is read only from safetensors files"
    if not read_config(folder).get("vision_config"):
        return "its config.json has no vision_config"
    if not any((folder / name).is_file() for name in PROCESSOR_FILES):
        return f"it has no {PROCESSOR_FILES[0]}"
    return ""
