"""What the loader needs of a source of weights."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from radixlm_kernels.experts.interface import Expert
from radixlm_kernels.linear.quantized import Quantized, Rounding

from ..specs.experts import ExpertsSpec

ALL = slice(0, None)


class Cut(NamedTuple):
    """The part of a matrix to load. Rows are its outputs, and columns its inputs."""

    rows: slice = ALL
    columns: slice = ALL


class Asked(NamedTuple):
    """What the engine's settings ask to have in FP8, beyond what is stored so."""

    weights: bool = False
    inputs: bool = False
    kv: bool = False


class Weights(Protocol):
    """Each shape is that of the whole tensor, whatever is cut from it."""

    device: torch.device
    dtype: torch.dtype  # the model's

    def has(self, matrix: str) -> bool: ...

    def tensor(self, name: str, shape: tuple[int, ...], cut: tuple[slice, ...] = ()) -> Tensor:
        """A tensor that is never quantised, in the model's dtype."""

    def exact(self, name: str, shape: tuple[int, ...], cut: tuple[slice, ...] = ()) -> Tensor:
        """The same in float32, for one that may be stored more finely than the rest."""

    def matrix(
        self, name: str, shape: tuple[int, int], cut: Cut, in_layer: bool
    ) -> Tensor | Quantized:
        """A matrix, quantised if it is stored so. `quantize` rounds only those ``in_layer``."""

    def rounding(self, matrix: str) -> Rounding | None:
        """How a quantised matrix's inputs are to be rounded, if `quantize` asks for that."""

    def kv_scales(self, attention: str, heads: int) -> Tensor | None:
        """What to divide keys and values by, as ``[2, head]``, if the pool is in FP8."""

    def expert(self, name: str, spec: ExpertsSpec, index: int, units: slice) -> Expert:
        """Some units of one of the experts under ``name``."""

    def can_cut(self, name: str, inputs: int, width: int) -> bool:
        """Whether each run of ``width`` columns is a matrix by itself."""


def pick_rows(matrix: Tensor | Quantized, rows: Tensor) -> Tensor | Quantized:
    if isinstance(matrix, Tensor):
        return matrix[rows]
    zeros = None if matrix.zeros is None else matrix.zeros[rows]
    factors = None if matrix.factors is None else matrix.factors[rows]
    scales = matrix.scales.index_select(0, rows)
    return matrix._replace(words=matrix.words[rows], scales=scales, zeros=zeros, factors=factors)
