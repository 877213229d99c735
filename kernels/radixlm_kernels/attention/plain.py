"""Paged attention in plain torch.

Spans that share KV slots form a group. A group gathers each of its slots once, and one masked
attention call serves all its queries, so a shared prefix is neither copied nor read per request.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ..arrays import Ints, offsets
from ..reference import gather
from .interface import PLAIN, Groups, Spans, Variant

# The cost model counts query-key pairs.
GATHER_COST = 16  # of copying one key
CALL_COST = 4096  # of one more group
QUERY_BLOCK = 256  # a long span goes in blocks, each of which skips the keys after it


class _Span(NamedTuple):
    first_query: int
    start: int
    slots: Ints


@dataclass
class _Group:
    spans: list[_Span] = field(default_factory=list)
    shared: list[int] = field(default_factory=list)  # leading slots in common with the span before
    queries: int = 0
    keys: int = 0

    def add(self, span: _Span, shared: int) -> "_Group":
        self.spans.append(span)
        self.shared.append(shared)
        self.queries += len(span.slots) - span.start
        self.keys += len(span.slots) - shared
        return self


class _Work(NamedTuple):
    spans: list[_Span]
    slots: Tensor
    positions: Tensor  # of those keys
    blocks: list[tuple[Tensor, Tensor, Tensor]]  # query indices, their positions, and a mask to add for the first keys


def _cost(queries: int, keys: int) -> int:
    return CALL_COST + (queries + GATHER_COST) * keys


def _group(spans: list[_Span]) -> list[_Group]:
    groups: list[_Group] = []
    # In this order, spans with a common prefix are neighbours.
    for span in sorted(spans, key=lambda span: span.slots.tobytes()):
        queries, keys = len(span.slots) - span.start, len(span.slots)
        if groups:
            last = groups[-1]
            before = last.spans[-1].slots
            differs = np.flatnonzero(before[:keys] != span.slots[: len(before)])
            shared = int(differs[0]) if len(differs) else min(keys, len(before))
            apart = _cost(last.queries, last.keys) + _cost(queries, keys)
            if _cost(last.queries + queries, last.keys + keys - shared) <= apart:
                last.add(span, shared)
                continue
        groups.append(_Group().add(span, 0))
    return groups


class TorchAttention:
    plan_reads_table = True

    def __init__(self, dtype: torch.dtype, table: Tensor, share: bool) -> None:
        self._dtype, self._table, self._device, self._share = dtype, table, table.device, share
        self.work: list[_Work] = []

    def plan(self, batch: Spans, groups: Groups, tokens: int) -> None:
        firsts = offsets(batch.ends - batch.starts)[:-1].tolist()
        spans = [
            _Span(first, start, self._table[row, :end].cpu().numpy())
            for first, row, start, end in zip(firsts, *(column.tolist() for column in batch), strict=True)
        ]
        self.work = [self._prepare(group) for group in _group(spans)] if self._share else self._apart(spans)

    def _apart(self, spans: list[_Span]) -> list[_Work]:
        return [self._prepare(_Group().add(span, 0)) for span in spans]

    def _prepare(self, group: _Group) -> _Work:
        visible = np.zeros((group.queries, group.keys), np.bool_)
        columns = np.empty(0, np.int64)  # where the span's keys lie among the group's
        slots, queries, own_columns = [], [], []
        row = gathered = 0
        for span, shared in zip(group.spans, group.shared, strict=True):
            end, count = len(span.slots), len(span.slots) - span.start
            columns = np.concatenate([columns[:shared], np.arange(gathered, gathered + end - shared)])
            visible[row : row + count, columns] = np.tri(count, end, span.start, np.bool_)
            slots.append(span.slots[shared:])
            queries.append(np.arange(span.first_query, span.first_query + count))
            own_columns.append(columns[span.start :])
            row, gathered = row + count, gathered + end - shared
        query, last_visible = np.concatenate(queries), np.concatenate(own_columns)
        blocks, pairs = [], zip(group.spans, group.shared, strict=True)
        positions = np.concatenate([np.arange(shared, len(span.slots)) for span, shared in pairs])
        for first in range(0, group.queries, QUERY_BLOCK):
            block = slice(first, first + QUERY_BLOCK)
            seen = self._tensor(visible[block, : last_visible[block].max() + 1])
            mask = torch.full(seen.shape, -torch.inf, dtype=self._dtype, device=self._device).masked_fill_(seen, 0)
            blocks.append((self._tensor(query[block]), self._tensor(positions[last_visible[block]]), mask))
        return _Work(group.spans, self._tensor(np.concatenate(slots)), self._tensor(positions), blocks)

    def _tensor(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(self._device)

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, variant: Variant = PLAIN) -> None:
        for work in self.work:
            _attend(work, q, keys, values, out, variant)
        # A mask does not stop a NaN (0 * NaN), so one span's NaN has reached its whole group: part them.
        if len(self.work) < sum(len(work.spans) for work in self.work) and out.sum().isnan():
            self.work = self._apart([span for work in self.work for span in work.spans])
            self(q, keys, values, out, variant)


def _attend(work: _Work, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, variant: Variant) -> None:
    kv_heads = keys.shape[1]
    # KV heads are the batch, and the query heads of each read it through a stride of zero.
    shape = (-1, q.shape[1] // kv_heads, -1, -1)
    k = gather(keys, work.slots, q.dtype).transpose(0, 1).unsqueeze(1).expand(shape)
    v = gather(values, work.slots, q.dtype).transpose(0, 1).unsqueeze(1).expand(shape)
    for queries, positions, mask in work.blocks:
        block, seen = q.index_select(0, queries).unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3), mask.shape[1]
        if variant.window:
            mask = mask.masked_fill(work.positions[:seen] <= positions[:, None] - variant.window, -torch.inf)
        if cap := variant.softcap:
            scores = block.float() @ k[:, :, :seen].float().mT / q.shape[2] ** 0.5
            result = (cap * torch.tanh(scores / cap) + mask).softmax(-1).to(q.dtype) @ v[:, :, :seen]
        else:
            result = F.scaled_dot_product_attention(block, k[:, :, :seen], v[:, :, :seen], attn_mask=mask)
        out.index_copy_(0, queries, result.permute(2, 0, 1, 3).flatten(1, 2))
