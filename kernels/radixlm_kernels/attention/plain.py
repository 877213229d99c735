"""Attention over the KV pool in plain torch.

Spans that share KV slots form a bundle. A bundle gathers each of its slots once, and one masked
attention call serves all its queries, so a shared prefix is neither copied nor read per request.
Bundles are found from the slots themselves, and the step's groups are not used.
"""

from collections.abc import Iterator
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
CALL_COST = 4096  # of one more bundle
QUERY_BLOCK = 256  # A long span goes in blocks, each of which skips the keys after it.


class _Span(NamedTuple):
    first_token: int  # its index among the step's tokens
    start: int
    end: int
    oldest: int  # the position of the first key that is read
    slots: Ints  # of the positions from that one up to the end


@dataclass
class _Bundle:
    """Spans that are attended together, with how many queries and distinct keys they have."""

    spans: list[_Span] = field(default_factory=list)
    shared: list[int] = field(default_factory=list)  # leading slots that the span before has too
    queries: int = 0
    keys: int = 0

    @classmethod
    def of(cls, span: _Span) -> "_Bundle":
        bundle = cls()
        bundle.add(span, shared=0)
        return bundle

    def add(self, span: _Span, shared: int) -> None:
        self.spans.append(span)
        self.shared.append(shared)
        self.queries += span.end - span.start
        self.keys += len(span.slots) - shared

    def gains_from(self, span: _Span, shared: int) -> bool:
        """Whether the span costs no more in this bundle than in one of its own."""
        queries = span.end - span.start
        apart = _cost(self.queries, self.keys) + _cost(queries, len(span.slots))
        together = _cost(self.queries + queries, self.keys + len(span.slots) - shared)
        return together <= apart


class _Block(NamedTuple):
    """Some of a bundle's queries, which take one attention call."""

    tokens: Tensor  # their indices among the step's tokens
    positions: Tensor
    mask: Tensor  # added to the scores. It ends at the last key that any of the queries sees.


class _Work(NamedTuple):
    """A bundle, ready for each layer to run."""

    spans: list[_Span]
    slots: Tensor
    positions: Tensor  # of those keys
    blocks: list[_Block]


