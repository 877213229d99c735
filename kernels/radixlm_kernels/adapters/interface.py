"""What a model supplies to have adapters applied, and the layer that applies them."""

from typing import NamedTuple, Protocol

from torch import Tensor

from ..arrays import Ints
from ..linear.plain import Linear, Norm

NO_ADAPTER = -1  # as a token's seat


class Factors(NamedTuple):
    """Every seat's factors for one layer, whose outputs are those of some parts, side by side.

    An adapter adds ``b @ a @ x`` to each part. What it lacks, of parts or of rank, is zeros.
    """

    a: Tensor  # [seat, part, rank, input]
    b: Tensor  # [seat, output, rank], with the adapter's scale in it
    bounds: tuple[int, ...]  # each part's first output, and then the number of outputs


class AdapterBatch(Protocol):
    """Gives each token of a step its own adapter. No token's result depends on another's."""

    name: str

    def plan(self, seats: Ints) -> None:
        """Take the seat of each of the next step's tokens, padding included."""

    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def add(self, product: Tensor, x: Tensor, factors: Factors) -> None:
        """Add what the adapters make of ``x`` to ``product``, in place."""

    def add_and_gate(self, product: Tensor, x: Tensor, factors: Factors, gelu: bool) -> Tensor:
        """`add` to two parts, and return SiLU or GELU of the first, times the second.

        It may leave ``product`` changed or not.
        """


class AdaptedLinear(Linear):
    """Any layer, quantised or not, with adapters beside it.

    They read the normed inputs and add to the gate's, so the layer fuses neither step.
    """

    def __init__(self, base: Linear, factors: Factors, batch: AdapterBatch) -> None:
        self.name = base.name
        self.base = base
        self.factors = factors
        self._batch = batch

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        product = self.base(x, out)
        self._batch.add(product, x, self.factors)
        return product

    def normed(self, x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
        return self(self._batch.norm(x, norm), out)

    def gated(self, x: Tensor, norm: Norm, gelu: bool = False) -> Tensor:
        normed = self._batch.norm(x, norm)
        return self._batch.add_and_gate(self.base(normed), normed, self.factors, gelu)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        self.base.add_to(residual, x)
        self._batch.add(residual, x, self.factors)
