"""Adapters in plain torch: the CPU's path, and what the kernels are tested by."""

from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..arrays import Ints, upload
from ..linear.plain import Norm
from ..reference import gate_mul, rms_norm
from .interface import NO_ADAPTER, Factors


class PlainAdapters:
    """Takes the step's adapters in turn, each with all its tokens."""

    name = "torch"

    def __init__(self, seats: int, most_tokens: int, device: torch.device) -> None:
        self._device = device
        self._tokens_by_seat: dict[int, Tensor] = {}

    def plan(self, seats: Ints) -> None:
        self._tokens_by_seat = {
            seat: upload(np.flatnonzero(seats == seat), self._device)
            for seat in np.unique(seats).tolist()
            if seat != NO_ADAPTER
        }

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x, norm.weight, norm.eps)

    def add(self, product: Tensor, x: Tensor, factors: Factors) -> None:
        """In float32, in which a CPU's small products are also much faster."""
        for seat, tokens in self._tokens_by_seat.items():
            inputs = x[tokens].float()
            b = factors.b[seat].float()
            bounds = pairwise(factors.bounds)
            parts = [
                F.linear(F.linear(inputs, a), b[start:end])
                for a, (start, end) in zip(factors.a[seat].float(), bounds, strict=True)
            ]
            product.index_add_(0, tokens, torch.cat(parts, 1).to(product.dtype))

    def add_and_gate(self, product: Tensor, x: Tensor, factors: Factors, gelu: bool) -> Tensor:
        self.add(product, x, factors)
        return gate_mul(product, gelu)
