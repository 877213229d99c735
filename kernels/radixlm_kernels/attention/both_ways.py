"""Attention in which some runs of tokens also see the later tokens of their run.

The causal kernels run unchanged, and those few tokens' results are then computed again, in torch.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reference import gather
from .interface import PLAIN, Attention, Groups, Spans, Variant


class Run(NamedTuple):
    """The positions ``start:end`` of a row, which all see as far as ``end``."""

    token: int  # the first one's index among the step's tokens
    row: int
    start: int
    end: int


class BothWays:
    """Wraps a planned attention. ``table_for(window)`` gives the table of slots that it reads."""

    def __init__(
        self, causal: Attention, runs: Sequence[Run], table_for: Callable[[int], Tensor]
    ) -> None:
        self.plan_reads_table = causal.plan_reads_table
        self._causal = causal
        self._runs = runs
        self._table_for = table_for

    def plan(self, spans: Spans, groups: Groups, tokens: int) -> None:
        self._causal.plan(spans, groups, tokens)

    def __call__(
        self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, variant: Variant = PLAIN
    ) -> None:
        assert not variant.softcap and variant.sinks is None
        self._causal(q, keys, values, out, variant)
        for run in self._runs:
            tokens = slice(run.token, run.token + run.end - run.start)
            out[tokens] = self._attend(run, q[tokens], keys, values, variant)

    def _attend(
        self, run: Run, q: Tensor, keys: Tensor, values: Tensor, variant: Variant
    ) -> Tensor:
        window = variant.window
        oldest = max(run.start - window + 1, 0) if window else 0
        slots = self._table_for(window)[run.row, oldest : run.end]
        visible = None
        if window:  # It bounds only how far back a token sees.
            positions = torch.arange(oldest, run.end, device=q.device)
            visible = positions > positions[run.start - oldest :, None] - window

        # Tensors are indexed [KV head, its query head, token, column].
        queries = q.unflatten(1, (keys.shape[1], -1)).permute(1, 2, 0, 3)
        shape = (-1, queries.shape[1], -1, -1)
        k = gather(keys, slots, q.dtype).transpose(0, 1).unsqueeze(1).expand(shape)
        v = gather(values, slots, q.dtype).transpose(0, 1).unsqueeze(1).expand(shape)
        scale = variant.scale_for(q.shape[-1])
        result = F.scaled_dot_product_attention(queries, k, v, attn_mask=visible, scale=scale)
        return result.permute(2, 0, 1, 3).flatten(1, 2)
