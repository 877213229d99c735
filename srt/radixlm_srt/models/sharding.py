"""Makes a decoder one rank's share of a model, from outside.

Each matrix says how it splits, so no block or family is named here. A rank also has some of the
vocabulary. The residual stream is whole on each.
"""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from radixlm_kernels.arrays import ceil_div
from radixlm_kernels.choose import Kernels
from radixlm_kernels.experts.interface import Experts, Router, Usage
from radixlm_kernels.linear.plain import Linear, Norm

from .adapters.seats import AdapterSeats
from .decoder import Decoder
from .loader import Loader
from .specs.base import Matrix
from .specs.experts import ExpertsSpec
from .specs.model import ModelSpec
from .weights.base import Cut, Weights


class Collectives(Protocol):
    """This process's place among the ranks. Each must make the same calls, in the same order."""

    rank: int
    size: int
    backend: str

    def sum(self, x: Tensor) -> None:
        """Replace ``x`` by the sum of every rank's."""

    def join(self, x: Tensor) -> Tensor:
        """Every rank's columns, side by side."""


class ShardLoader(Loader):
    """Answers a block's request for a whole matrix with this rank's cut of it."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        kernels: Kernels,
        context_length: int,
        ranks: Collectives,
        adapters: AdapterSeats | None = None,
    ) -> None:
        super().__init__(spec, weights, kernels, context_length, adapters)
        self.ranks = ranks
        self.token_ids = _share(spec.vocab, ranks.rank, ranks.size)
        self.joining_matrices = 0  # those that had to be split by outputs instead

    def own(self, width: int, units: int) -> slice:
        """With fewer units than ranks, neighbours hold the same."""
        shares = min(units, self.ranks.size)
        index = self.ranks.rank * shares // self.ranks.size
        return _share(width, index, shares)

    def experts(self, name: str, spec: ExpertsSpec, router: Router) -> Experts:
        units = spec.own_units(self.ranks.rank, self.ranks.size)
        return SummingExperts(self._experts(name, spec, router, units), self.ranks)

    def linear(self, prefix: str, *matrices: Matrix) -> Linear:
        if matrices[0].split == "none":
            return super().linear(prefix, *matrices)
        if matrices[0].split == "inputs":
            (matrix,) = matrices
            return self._split_by_inputs(prefix, matrix)
        cuts = {matrix: Cut(rows=self.own(matrix.outputs, matrix.units)) for matrix in matrices}
        return self._stacked(prefix, cuts)

    def _split_by_inputs(self, prefix: str, matrix: Matrix) -> Linear:
        columns = self.own(matrix.inputs, matrix.units)
        width = columns.stop - columns.start
        if self.weights.can_cut(f"{prefix}.{matrix.name}", matrix.inputs, width):
            return Summing(self._stacked(prefix, {matrix: Cut(columns=columns)}), self.ranks)
        self.joining_matrices += 1
        rows = _share(matrix.outputs, self.ranks.rank, self.ranks.size)
        return Joining(self._stacked(prefix, {matrix: Cut(rows=rows)}), self.ranks)


class ShardedDecoder(Decoder):
    """One rank's decoder, which has a share of the vocabulary too."""

    def __init__(self, loader: ShardLoader) -> None:
        super().__init__(loader)
        ranks = loader.ranks
        self.spec = loader.spec.shard(ranks.size)
        self._ranks = ranks
        self._token_ids = loader.token_ids
        self._widest_share = ceil_div(self.spec.vocab, ranks.size)
        description = f"{ranks.size} over {ranks.backend}"
        if loader.joining_matrices:
            description += f", {loader.joining_matrices} matrices split by outputs"
        self.kernel_names["ranks"] = description

    def look_up(self, tokens: Tensor, table: Tensor) -> Tensor:
        """Each rank embeds the tokens that it has and gives zeros for the rest, to be summed."""
        first = self._token_ids.start
        nearest = tokens.clamp(first, self._token_ids.stop - 1)
        embedded = super().look_up(nearest - first, table)
        embedded.masked_fill_((nearest != tokens)[:, None], 0)
        self._ranks.sum(embedded)
        return embedded

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        own = super().logits(hidden)
        missing = self._widest_share - own.shape[1]  # The last rank may have fewer ids.
        if missing:
            own = F.pad(own, (0, missing))
        logits = self._ranks.join(own)[:, : self.spec.vocab]
        return logits.contiguous() if out is None else out.copy_(logits)


class Summing(Linear):
    """A matrix split by inputs: a rank multiplies the inputs that it made, and all are summed."""

    def __init__(self, linear: Linear, ranks: Collectives) -> None:
        self.name = linear.name
        self._linear = linear
        self._ranks = ranks

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        product = self._linear(x, out)
        self._ranks.sum(product)
        return product

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        if self._ranks.rank > 0:  # The sum must hold the residual once.
            residual.zero_()
        self._linear.add_to(residual, x)
        self._ranks.sum(residual)

    def takes_gate(self, tokens: int) -> bool:
        return self._linear.takes_gate(tokens)

    def after_gate(self, gate_up: Tensor, gelu: bool = False) -> Tensor:
        product = self._linear.after_gate(gate_up, gelu)
        self._ranks.sum(product)
        return product


class Joining(Summing):
    """Stands in where a quantised matrix's groups of inputs straddle the ranks.

    A rank gathers all the inputs and makes some of the outputs, which costs a second collective.
    """

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        product = self._ranks.join(self._linear(self._ranks.join(x)))
        return product if out is None else out.copy_(product)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        ranks = self._ranks
        columns = _share(residual.shape[1], ranks.rank, ranks.size)
        own = residual[:, columns].clone(memory_format=torch.contiguous_format)
        self._linear.add_to(own, ranks.join(x))
        residual.copy_(ranks.join(own))

    def takes_gate(self, tokens: int) -> bool:
        return False  # The ranks join what the gate gives.


class SummingExperts(Experts):
    """Every rank routes alike and runs its own units of each expert, and all are summed."""

    def __init__(self, experts: Experts, ranks: Collectives) -> None:
        super().__init__(experts.router, experts.gate)
        self.name = experts.name
        self._experts = experts
        self._ranks = ranks

    def normed(self, x: Tensor, norm: Norm) -> Tensor:
        result = self._experts.normed(x, norm)
        self._ranks.sum(result)
        return result

    def working_bytes(self, tokens: int) -> int:
        return self._experts.working_bytes(tokens)

    def usage(self) -> Usage:
        return self._experts.usage()


def _share(width: int, index: int, shares: int) -> slice:
    """One of so many equal shares of a width. The last may be smaller."""
    each = ceil_div(width, shares)
    return slice(index * each, min((index + 1) * each, width))
