"""The spec of the block that gives a layer an embedding of its own."""

from typing import Self

import msgspec

from .base import Matrix


class LayerInputSpec(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """It is so narrow that every rank runs all of it, which spares a collective."""

    hidden: int
    width: int  # of the layer's input

    @property
    def gate(self) -> Matrix:
        return Matrix("per_layer_input_gate", self.width, self.hidden, False, "none", units=1)

    @property
    def projection(self) -> Matrix:
        return Matrix("per_layer_projection", self.hidden, self.width, False, "none", units=1)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (self.gate, self.projection)

    def indivisible(self, ranks: int) -> str | None:
        return None

    def shard(self, ranks: int) -> Self:
        return self
