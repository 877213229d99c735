"""The spec of a gated MLP block."""

from typing import Self

import msgspec

from .base import Matrix


class MlpSpec(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    hidden: int
    units: int
    name: str = "mlp"  # in the checkpoint
    bias: bool = False
    gelu: bool = False  # whether the gate is GELU, by its tanh approximation, and not SiLU
    out_norm: bool = False  # whether the result is normed before it is added
    scaled: bool = False  # whether the residual is then multiplied by the layer's scalar

    @property
    def gate_up(self) -> tuple[Matrix, ...]:
        return tuple(
            Matrix(name, self.units, self.hidden, self.bias, split="outputs", units=self.units)
            for name in (f"{self.name}.gate_proj", f"{self.name}.up_proj")
        )

    @property
    def down(self) -> Matrix:
        name = f"{self.name}.down_proj"
        return Matrix(name, self.hidden, self.units, self.bias, split="inputs", units=self.units)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (*self.gate_up, self.down)

    @property
    def experts(self) -> None:
        return None

    def indivisible(self, ranks: int) -> str | None:
        return f"{self.units} MLP units" if self.units % ranks else None

    def shard(self, ranks: int) -> Self:
        return msgspec.structs.replace(self, units=self.units // ranks)
