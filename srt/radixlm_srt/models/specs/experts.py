"""The specs of blocks with routed experts."""

from typing import Literal, Self

import msgspec

from .base import Matrix
from .mlp import MlpSpec

# Ranks divide an expert's units in runs of so many, between which every format can be cut.
RUN = 32


class ExpertsSpec(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """Gated MLPs, of which a router picks a few for each token. Each rank has a part of each."""

    hidden: int
    units: int  # of one expert
    count: int
    top: int  # how many a token takes
    gate: Literal["silu", "gelu_tanh", "clamped"] = "silu"
    alpha: float = 0.0  # how steep a clamped gate is
    limit: float = 0.0  # and where it is clamped
    renormalize: bool = True  # whether the shares of the experts taken add up to 1
    bias: bool = False  # whether the router and each matrix have one
    interleaved: bool = False  # In a stack, a gate's outputs alternate with the other half's.

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        """None that every token meets, but for the router's, which is too small to count."""
        return ()

    @property
    def experts(self) -> "ExpertsSpec":
        return self

    @property
    def expert_weights(self) -> int:
        """The weights of one expert."""
        return 3 * self.hidden * self.units

    def own_units(self, rank: int, ranks: int) -> slice:
        """One rank's units. Where the runs do not divide evenly, the first ranks have one more."""
        run = RUN if self.units % RUN == 0 and self.units >= RUN * ranks else 1
        each, left_over = divmod(self.units // run, ranks)
        first = rank * each + min(rank, left_over)
        runs = each + 1 if rank < left_over else each
        return slice(first * run, (first + runs) * run)

    def indivisible(self, ranks: int) -> str | None:
        return f"{self.units} units of an expert" if self.units < ranks else None

    def shard(self, ranks: int) -> Self:
        return msgspec.structs.replace(self, units=self.own_units(0, ranks).stop)


class MlpAndExpertsSpec(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """An MLP beside experts. Each one's result is normed, and then their sum is."""

    mlp: MlpSpec
    experts: ExpertsSpec

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.mlp.matrices

    def indivisible(self, ranks: int) -> str | None:
        return self.mlp.indivisible(ranks) or self.experts.indivisible(ranks)

    def shard(self, ranks: int) -> Self:
        mlp = self.mlp.shard(ranks)
        return msgspec.structs.replace(self, mlp=mlp, experts=self.experts.shard(ranks))


class SharedAndRoutedSpec(MlpAndExpertsSpec, frozen=True, kw_only=True, tag=True):
    """The MLP is an expert that every token takes, with a share that a gate of its own gives."""
