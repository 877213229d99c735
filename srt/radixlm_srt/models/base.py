"""What the runner needs of a model."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from radixlm_kernels.attention.interface import Attention
from radixlm_kernels.choose import Kernels
from radixlm_kernels.experts.interface import Experts
from radixlm_kernels.recurrent.interface import Recurrence

from .specs.model import ModelSpec

Cache = Any  # a layer's share of a pool: a tensor of keys and values, or `States`
Pixels = dict[str, Tensor]  # an image as a vision tower takes it


class ImageTokens(NamedTuple):
    """Those of a step's tokens that images fill."""

    indices: Tensor
    embeddings: Tensor  # which take the place of theirs
    stand_in: int  # the token to look up for them, in any other table


class Places(NamedTuple):
    """Where a step's tokens stand in one layer, and the attention that is planned for them."""

    positions: Tensor  # each token's in its own text; with three axes, each of its RoPE pairs'
    slots: Tensor  # where each token's keys and values go
    attention: Attention
    recurrence: Recurrence | None = None  # what a recurrent layer calls in its place
    images: ImageTokens | None = None


class Model(Protocol):
    spec: ModelSpec  # of this rank's share
    kernels: Kernels
    dtype: torch.dtype
    device: torch.device
    kernel_names: dict[str, str]  # for the start-up block, where it does a task its own way
    experts: Sequence[Experts]  # those that our kernels run

    def forward(self, tokens: Tensor, places: Sequence[Places], kv: Sequence[Cache]) -> Tensor:
        """Write each token's keys and values to ``kv[layer][:, slot]``; return the last states.

        ``places`` are by layer too. A layer that shares another's keys is given that one's cache.
        """

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor: ...
