"""What a Gated DeltaNet kernel is told about a step.

A value head keeps a matrix that maps keys to values. Each token shrinks it by a decay, and then
corrects what it gives for the token's key, by a share `beta` of the error. The token's output is
what the matrix gives for its query. Queries, keys and values first pass a short convolution.
"""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..arrays import Ints

EMPTY_SLOT = 0  # It holds zeros, the state before any token, and is never written.
UNIT_EPS = 1e-6  # added to the squared length of a query or a key


class DeltaHeads(NamedTuple):
    """A layer's shape on one rank. Each key head serves consecutive value heads."""

    key: int  # how many key heads there are, and as many query heads
    value: int
    key_size: int
    value_size: int
    taps: int  # how many tokens the convolution sees, the newest among them

    @property
    def per_key(self) -> int:
        """How many value heads read one key head."""
        return self.value // self.key

    @property
    def channels(self) -> int:
        """The width of all queries, keys and values, side by side."""
        return 2 * self.key * self.key_size + self.value * self.value_size

    @property
    def head_channels(self) -> int:
        """The width of the query, the key and the value that one value head reads."""
        return 2 * self.key_size + self.value_size

    def state_bytes(self, dtype: torch.dtype) -> int:
        """The size of one slot of one layer's `States`."""
        matrix = self.value_size * self.key_size * torch.float32.itemsize
        tail = (self.taps - 1) * self.head_channels * dtype.itemsize
        return self.value * (matrix + tail)


class States(NamedTuple):
    """One layer's pool. Each value head has its own tail, so that heads never wait for another."""

    matrices: Tensor  # float32 [slot, value head, key size, value size]
    tails: Tensor  # the convolution's last inputs: [slot, value head, taps - 1, head channels]

    @classmethod
    def allocate(
        cls, heads: DeltaHeads, slots: int, dtype: torch.dtype, device: torch.device
    ) -> "States":
        """A pool of so many slots, `EMPTY_SLOT` among them. The others hold anything."""
        matrix_shape = (slots, heads.value, heads.key_size, heads.value_size)
        tail_shape = (slots, heads.value, heads.taps - 1, heads.head_channels)
        matrices = torch.empty(matrix_shape, dtype=torch.float32, device=device)
        tails = torch.empty(tail_shape, dtype=dtype, device=device)
        matrices[EMPTY_SLOT] = 0
        tails[EMPTY_SLOT] = 0
        return cls(matrices, tails)


class DeltaWeights(NamedTuple):
    """A layer's small weights, as a checkpoint has them: contiguous, and of any float dtype."""

    conv: Tensor  # [channel, tap], the newest token's tap last
    a_log: Tensor  # [value head]
    dt_bias: Tensor  # [value head]
    norm: Tensor  # [value size]
    eps: float  # of that norm


class DeltaInputs(NamedTuple):
    """The projections' outputs, a row a token. Each may be some columns of a wider tensor."""

    qkv: Tensor  # [token, channel]: all queries, then all keys, then all values
    z: Tensor  # [token, value head * value size]: the output's gate
    b: Tensor  # [token, value head]: beta is its sigmoid.
    a: Tensor  # [token, value head]: the decay is exp(-exp(a_log) * softplus(a + dt_bias)).


class Runs(NamedTuple):
    """Run i reads slot ``sources[i]``, goes over ``counts[i]`` tokens, and writes ``targets[i]``.

    Runs lie end to end from the step's first token, and none is empty. A run whose source is the
    target of the one before continues that one's span. No span writes a slot that another span
    reads or writes.
    """

    firsts: Ints
    counts: Ints
    sources: Ints
    targets: Ints

    def span_bounds(self) -> Ints:
        """The index of each span's first run, and then the number of runs."""
        is_bound = np.ones(len(self.counts) + 1, bool)
        is_bound[1:-1] = self.sources[1:] != self.targets[:-1]
        return np.flatnonzero(is_bound).astype(np.int32)


class Recurrence(Protocol):
    """All of a Gated DeltaNet layer between its projections.

    It is planned once a step, then called once a layer. It is made with the heads, the device and
    the most tokens in a step, and one object serves eager steps and every CUDA graph.
    """

    def suits_graph(self, runs: Runs) -> bool:
        """Whether to replay a graph for such a step. If not, an eager step is faster."""

    def plan(self, runs: Runs, tokens: int, graphed: bool = False) -> None:
        """Prepare one step. Any ``tokens`` beyond the runs' are padding, and come out as zeros.

        ``graphed`` says that the calls are captured in a graph, or replayed from one.
        """

    def __call__(
        self, inputs: DeltaInputs, weights: DeltaWeights, states: States, out: Tensor
    ) -> None:
        """Advance the states, and fill the contiguous ``out[token, value head * value size]``.

        The inputs, the tails and ``out`` have one dtype.
        """
