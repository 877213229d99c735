"""Gives blocks their weights, ready for the device's kernels."""

from collections.abc import Iterator

import torch
from torch import Tensor

from radixlm_kernels.choose import Kernels
from radixlm_kernels.experts.interface import Expert, Experts, Gate, Router
from radixlm_kernels.linear.plain import Linear, Norm
from radixlm_kernels.linear.quantized import Quantized, QuantizedLinear
from radixlm_kernels.linear.rounded import can_round

from ..checkpoint.rope import Rope
from .adapters.seats import AdapterSeats
from .rope import rotation_table
from .specs.base import Matrix
from .specs.experts import ExpertsSpec
from .specs.model import ModelSpec
from .weights.base import ALL, Cut, Weights, pick_rows
from .weights.experts import check_alike

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


class OutNorm:
    """The norm of a block's result, with its addition to the residual: one kernel."""

    def __init__(self, kernels: Kernels, weights: Tensor, eps: float, factor: float) -> None:
        self._add_normed = kernels.add_normed
        self._weights = weights
        self._eps = eps
        self._factor = factor

    def add_to(self, residual: Tensor, result: Tensor, other: Tensor | None = None) -> None:
        self._add_normed(residual, result, other, self._weights, self._eps, self._factor)


class Loader:
    """Loads a whole model. `ShardLoader` loads one rank's share of one."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        kernels: Kernels,
        context_length: int,
        adapters: AdapterSeats | None = None,
    ) -> None:
        assert spec.decoder is not None
        self.spec = spec
        self.weights = weights
        self.kernels = kernels
        self.context_length = context_length
        self._adapters = adapters
        self.token_ids = ALL  # the rows to load of the embedding and the head
        self.decoder = spec.decoder
        self.has_kv_scales = False  # whether any layer so far has
        self.is_head_tied = False  # whether the head proved to be the embedding
        self._rotations: dict[tuple[Rope, int], Tensor] = {}

    def vector(self, name: str, size: int) -> Tensor:
        return self.weights.tensor(name, (size,))

    def own(self, width: int, units: int) -> slice:
        """This rank's share of a side that is made of so many units."""
        return slice(0, width)

    def own_part(self, name: str, heads: int) -> Tensor:
        """Of a vector with a number for each head, the part for this rank's heads."""
        return self.weights.tensor(name, (heads,), cut=(self.own(heads, heads),))

    def kv_scales(self, attention: str, heads: int) -> Tensor | None:
        """For this rank's KV heads, the keys' scales and the values', if the pool needs any."""
        scales = self.weights.kv_scales(attention, heads)
        if scales is None:
            return None
        self.has_kv_scales = True
        return scales[:, self.own(heads, heads)].contiguous()

    def gains(self, name: str, size: int) -> Tensor:
        """A norm's weights. Any offset is added in float32, as 16 bits would round the sum."""
        stored = self.vector(f"{name}.weight", size)
        offset = self.decoder.norm_offset
        return stored.float() + offset if offset else stored

    def norm(self, name: str) -> Norm:
        """An RMS norm over the hidden state."""
        return Norm(self.gains(name, self.spec.hidden), self.decoder.norm_eps)

    def out_norm(self, prefix: str, *names: str, scaled: bool = False) -> OutNorm:
        """``names`` are in the order of `reference.add_normed`'s weights."""
        weights = torch.stack([self.gains(f"{prefix}.{name}", self.spec.hidden) for name in names])
        factor = self.vector(f"{prefix}.layer_scalar", 1).item() if scaled else 1.0
        return OutNorm(self.kernels, weights, self.decoder.norm_eps, factor)

    def rounded(self, scale: float) -> float:
        """An embedding's scale, rounded to the model's dtype as transformers rounds it."""
        return torch.tensor(scale, dtype=self.weights.dtype).item()

    def linear(self, prefix: str, *matrices: Matrix) -> Linear:
        """Matrices of one input, as one product with their outputs side by side."""
        return self._stacked(prefix, {matrix: Cut() for matrix in matrices})

    def widened(self, name: str, shape: tuple[int, int]) -> Tensor:
        """A small matrix in the model's dtype, however it is stored."""
        matrix = self.weights.matrix(name, shape, Cut(), in_layer=False)
        if isinstance(matrix, Tensor):
            return matrix
        identity = torch.eye(shape[1], dtype=self.weights.dtype, device=self.weights.device)
        return QuantizedLinear(matrix, None)(identity).T.contiguous()

    def experts(self, name: str, spec: ExpertsSpec, router: Router) -> Experts:
        return self._experts(name, spec, router, units=slice(0, spec.units))

    def rotations(self, rope: Rope, head_size: int) -> Tensor:
        """RoPE's table, which layers with the same settings share."""
        key = (rope, head_size)
        if key not in self._rotations:
            device = self.weights.device
            self._rotations[key] = rotation_table(rope, head_size, self.context_length, device)
        return self._rotations[key]

    def embedding(self) -> Tensor:
        return self.table(EMBEDDING if self._is_stored(EMBEDDING) else HEAD, self.spec.hidden)

    def table(self, name: str, width: int) -> Tensor:
        """A row for each of this rank's token ids."""
        shape = (self.spec.vocab, width)
        return self.weights.tensor(f"{name}.weight", shape, cut=(self.token_ids,))

    def head(self, embedding: Tensor) -> Linear:
        """The output head, which shares the embedding's memory where they are equal."""
        if not self._is_stored(HEAD):
            self.is_head_tied = True
            return self.kernels.stacked([embedding], [None])
        shape = (self.spec.vocab, self.spec.hidden)
        head = self.weights.matrix(HEAD, shape, Cut(rows=self.token_ids), in_layer=False)
        if isinstance(head, Tensor) and torch.equal(head, embedding):
            self.is_head_tied = True
            head = embedding
        return self.kernels.stacked([head], [None])

    def _is_stored(self, name: str) -> bool:
        """A tied checkpoint may store its one matrix under either name, or under both."""
        return not self.decoder.tied or self.weights.has(name)

    def _stacked(self, prefix: str, cuts: dict[Matrix, Cut]) -> Linear:
        weights = [
            self._with_rounding(f"{prefix}.{matrix.name}", self._weight(prefix, matrix, cut))
            for matrix, cut in cuts.items()
        ]
        biases = [self._bias(prefix, matrix, cut) for matrix, cut in cuts.items()]
        linear = self.kernels.stacked(weights, biases)
        return self._adapters.adapt(linear, prefix, cuts) if self._adapters else linear

    def _experts(self, name: str, spec: ExpertsSpec, router: Router, units: slice) -> Experts:
        def one_by_one() -> Iterator[Expert]:
            first = None
            for index in range(spec.count):
                expert = self.weights.expert(name, spec, index, units)
                first = first or expert
                check_alike(name, expert, first)
                if units.start and expert.down_bias is not None:
                    expert.down_bias.zero_()  # The ranks' results are summed.
                yield expert

        return self.kernels.experts(router, one_by_one(), Gate(spec.gate, spec.alpha, spec.limit))

    def _weight(self, prefix: str, matrix: Matrix, cut: Cut) -> Tensor | Quantized:
        name = f"{prefix}.{matrix.name}"
        if matrix.within is None:
            return self.weights.matrix(name, (matrix.outputs, matrix.inputs), cut, in_layer=True)
        rows = matrix.stored_rows()[cut.rows]
        around = slice(min(rows), max(rows) + 1)
        shape = (matrix.within.stored, matrix.inputs)
        stored = self.weights.matrix(name, shape, Cut(around, cut.columns), in_layer=True)
        return pick_rows(stored, torch.tensor(rows, device=self.weights.device) - around.start)

    def _with_rounding(self, name: str, weight: Tensor | Quantized) -> Tensor | Quantized:
        if isinstance(weight, Tensor):
            return weight
        rounding = self.weights.rounding(name)
        if rounding is None or not can_round(weight, rounding):
            return weight
        return weight._replace(rounding=rounding)

    def _bias(self, prefix: str, matrix: Matrix, cut: Cut) -> Tensor | None:
        if not matrix.bias:
            return None
        name = f"{prefix}.{matrix.name}.bias"
        if matrix.within:
            return self.vector(name, matrix.within.stored)[matrix.stored_rows()[cut.rows]]
        bias = self.weights.tensor(name, (matrix.outputs,), cut=(cut.rows,))
        # Products over cuts of the columns are summed, so only the first cut keeps the bias.
        return bias if cut.columns.start == 0 else bias.zero_()
