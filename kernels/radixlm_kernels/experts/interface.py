"""What a model gives a layer of routed experts, and what it gets back.

layer = kernels.experts(router, (read_expert(i) for i in range(count)), Gate("silu"))
layer.add_to(residual, norm)
"""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..linear.plain import Norm
from ..linear.quantized import Quantized

MXFP4_GROUP = 32  # columns that share a scale


class Mxfp4(NamedTuple):
    """A matrix of 4-bit floats, as gpt-oss publishes it. Either tensor may be a strided view."""

    blocks: Tensor  # uint8 [output, group, 16]. A byte's low half is the earlier column.
    scales: Tensor  # uint8 [output, group]. A group is multiplied by 2 ** (scale - 127).


Matrix = Tensor | Quantized | Mxfp4  # indexed [output, input]


class Expert(NamedTuple):
    """One gated MLP, on the router's device. All of a layer's have one shape and one format.

    A rank takes some of the units: those rows of `gate` and `up`, and those columns of `down`, cut
    between groups. Ranks may take unequal shares. Only one keeps `down_bias`, and the caller sums
    their results. A `Quantized` may have an `order`, which `gate` and `up` must share.
    """

    gate: Matrix  # [unit, hidden]
    up: Matrix  # [unit, hidden]
    down: Matrix  # [hidden, unit]
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None  # given if and only if `gate_bias` is
    down_bias: Tensor | None = None


class Gate(NamedTuple):
    """How a unit's gate g and its other half u combine.

    silu        silu(g) * u
    gelu_tanh   gelu(g) * u, by the tanh approximation
    clamped     g * sigmoid(alpha * g) * (u + 1), with g at most `limit` and u within it
    """

    kind: Literal["silu", "gelu_tanh", "clamped"]
    alpha: float = 1.702
    limit: float = 7.0


class Router(NamedTuple):
    """Picks the experts with the largest logits. Their shares are a softmax of the logits."""

    weight: Tensor  # [expert, hidden], in the model's dtype
    top: int  # how many experts a token takes
    renormalize: bool = True  # The softmax is over those taken, and not over all.
    bias: Tensor | None = None
    expert_scales: Tensor | None = None  # [expert]. They multiply the shares.
    gains: Tensor | None = None  # [hidden]. For the router alone, they replace the norm's weight.


class Usage(NamedTuple):
    """Sums over all of a layer's steps so far. A graph's padding counts as tokens."""

    steps: int
    touched: int  # distinct experts
    by_chance: float  # as many as tokens that chose at random would have touched


class Experts(ABC):
    """A layer of routed experts, with the RMS norm ahead of it.

    `Kernels.experts` makes one. It takes the experts one at a time and keeps no second copy, so
    give it a generator. Inputs are contiguous, and indexed ``[token, hidden]``.
    """

    name: str  # of what multiplies, for the log

    def __init__(self, router: Router, gate: Gate) -> None:
        self.router = router
        self.gate = gate
        self.count = len(router.weight)
        self._usage = router.weight.new_zeros(len(Usage._fields), dtype=torch.float64)

    @abstractmethod
    def normed(self, x: Tensor, norm: Norm) -> Tensor:
        """The sum, by their shares, of what each token's experts make of the normalised ``x``."""

    def add_to(self, residual: Tensor, norm: Norm) -> None:
        """Add `normed` of ``residual`` to it, in place."""
        residual += self.normed(residual, norm)

    @abstractmethod
    def working_bytes(self, tokens: int) -> int:
        """The most memory that a step of so many tokens takes, its result included."""

    def usage(self) -> Usage:
        """How many experts the steps have read. This waits for the device; counting does not."""
        steps, touched, by_chance = self._usage.tolist()
        return Usage(int(steps), int(touched), by_chance)

    def touched_by_chance(self, tokens: int) -> float:
        missed = (1 - self.router.top / self.count) ** tokens
        return self.count * (1 - missed)
