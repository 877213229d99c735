"""Paged attention on FlashInfer: its prefill kernel for long spans, and its decode kernel for the plain path."""

import flashinfer
import numpy as np
import torch
from torch import Tensor

from ..arrays import Ints, offsets, staged, upload
from ..fused import gather_pages
from ..reference import gather
from .interface import GATHERED_TOKENS, PLAIN, Groups, Heads, Spans, Variant


def prefill_backend(device: torch.device) -> str:
    # Decode always takes fa2, which is over twice as fast there as fa3.
    return "fa3" if torch.cuda.get_device_capability(device)[0] == 9 else "fa2"


def make_workspace(heads: Heads, device: torch.device) -> Tensor:
    """Room for the partial results of a split KV: FlashInfer runs two tiles of 128 queries a multiprocessor."""
    tiles = 2 * torch.cuda.get_device_properties(device).multi_processor_count + heads.query
    return torch.empty(2 * tiles * 128 * (heads.size + 1) * 4, dtype=torch.uint8, device=device)


def build(kind: "type[Prefill | Decode]", heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
    """Compile one kernel, or load it from FlashInfer's cache. Raises where that cannot be done."""
    with torch.cuda.device(device):
        table = torch.zeros(1, 16, dtype=torch.int32, device=device)
        attention = kind(heads, dtype, make_workspace(heads, device), table)
        attention.plan(Spans(*np.array([[0], [0], [1]], np.int32)), (), 1)
        torch.cuda.synchronize()


def _paging(table: Tensor, rows: Ints, ends: Ints, pages: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Lists the rows' slots in ``pages``. plan() blocks unless that is on the device, and the rest on the host."""
    bounds, device = offsets(ends), table.device
    layout = upload(np.concatenate([rows, bounds]), device)
    gather_pages(table, layout[: len(rows)], layout[len(rows) :], pages)
    return staged(bounds, device), pages[: bounds[-1]], staged(np.ones_like(rows), device)


class Prefill:
    """Long spans' keys are first copied side by side, where the kernel reads them a tenth faster than by slot."""

    plan_reads_table = True

    def __init__(self, heads: Heads, dtype: torch.dtype, workspace: Tensor, table: Tensor, fp8: bool = False) -> None:
        """``fp8`` keys are always copied, which widens them too."""
        self._heads, self._dtype, self._table, self._fp8 = heads, dtype, table, fp8
        backend = prefill_backend(table.device)
        self._paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=backend)
        self._ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace, backend=backend)
        self._gathered: Tensor | None = None

    def plan(self, batch: Spans, groups: Groups, tokens: int) -> None:
        queries = staged(offsets(batch.ends - batch.starts), self._table.device)
        bounds, pages, last = _paging(self._table, batch.rows, batch.ends, self._table.new_empty(batch.ends.sum()))
        gathers = self._fp8 or (len(pages) <= GATHERED_TOKENS and tokens >= 1024 * len(batch.rows))
        self._gathered = pages if gathers else None
        if self._gathered is None:
            self._paged.plan(queries, bounds, pages, last, *self._heads, 1, causal=True, q_data_type=self._dtype)
        else:
            self._ragged.plan(queries, bounds, *self._heads, causal=True, q_data_type=self._dtype)

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, variant: Variant = PLAIN) -> None:
        if self._gathered is None:
            self._paged.run(q, (keys, values), out=out)
        else:
            self._ragged.run(q, *(gather(pool, self._gathered, q.dtype) for pool in (keys, values)), out=out)


class Decode:
    """One-token spans, each of which reads all its keys. With ``graph``, a fixed number of them.

    That is the number and a buffer as large as the table: shared slots are listed once for each reader.
    """

    plan_reads_table = True

    def __init__(
        self,
        heads: Heads,
        dtype: torch.dtype,
        workspace: Tensor,
        table: Tensor,
        graph: tuple[int, Tensor] | None = None,
    ) -> None:
        self._heads, self._dtype, self._table, self._graph = heads, dtype, table, graph
        self._planned = torch.cuda.Event()
        fixed = graph and {
            "use_cuda_graph": True,
            "paged_kv_indptr_buffer": table.new_zeros(graph[0] + 1),
            "paged_kv_indices_buffer": graph[1],
            "paged_kv_last_page_len_buffer": table.new_ones(graph[0]),
        }
        # The tensor-core kernel takes any GQA group size.
        self._wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, use_tensor_cores=True, backend="fa2", **fixed or {}
        )

    def plan(self, batch: Spans, groups: Groups, tokens: int) -> None:
        padding = np.ones(tokens - len(batch.rows), np.int32)  # It reads one key of the table's last row.
        rows = np.concatenate([batch.rows, padding * (len(self._table) - 1)])
        ends = np.concatenate([batch.ends, padding])
        paging = _paging(self._table, rows, ends, self._graph[1] if self._graph else self._table.new_empty(ends.sum()))
        # The wrapper rewrites one pinned buffer unguarded. The last copy from it was queued
        # ahead of the step now running, so this does not wait for that step.
        self._planned.synchronize()
        self._wrapper.plan(*paging, *self._heads, 1, q_data_type=self._dtype)
        self._planned.record()

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, variant: Variant = PLAIN) -> None:
        self._wrapper.run(q, (keys, values), out=out)
