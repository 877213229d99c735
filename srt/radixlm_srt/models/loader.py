"""Gives blocks their weights, ready for the device's kernels."""

import torch
from torch import Tensor

from radixlm_kernels.choose import Kernels
from radixlm_kernels.linear.plain import Linear, Norm

from ..checkpoint.rope import Rope
from .rope import rotation_table
from .specs.base import Matrix
from .specs.model import ModelSpec
from .weights.base import ALL, Cut, Weights

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


class Loader:
    """Loads a whole model. `ShardLoader` loads one rank's share of one."""

    def __init__(
        self, spec: ModelSpec, weights: Weights, kernels: Kernels, context_length: int
    ) -> None:
        assert spec.decoder is not None
        self.spec = spec
        self.weights = weights
        self.kernels = kernels
        self.context_length = context_length
        self.token_ids = ALL  # the rows to load of the embedding and the head
        self._decoder = spec.decoder
        self._rotations: dict[tuple[Rope, int], Tensor] = {}

    def vector(self, name: str, size: int) -> Tensor:
        return self.weights.tensor(name, (size,))

    def norm(self, name: str) -> Norm:
        """An RMS norm over the hidden state."""
        return Norm(self.vector(f"{name}.weight", self.spec.hidden), self._decoder.norm_eps)

    def linear(self, prefix: str, *matrices: Matrix) -> Linear:
        """Matrices of one input, as one product with their outputs side by side."""
        return self._stacked(prefix, {matrix: Cut() for matrix in matrices})

    def rotations(self, rope: Rope, head_size: int) -> Tensor:
        """RoPE's table, which layers with the same settings share."""
        key = (rope, head_size)
        if key not in self._rotations:
            device = self.weights.device
            self._rotations[key] = rotation_table(rope, head_size, self.context_length, device)
        return self._rotations[key]

    def embedding(self) -> Tensor:
        name = EMBEDDING if self._is_stored(EMBEDDING) else HEAD
        shape = (self.spec.vocab, self.spec.hidden)
        return self.weights.tensor(f"{name}.weight", shape, cut=(self.token_ids,))

    def head(self, embedding: Tensor) -> Linear:
        """The output head, which shares the embedding's memory where they are equal."""
        if not self._is_stored(HEAD):
            return self.kernels.stacked([embedding], [None])
        shape = (self.spec.vocab, self.spec.hidden)
        head = self.weights.matrix(HEAD, shape, Cut(rows=self.token_ids), in_layer=False)
        if isinstance(head, Tensor) and torch.equal(head, embedding):
            head = embedding
        return self.kernels.stacked([head], [None])

    def _is_stored(self, name: str) -> bool:
        """A tied checkpoint may store its one matrix under either name, or under both."""
        return not self._decoder.tied or self.weights.has(name)

    def _stacked(self, prefix: str, cuts: dict[Matrix, Cut]) -> Linear:
        weights = []
        for matrix, cut in cuts.items():
            name = f"{prefix}.{matrix.name}"
            shape = (matrix.outputs, matrix.inputs)
            weights.append(self.weights.matrix(name, shape, cut, in_layer=True))
        biases = [self._bias(prefix, matrix, cut) for matrix, cut in cuts.items()]
        return self.kernels.stacked(weights, biases)

    def _bias(self, prefix: str, matrix: Matrix, cut: Cut) -> Tensor | None:
        if not matrix.bias:
            return None
        name = f"{prefix}.{matrix.name}.bias"
        bias = self.weights.tensor(name, (matrix.outputs,), cut=(cut.rows,))
        # Products over cuts of the columns are summed, so only the first cut keeps the bias.
        return bias if cut.columns.start == 0 else bias.zero_()
