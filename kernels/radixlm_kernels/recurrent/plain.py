"""Gated DeltaNet in plain torch: the CPU's path, and the reference for the Triton kernels."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..arrays import upload
from .interface import UNIT_EPS, DeltaHeads, DeltaInputs, DeltaWeights, Runs, States

CHUNK = 64  # tokens that are solved for at once
BATCH_RUNS = 8  # Their matrices are copied out of the pool, and should stay in the CPU's cache.


class Batch(NamedTuple):
    """Runs of one length that do not depend on each other."""

    tokens: Tensor  # [run, token]
    sources: Tensor
    targets: Tensor


class PlainRecurrence:
    """A `Recurrence` that takes runs in batches, and each batch in chunks."""

    def __init__(self, heads: DeltaHeads, device: torch.device, step_tokens: int) -> None:
        self._heads = heads
        self._device = device
        self._channels = _head_channels(heads).to(device)
        self._batches: list[Batch] = []
        self._used_tokens = 0

    def suits_graph(self, runs: Runs) -> bool:
        return False

    def plan(self, runs: Runs, tokens: int, graphed: bool = False) -> None:
        if graphed:
            raise ValueError("Recurrent layers in plain torch cannot run in a CUDA graph.")
        alike = defaultdict(list)
        for start, end in pairwise(runs.span_bounds().tolist()):
            for turn, run in enumerate(range(start, end)):
                alike[turn, int(runs.counts[run])].append(run)

        self._used_tokens = int(runs.counts.sum())
        self._batches = []
        for (_, count), members in sorted(alike.items()):  # A span's runs go in turn.
            for start in range(0, len(members), BATCH_RUNS):
                chosen = members[start : start + BATCH_RUNS]
                indices = runs.firsts[chosen, None] + np.arange(count)
                arrays = (indices, runs.sources[chosen], runs.targets[chosen])
                tensors = [upload(array.astype(np.int64), self._device) for array in arrays]
                self._batches.append(Batch(*tensors))

    def __call__(
        self, inputs: DeltaInputs, weights: DeltaWeights, states: States, out: Tensor
    ) -> None:
        taps = weights.conv.T[:, self._channels].float()
        for batch in self._batches:
            matrices = states.matrices.index_select(0, batch.sources)
            tails = states.tails.index_select(0, batch.sources)
            for tokens in batch.tokens.split(CHUNK, dim=1):
                chunk = DeltaInputs(*(each[tokens] for each in inputs))
                fresh = chunk.qkv[..., self._channels].transpose(1, 2)
                window = torch.cat([tails, fresh], dim=2)
                tails = window[:, :, tokens.shape[1] :]
                read = self._advance(matrices, _convolve(window, taps), chunk, weights)
                out[tokens] = _gated_norm(read, chunk.z, weights).to(out.dtype)
            states.matrices.index_copy_(0, batch.targets, matrices)
            states.tails.index_copy_(0, batch.targets, tails)
        out[self._used_tokens :] = 0

    def _advance(
        self, matrices: Tensor, mixed: Tensor, chunk: DeltaInputs, weights: DeltaWeights
    ) -> Tensor:
        """Take the matrices over a chunk, and return ``read[run, token, head, value size]``."""
        heads = self._heads
        q, k, v = mixed.flatten(0, 1).split([heads.key_size, heads.key_size, heads.value_size], -1)
        q = _unit(q) * heads.key_size**-0.5
        beta = chunk.b.float().sigmoid()
        log_decay = -weights.a_log.float().exp() * F.softplus(chunk.a.float() + weights.dt_bias)
        gates = [each.mT.flatten(0, 1)[..., None] for each in (beta, log_decay)]
        read = _delta_rule(matrices.flatten(0, 1), q, _unit(k), v, *gates)
        return read.view(-1, heads.value, *read.shape[1:]).transpose(1, 2)


def _head_channels(heads: DeltaHeads) -> Tensor:
    """For each value head, the channels of its query, its key and its value."""
    key_width = heads.key * heads.key_size
    queries = torch.arange(key_width).view(heads.key, -1).repeat_interleave(heads.per_key, dim=0)
    values = torch.arange(2 * key_width, heads.channels).view(heads.value, -1)
    return torch.cat([queries, queries + key_width, values], dim=1)


def _convolve(window: Tensor, taps: Tensor) -> Tensor:
    """Mix ``window[run, head, token, channel]`` by ``taps[tap, head, channel]``."""
    count = window.shape[2] - len(taps) + 1
    total = window[:, :, :count] * taps[0, :, None]
    for tap in range(1, len(taps)):
        total.addcmul_(window[:, :, tap : tap + count], taps[tap, :, None])
    return F.silu(total)


def _unit(vectors: Tensor) -> Tensor:
    return vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + UNIT_EPS)


def _delta_rule(
    matrices: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor
) -> Tensor:
    """Update each matrix in place, and return what the queries read. All are [head, token, :].

    A token's correction depends on those of the tokens before it: a triangular system.
    """
    count = q.shape[1]
    since_start = log_decay.double().cumsum(1)  # In float32, differences of long sums are coarse.
    between = (since_start - since_start.mT).float().exp().tril()  # [later token, earlier token]
    kept = since_start.float().exp()

    read, recalled = (torch.cat([q, k], dim=1) @ matrices).split(count, dim=1)
    corrections = beta * (v - kept * recalled)
    if count > 1:
        system = beta * between * (k @ k.mT)
        corrections = torch.linalg.solve_triangular(
            system, corrections, upper=False, unitriangular=True
        )
    matrices.mul_(kept[:, -1:])
    matrices.baddbmm_(k.mT * between[:, -1:], corrections)
    return torch.baddbmm(kept * read, between * (q @ k.mT), corrections)


def _gated_norm(read: Tensor, z: Tensor, weights: DeltaWeights) -> Tensor:
    normed = F.rms_norm(read, read.shape[-1:], weights.norm.float(), weights.eps)
    return normed.flatten(2) * F.silu(z.float())
