"""What every block's spec tells the code around it."""

from typing import Literal, NamedTuple, Protocol, Self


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


class KvCache(NamedTuple):
    """What a layer keeps of each token."""

    heads: int
    head_size: int
    window: int = 0  # If set, only the last so many tokens are ever read.

    @property
    def key_size(self) -> int:
        """The numbers in a token's keys. Its values have as many."""
        return self.heads * self.head_size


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
