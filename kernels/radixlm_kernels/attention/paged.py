"""Attention on FlashInfer: its prefill kernel for long spans, and its decode kernel.

The decode kernel serves only where tree attention does not. To FlashInfer, a slot is a page.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flashinfer
import numpy as np
import torch
from torch import Tensor

from ..arrays import Ints, offsets, staged, upload
from ..launch import HOPPER, generation, multiprocessors
from ..reference import gather
from .interface import GATHER_FROM, GATHERED_TOKENS, PLAIN, Groups, Heads, Spans, Variant
from .pages import gather_pages

PAGE_SIZE = 1  # in tokens
TILE_QUERIES = 128
TILES_PER_MULTIPROCESSOR = 2


class Setup(NamedTuple):
    """What all of a model's FlashInfer kernels share."""

    heads: Heads
    dtype: torch.dtype  # of the queries
    workspace: Tensor
    table: Tensor


class GraphShape(NamedTuple):
    """What a graph fixes about a decode kernel."""

    tokens: int
    pages: Tensor  # a buffer as large as the table: shared slots are listed once for each reader


class _Paging(NamedTuple):
    """Each span's pages. FlashInfer's plan() blocks unless each field is where it is here."""

    bounds: Tensor  # on the host. Span i has ``pages[bounds[i]:bounds[i + 1]]``.
    pages: Tensor  # on the device
    last_page_lengths: Tensor  # on the host


def prefill_backend(device: torch.device) -> str:
    return "fa3" if generation(device) == HOPPER else "fa2"


def make_workspace(heads: Heads, device: torch.device) -> Tensor:
    """Room for FlashInfer's partial results, where it splits a span's keys."""
    tiles = TILES_PER_MULTIPROCESSOR * multiprocessors(device) + heads.query
    tile_bytes = TILE_QUERIES * (heads.size + 1) * torch.float32.itemsize
    return torch.empty(2 * tiles * tile_bytes, dtype=torch.uint8, device=device)


def compile_prefill(heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
    """Compile what `Prefill.plan` will ask for, or load it from FlashInfer's cache.

    It gives the device no work, so it may run beside steps and beside a graph's capture.
    """
    dtypes = (dtype, dtype, dtype, torch.int32)  # of queries, keys, results and indices
    sizes = (heads.size, heads.size)  # of keys and values
    # No rotation, window or cap, no sums in 16 bits, and no scales for each token.
    features = (0, False, False, False, False)
    with torch.cuda.device(device):
        backend = prefill_backend(device)
        flashinfer.prefill.get_batch_prefill_module(backend, *dtypes, *sizes, *features)


def build(
    kind: "type[Prefill | Decode]", heads: Heads, dtype: torch.dtype, device: torch.device
) -> None:
    """Plan a trial step, which compiles the kernel if need be. Raises where that cannot be done."""
    with torch.cuda.device(device):
        table = torch.zeros(1, 16, dtype=torch.int32, device=device)
        attention = kind(Setup(heads, dtype, make_workspace(heads, device), table))
        zero = np.zeros(1, np.int32)
        attention.plan(Spans(rows=zero, starts=zero, ends=zero + 1), groups=(), tokens=1)
        torch.cuda.synchronize()


def _paging(table: Tensor, rows: Ints, ends: Ints, buffer: Tensor) -> _Paging:
    """List each row's slots, up to its end, in ``buffer``."""
    device = table.device
    bounds = offsets(ends)
    both = upload(np.concatenate([rows, bounds]), device)  # in one copy
    gather_pages(table, both[: len(rows)], both[len(rows) :], buffer)
    return _Paging(
        bounds=staged(bounds, device),
        pages=buffer[: bounds[-1]],
        last_page_lengths=staged(np.ones_like(rows), device),
    )


def _run_with_sinks(run: Callable[..., Any], out: Tensor, sinks: Tensor | None) -> None:
    """Run a kernel that knows no sinks, and then leave the keys only their share of the weight."""
    if sinks is None:
        run(out=out)
        return
    _, log2_weights = run(out=out, return_lse=True)
    shares = torch.sigmoid(log2_weights * math.log(2) - sinks)
    out.mul_(shares.unsqueeze(2))


class Prefill:
    """Attention for spans of several tokens.

    Long spans' keys are first copied side by side, where the kernel reads them a tenth faster than
    by slot. ``fp8`` keys are always copied, which widens them too.
    """

    plan_reads_table = True

    def __init__(self, setup: Setup, fp8: bool = False) -> None:
        self._setup = setup
        self._fp8 = fp8
        workspace = setup.workspace
        backend = prefill_backend(setup.table.device)
        self._paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=backend)
        self._ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace, backend=backend)
        self._gathered: Tensor | None = None  # the slots to copy, in a step that copies them
        self._plan: Callable[..., None]  # the step's call to a wrapper, but for the scale
        self._scale = PLAIN.scale_for(setup.heads.size)

    def plan(self, spans: Spans, groups: Groups, tokens: int) -> None:
        heads, dtype, _, table = self._setup
        query_bounds = staged(offsets(spans.ends - spans.starts), table.device)
        paging = _paging(table, spans.rows, spans.ends, table.new_empty(spans.ends.sum()))
        copy_fits = len(paging.pages) <= GATHERED_TOKENS
        copy_pays = tokens >= GATHER_FROM * len(spans.rows)
        if self._fp8 or (copy_fits and copy_pays):
            self._gathered = paging.pages
            plan = partial(self._ragged.plan, query_bounds, paging.bounds, *heads)
        else:
            self._gathered = None
            plan = partial(self._paged.plan, query_bounds, *paging, *heads, PAGE_SIZE)
        self._plan = partial(plan, causal=True, q_data_type=dtype)
        self._plan(sm_scale=self._scale)

    def __call__(
        self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, variant: Variant = PLAIN
    ) -> None:
        # FlashInfer takes the scale with the plan, so the first layer to differ plans again.
        scale = variant.scale_for(q.shape[-1])
        if scale != self._scale:
            self._scale = scale
            self._plan(sm_scale=scale)
        if self._gathered is None:
            run = partial(self._paged.run, q, (keys, values))
        else:
            copied_keys = gather(keys, self._gathered, q.dtype)
            copied_values = gather(values, self._gathered, q.dtype)
            run = partial(self._ragged.run, q, copied_keys, copied_values)
        _run_with_sinks(run, out, variant.sinks)


