"""What every block's spec tells the code around it."""

from typing import Literal, NamedTuple, Protocol, Self


class Within(NamedTuple):
    """Where a matrix's rows lie in a stored one, which holds others too or has another order."""

    stored: int  # that one's outputs
    first: int  # the row at which the first unit begins
    stride: int  # from there to the next unit
    order: tuple[int, ...] = ()  # of the rows in each unit, if it is not the stored one


class Matrix(NamedTuple):
    """One matrix of a block, and how ranks split it.

    Split by ``outputs``, each rank makes some of the outputs. Split by ``inputs``, each multiplies
    the inputs that it made, and the products are summed. With ``none``, each has all of it.
    """

    name: str  # in the checkpoint, after its layer's prefix
    outputs: int
    inputs: int
    bias: bool
    split: Literal["outputs", "inputs", "none"]
    units: int  # what that side is made of, such as heads. No unit is cut in two.
    within: Within | None = None

    def stored_rows(self) -> list[int]:
        """For each output, its row in the checkpoint."""
        if self.within is None:
            return list(range(self.outputs))
        _, first, stride, order = self.within
        in_unit = order or range(self.outputs // self.units)
        return [first + unit * stride + row for unit in range(self.units) for row in in_unit]


class KvCache(NamedTuple):
    """What a layer keeps of each token."""

    heads: int
    head_size: int
    window: int = 0  # If set, only the last so many tokens are ever read.

    @property
    def key_size(self) -> int:
        """The numbers in a token's keys. Its values have as many."""
        return self.heads * self.head_size


class StateCache(NamedTuple):
    """What a recurrent layer keeps of a whole text, however long."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def read_numbers(self) -> int:
        """What the value heads read of a token: each a query, a key and a value."""
        return self.value_heads * (2 * self.key_size + self.value_size)

    def state_bytes(self, itemsize: int) -> int:
        """For each value head, a float32 matrix and the convolution's last inputs."""
        matrices = self.value_heads * self.key_size * self.value_size
        return 4 * matrices + itemsize * (self.taps - 1) * self.read_numbers


class LayerKind(NamedTuple):
    """Layers of one kind share a pool, and one plan of attention for each step."""

    query_heads: int
    cache: KvCache


class BlockSpec(Protocol):
    @property
    def matrices(self) -> tuple[Matrix, ...]: ...

    def indivisible(self, ranks: int) -> str | None:
        """What keeps the block from splitting over so many ranks, such as "3 KV heads"."""

    def shard(self, ranks: int) -> Self:
        """The narrower block that each rank runs."""
