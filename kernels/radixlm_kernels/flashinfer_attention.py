"""Paged attention on FlashInfer: its decode kernel for one-token spans, its prefill kernel for the rest."""

from concurrent.futures import ThreadPoolExecutor

import flashinfer
import numpy as np
import torch
from torch import Tensor

from .batch import Batch, Heads, Ints, offsets, staged, upload
from .fused import gather_pages


def prefill_backend(device: torch.device) -> str:
    # Decode always takes fa2, which is over twice as fast there as fa3.
    return "fa3" if torch.cuda.get_device_capability(device)[0] == 9 else "fa2"


def make_workspace(heads: Heads, device: torch.device) -> Tensor:
    """Room for the partial results of a split KV: FlashInfer runs two tiles of 128 queries a multiprocessor."""
    tiles = 2 * torch.cuda.get_device_properties(device).multi_processor_count + heads.query
    return torch.empty(2 * tiles * 128 * (heads.size + 1) * 4, dtype=torch.uint8, device=device)


def compile_kernels(heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
    """Build, or load from FlashInfer's cache, both kernels at once. Raises where that cannot be done."""

    def plan(length: int) -> None:
        with torch.cuda.device(device):
            table = torch.zeros(1, 16, dtype=torch.int32, device=device)
            attention = FlashInferAttention(heads, dtype, make_workspace(heads, device), torch.zeros_like(table[0]))
            attention.plan(Batch(*np.array([[0], [0], [length]], np.int32)), table)
            torch.cuda.synchronize()

    plan_lengths = (1, 2)
    with ThreadPoolExecutor() as threads:
        list(threads.map(plan, plan_lengths))


class FlashInferAttention:
    """With ``graph_rows``, serves exactly that many one-token spans from buffers that a CUDA graph can capture.

    ``pages`` must have room for every position of every row: shared slots are listed once per reader.
    """

    def __init__(
        self, heads: Heads, dtype: torch.dtype, workspace: Tensor, pages: Tensor, graph_rows: int | None = None
    ) -> None:
        self._heads, self._dtype, self._pages, self._device = heads, dtype, pages, pages.device
        self._decodes = 0
        self._decode_planned = torch.cuda.Event()
        fixed = {}
        if graph_rows is None:
            backend = prefill_backend(self._device)
            self._prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=backend)
        else:
            fixed = {
                "use_cuda_graph": True,
                "paged_kv_indptr_buffer": pages.new_zeros(graph_rows + 1),
                "paged_kv_indices_buffer": pages,
                "paged_kv_last_page_len_buffer": pages.new_ones(graph_rows),
            }
        # The tensor-core kernel takes any GQA group size.
        self._decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, use_tensor_cores=True, backend="fa2", **fixed
        )

    def plan(self, batch: Batch, table: Tensor) -> None:
        spans, lengths, bounds = len(batch.rows), batch.ends - batch.starts, offsets(batch.ends)
        layout = upload(np.concatenate([batch.rows, bounds]), self._device)
        gather_pages(table, layout[:spans], layout[spans:], self._pages)
        decodes = self._decodes = int(np.count_nonzero(lengths == 1))
        if decodes:
            # The wrapper rewrites one pinned buffer unguarded. The last copy from it was queued
            # ahead of the step now running, so this does not wait for that step.
            self._decode_planned.synchronize()
            self._decode.plan(*self._paging(bounds[: decodes + 1]), *self._heads, 1, q_data_type=self._dtype)
            self._decode_planned.record()
        if decodes < spans:
            queries = staged(offsets(lengths[decodes:]), self._device)
            paging = self._paging(bounds[decodes:])
            self._prefill.plan(queries, *paging, *self._heads, 1, causal=True, q_data_type=self._dtype)

    def _paging(self, bounds: Ints) -> tuple[Tensor, Tensor, Tensor]:
        # plan() blocks unless offsets and lengths are on the host and page indices on the device.
        last_page_lengths = staged(np.ones(len(bounds) - 1, np.int32), self._device)
        return staged(bounds - bounds[0], self._device), self._pages[bounds[0] : bounds[-1]], last_page_lengths

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        out, decodes = torch.empty_like(q), self._decodes
        if decodes:
            self._decode.run(q[:decodes], (keys, values), out=out[:decodes])
        if decodes < len(q):
            self._prefill.run(q[decodes:], (keys, values), out=out[decodes:])
        return out