class Decode:
    """Attention for one-token spans, each of which reads all its keys."""

    plan_reads_table = True

    def __init__(self, setup: Setup, graph: GraphShape | None = None) -> None:
        self._setup = setup
        self._graph = graph
        self._planned = torch.cuda.Event()
        fixed_buffers: dict[str, Any] = {}
        if graph is not None:
            fixed_buffers = {
                "use_cuda_graph": True,
                "paged_kv_indptr_buffer": setup.table.new_zeros(graph.tokens + 1),
                "paged_kv_indices_buffer": graph.pages,
                "paged_kv_last_page_len_buffer": setup.table.new_ones(graph.tokens),
            }
        # The tensor-core kernel takes any number of query heads to a KV head. At decoding, fa2 is
        # over twice as fast as fa3.
        self._wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            setup.workspace, use_tensor_cores=True, backend="fa2", **fixed_buffers
        )

    def plan(self, spans: Spans, groups: Groups, tokens: int) -> None:
        heads, dtype, _, table = self._setup
        # Each token of padding reads one key of the table's last row.
        ones = np.ones(tokens - len(spans.rows), np.int32)
        rows = np.concatenate([spans.rows, ones * (len(table) - 1)])
        ends = np.concatenate([spans.ends, ones])
        buffer = table.new_empty(ends.sum()) if self._graph is None else self._graph.pages
        paging = _paging(table, rows, ends, buffer)

        # The wrapper rewrites one pinned buffer unguarded. The last copy from it was queued
        # ahead of the step now running, so this does not wait for that step.
        self._planned.synchronize()
        self._wrapper.plan(*paging, *heads, PAGE_SIZE, q_data_type=dtype)
        self._planned.record()

    def __call__(
        self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, variant: Variant = PLAIN
    ) -> None:
        size = q.shape[-1]
        factor = variant.scale_for(size) / PLAIN.scale_for(size)
        run = partial(self._wrapper.run, q, (keys, values), q_scale=factor)
        _run_with_sinks(run, out, variant.sinks)