class TorchAttention:
    """Attends bundle by bundle. Without ``share``, each span is a bundle of its own."""

    plan_reads_table = True

    def __init__(self, dtype: torch.dtype, table: Tensor, share: bool, window: int = 0) -> None:
        self._dtype = dtype
        self._table = table
        self._device = table.device
        self._share = share
        self._window = window
        self.work: list[_Work] = []

    def plan(self, spans: Spans, groups: Groups, tokens: int) -> None:
        first_tokens = offsets(spans.ends - spans.starts)[:-1].tolist()
        columns = [column.tolist() for column in spans]
        with_slots = [
            span
            for first_token, row, start, end in zip(first_tokens, *columns, strict=True)
            for span in self._read(first_token, row, start, end)
        ]
        if self._share:
            self.work = [self._prepare(bundle) for bundle in _bundles(with_slots)]
        else:
            self.work = self._prepare_apart(with_slots)

    def __call__(
        self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, variant: Variant = PLAIN
    ) -> None:
        for work in self.work:
            _attend(work, q, keys, values, out, variant)
        # A mask does not stop a NaN (0 * NaN), so one span's NaN reaches its whole bundle.
        any_together = any(len(work.spans) > 1 for work in self.work)
        if any_together and out.sum().isnan():
            self.work = self._prepare_apart([span for work in self.work for span in work.spans])
            self(q, keys, values, out, variant)

    def _read(self, first_token: int, row: int, start: int, end: int) -> Iterator[_Span]:
        """A span with its slots. With a window it goes in parts, each with the keys it sees."""
        most = QUERY_BLOCK if self._window else end
        for part_start in range(start, end, most):
            part_end = min(part_start + most, end)
            oldest = max(part_start - self._window + 1, 0) if self._window else 0
            slots = self._table[row, oldest:part_end].cpu().numpy()
            yield _Span(first_token + part_start - start, part_start, part_end, oldest, slots)

    def _prepare_apart(self, spans: list[_Span]) -> list[_Work]:
        return [self._prepare(_Bundle.of(span)) for span in spans]

    def _prepare(self, bundle: _Bundle) -> _Work:
        """List the bundle's distinct keys, and mark which of them each query sees."""
        visible = np.zeros((bundle.queries, bundle.keys), np.bool_)
        slots = []  # These two are of the keys, span by span.
        positions = []
        tokens = []  # These two are of the queries.
        own_columns = []
        columns = np.empty(0, np.int64)  # where the span's keys lie among the bundle's
        first_query = 0
        first_key = 0
        oldest_before = 0
        for span, shared in zip(bundle.spans, bundle.shared, strict=True):
            queries = span.end - span.start
            new_keys = len(span.slots) - shared
            earlier_keys = span.start - span.oldest
            shared_columns = columns[span.oldest - oldest_before :][:shared]
            columns = np.concatenate([shared_columns, np.arange(first_key, first_key + new_keys)])
            causal = np.tri(queries, len(span.slots), earlier_keys, np.bool_)
            visible[first_query : first_query + queries, columns] = causal
            slots.append(span.slots[shared:])
            positions.append(np.arange(span.oldest + shared, span.end))
            tokens.append(np.arange(span.first_token, span.first_token + queries))
            own_columns.append(columns[earlier_keys:])
            first_query += queries
            first_key += new_keys
            oldest_before = span.oldest

        key_positions = np.concatenate(positions)
        query_tokens = np.concatenate(tokens)
        last_visible = np.concatenate(own_columns)  # A query's own key is the last that it sees.
        blocks = []
        for first in range(0, bundle.queries, QUERY_BLOCK):
            part = slice(first, first + QUERY_BLOCK)
            block = _Block(
                tokens=self._tensor(query_tokens[part]),
                positions=self._tensor(key_positions[last_visible[part]]),
                mask=self._mask(visible[part, : last_visible[part].max() + 1]),
            )
            blocks.append(block)
        key_slots = self._tensor(np.concatenate(slots))
        return _Work(bundle.spans, key_slots, self._tensor(key_positions), blocks)

    def _mask(self, visible: NDArray[np.bool_]) -> Tensor:
        """Zero where a key is visible, and -inf elsewhere."""
        mask = torch.full(visible.shape, -torch.inf, dtype=self._dtype, device=self._device)
        return mask.masked_fill_(self._tensor(visible), 0)

    def _tensor(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(self._device)


def _bundles(spans: list[_Span]) -> list[_Bundle]:
    """Put each span in the bundle before it, if that costs no more than starting another."""
    bundles: list[_Bundle] = []
    # In this order, spans with a common prefix are neighbours. So, as a rule, are windows that
    # overlap, since a text's slots tend to ascend.
    for span in sorted(spans, key=lambda span: (span.slots[0], span.slots.tobytes())):
        if bundles:
            last = bundles[-1]
            shared = _shared_slots(last.spans[-1], span)
            if last.gains_from(span, shared):
                last.add(span, shared)
                continue
        bundles.append(_Bundle.of(span))
    return bundles


def _shared_slots(before: _Span, span: _Span) -> int:
    """How many of the span's leading slots the one before has at the same positions."""
    if span.oldest < before.oldest:
        return 0
    theirs = before.slots[span.oldest - before.oldest :]
    length = min(len(theirs), len(span.slots))
    differences = np.flatnonzero(theirs[:length] != span.slots[:length])
    return int(differences[0]) if len(differences) else length


def _cost(queries: int, keys: int) -> int:
    return CALL_COST + (queries + GATHER_COST) * keys


def _attend(
    work: _Work, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, variant: Variant
) -> None:
    """Attend for one bundle. Tensors are indexed ``[KV head, its query head, token, column]``."""
    kv_heads = keys.shape[1]
    # The query heads of each KV head read it through a stride of zero.
    shape = (-1, q.shape[1] // kv_heads, -1, -1)
    k = gather(keys, work.slots, q.dtype).transpose(0, 1).unsqueeze(1).expand(shape)
    v = gather(values, work.slots, q.dtype).transpose(0, 1).unsqueeze(1).expand(shape)
    for block in work.blocks:
        queries = q.index_select(0, block.tokens).unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)
        mask = block.mask
        seen = mask.shape[1]
        if variant.window:
            too_old = work.positions[:seen] <= block.positions[:, None] - variant.window
            mask = mask.masked_fill(too_old, -torch.inf)
        result = _masked_attention(queries, k[:, :, :seen], v[:, :, :seen], mask, variant)
        out.index_copy_(0, block.tokens, result.permute(2, 0, 1, 3).flatten(1, 2))


def _masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, variant: Variant) -> Tensor:
    scale = variant.scale_for(q.shape[-1])
    if not variant.softcap and variant.sinks is None:
        if q.shape[2] == 1 and q.dtype.itemsize == 2:
            # In 16 bits a CPU is several times slower at one query than at a few. So a KV head's
            # query heads take the place of the queries.
            stacked = q.transpose(1, 2)
            out = F.scaled_dot_product_attention(stacked, k[:, :1], v[:, :1], mask, scale=scale)
            return out.transpose(1, 2)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale)
    # A KV head's queries are stacked, since a product would copy its keys for each query head.
    by_head = q.shape[1:3]
    scores = (q.flatten(1, 2).float() @ k[:, 0].float().mT).unflatten(1, by_head) * scale
    if variant.softcap:
        scores = variant.softcap * torch.tanh(scores / variant.softcap)
    scores += mask
    if variant.sinks is not None:
        sinks = variant.sinks.view(*q.shape[:2], 1, 1).expand(*q.shape[:3], 1)
        scores = torch.cat([scores, sinks], -1)
    shares = scores.softmax(-1)[..., : mask.shape[1]].to(q.dtype)
    result: Tensor = (shares.flatten(1, 2) @ v[:, 0]).unflatten(1, by_head)
    return result
