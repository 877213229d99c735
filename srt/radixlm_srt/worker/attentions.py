"""A model's attention: one for each kind of layer, planned together."""

from collections.abc import Callable, Sequence

from radixlm_kernels.attention.interface import Attention, Groups, Heads, Spans
from radixlm_kernels.recurrent.interface import DeltaHeads, Recurrence

from ..models.base import Places
from ..models.specs.base import LayerKind, StateCache
from .tables import TokenInputs


class Attentions:
    """``kinds`` has each layer's, and ``make`` is called once for each kind of attention."""

    def __init__(
        self, kinds: Sequence[LayerKind | StateCache], make: Callable[[LayerKind], Attention]
    ) -> None:
        self._kinds = kinds
        attending = [kind for kind in dict.fromkeys(kinds) if isinstance(kind, LayerKind)]
        self._by_kind = {kind: make(kind) for kind in attending}
        self.plan_reads_table = any(each.plan_reads_table for each in self._by_kind.values())

    def plan(self, spans: Spans, groups: Groups, tokens: int) -> None:
        for attention in self._by_kind.values():
            attention.plan(spans, groups, tokens)

    def places(self, inputs: TokenInputs, recurrence: Recurrence | None) -> list[Places]:
        """Where a step's tokens stand in each layer."""
        by_kind: dict[LayerKind | StateCache, Places] = {}
        for kind, attention in self._by_kind.items():
            slots = inputs.window_slots if kind.cache.window else inputs.slots
            by_kind[kind] = Places(inputs.positions, slots, attention, recurrence)
        first = next(iter(by_kind.values()))  # Any will do for a recurrent layer.
        return [by_kind.get(kind, first) for kind in self._kinds]


def heads_of(kind: LayerKind) -> Heads:
    return Heads(kind.query_heads, kind.cache.heads, kind.cache.head_size)


def delta_heads_of(cache: StateCache) -> DeltaHeads:
    return DeltaHeads(
        cache.key_heads, cache.value_heads, cache.key_size, cache.value_size, cache.taps
    )
