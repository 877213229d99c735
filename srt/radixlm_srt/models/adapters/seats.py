"""The adapters' weights on the device: a seat for each, beside every layer that they may change."""

import hashlib
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from radixlm_kernels.adapters.interface import NO_ADAPTER, AdaptedLinear, AdapterBatch, Factors
from radixlm_kernels.attention.interface import Spans
from radixlm_kernels.linear.plain import Linear

from ...common.errors import StartupError
from ..specs.base import Matrix
from ..weights.base import Cut
from .read import read_weights_file
from .spec import AdapterRoom, AdapterSpec

AdapterWeights = dict[str, tuple[Tensor, Tensor]]  # each matrix's A and scaled B, by its name


class Part(NamedTuple):
    """Where this rank's cut of one matrix's factors goes."""

    name: str
    rows: Tensor | slice  # of the stored B
    columns: slice  # of the stored A
    a: Tensor  # [seat, rank, input]
    b: Tensor  # [seat, output, rank]


class AdapterSeats:
    """Factors are cut as their matrix is, so the ranks need no further collective."""

    def __init__(
        self,
        room: AdapterRoom,
        batch: AdapterBatch,
        rows: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._room = room
        self._dtype = dtype
        self._device = device
        self._batch = batch
        self._parts: list[Part] = []
        self.seat_of_row = np.full(rows, NO_ADAPTER, np.int32)
        self.description = f"{room.seats} of rank {room.rank} in {batch.name}"

    def adapt(self, base: Linear, prefix: str, cuts: dict[Matrix, Cut]) -> Linear:
        """Put empty seats beside a layer of these cuts, if an adapter may change any of them."""
        room = self._room
        if room.matrices.isdisjoint(f"{prefix}.{matrix.name}" for matrix in cuts):
            return base
        widths = [len(range(matrix.outputs)[cut.rows]) for matrix, cut in cuts.items()]
        (inputs,) = {len(range(matrix.inputs)[cut.columns]) for matrix, cut in cuts.items()}
        bounds = tuple(accumulate(widths, initial=0))
        a = self._zeros(room.seats, len(cuts), room.padded_rank, inputs)
        b = self._zeros(room.seats, bounds[-1], room.padded_rank)

        for index, (matrix, cut) in enumerate(cuts.items()):
            rows = torch.tensor(matrix.stored_rows()[cut.rows]) if matrix.within else cut.rows
            own_b = b[:, bounds[index] : bounds[index + 1]]
            part = Part(f"{prefix}.{matrix.name}", rows, cut.columns, a[:, index], own_b)
            self._parts.append(part)
        return AdaptedLinear(base, Factors(a, b, bounds), self._batch)

    def write(
        self, seat: int, weights: AdapterWeights, memory_of: Callable[[Tensor], Tensor]
    ) -> None:
        """Replace all that a seat holds. No open request may be using it.

        ``memory_of`` says where a tensor's values are kept, which in sleep is on the host.
        """
        for part in self._parts:
            own_a = memory_of(part.a)[seat].zero_()
            own_b = memory_of(part.b)[seat].zero_()
            if part.name in weights:
                a, b = weights[part.name]
                rank = len(a)
                own_a[:rank].copy_(a[:, part.columns])
                own_b[:, :rank].copy_(b[part.rows])

    def plan(self, spans: Spans, tokens: int) -> None:
        """Give each of a step's tokens its row's adapter, and the padding after them none."""
        of_spans = self.seat_of_row[spans.rows].repeat(spans.ends - spans.starts)
        seats = np.full(tokens, NO_ADAPTER, np.int32)
        seats[: len(of_spans)] = of_spans
        self._batch.plan(seats)

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self._dtype, device=self._device)


def read_adapter_weights(adapter: AdapterSpec, dtype: torch.dtype) -> AdapterWeights:
    """An adapter's factors on the host, from the very bytes that its digest was made of."""
    data = read_weights_file(Path(adapter.file))
    if hashlib.sha256(data).hexdigest() != adapter.file_digest:
        raise StartupError(f"{adapter.file} has changed since it was checked.")
    tensors = safetensors.torch.load(data)
    weights = {}
    for name, pair in adapter.pairs.items():
        a = tensors[f"{pair.stored_name}.lora_A.weight"].to(dtype)
        b = (tensors[f"{pair.stored_name}.lora_B.weight"].float() * pair.scale).to(dtype)
        if not (a.isfinite().all() and b.isfinite().all()):
            raise StartupError(f"Its factors of {name} are not all finite in {dtype}.")
        weights[name] = (a, b)
    return weights
