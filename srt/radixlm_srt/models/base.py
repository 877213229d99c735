"""What the runner needs of a model."""

from typing import Protocol

import torch
from torch import Tensor

from radixlm_kernels.attention.interface import Attention
from radixlm_kernels.choose import Kernels

from ..checkpoint.config import ModelConfig


class Model(Protocol):
    config: ModelConfig
    kernels: Kernels
    dtype: torch.dtype
    device: torch.device
    names: dict[str, str]  # for the start-up block, where it does a job its own way

    def forward(self, tokens: Tensor, positions: Tensor, slots: Tensor, kv: Tensor, attention: Attention) -> Tensor:
        """Write each token's keys and values to ``kv[layer, :, slot]``, and return the last hidden states."""

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor: ...
