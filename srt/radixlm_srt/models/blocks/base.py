"""What a block is to the decoder, and to the planning of memory."""

from abc import ABC, abstractmethod
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from radixlm_kernels.experts.interface import Experts
from radixlm_kernels.linear.plain import Linear

from ..base import Cache, Places
from ..loader import Loader

Spec = TypeVar("Spec")


class Conditions(NamedTuple):
    """How the engine will run a block."""

    step_tokens: int
    itemsize: int
    gpu_attention: bool
    context_length: int
    fp8_keys: bool


class Needs(NamedTuple):
    """The bytes that a block needs beside its weights and its cache. All layers share them."""

    activations: int  # in the largest step
    largest_matrix: int  # in the model's dtype
    buffers: int = 0  # that its kernels keep
    per_position: int = 0  # for each position of the context

    @staticmethod
    def together(blocks: list["Needs"]) -> "Needs":
        """What a layer of these blocks needs."""
        return Needs(
            activations=sum(block.activations for block in blocks),
            largest_matrix=max(block.largest_matrix for block in blocks),
            buffers=sum(block.buffers for block in blocks),
            per_position=sum(block.per_position for block in blocks),
        )

    @staticmethod
    def largest(layers: list["Needs"]) -> "Needs":
        """The most that any of these layers needs, of each kind."""
        return Needs(*(max(sizes) for sizes in zip(*layers, strict=True)))


class Block(ABC, Generic[Spec]):
    """Norms the residual stream, computes something from it, and adds that back."""

    linears: tuple[Linear, ...] = ()
    experts: tuple[Experts, ...] = ()

    @abstractmethod
    def __init__(self, spec: Spec, loader: Loader, prefix: str) -> None:
        """Load this rank's share of the whole block ``spec``, from the names under ``prefix``."""

    @abstractmethod
    def add_to(self, residual: Tensor, places: Places, cache: Cache) -> None:
        """Run one step. ``cache`` is the layer's share of the pool."""

    @staticmethod
    @abstractmethod
    def needs(spec: Spec, conditions: Conditions) -> Needs: ...
