"""Which attention kernel takes which span on a GPU."""

from concurrent.futures import Executor
from importlib.util import find_spec

import torch
from torch import Tensor

from .interface import GATHERED_TOKENS, LONG_SPAN, PLAIN, Attention, Groups, Heads, Spans, Variant
from .tree import TreeAttention, choose_tiling
from .tree_plan import TreePlanner

FLASHINFER_HEAD_SIZES = (64, 128)


class SplitAttention:
    plan_reads_table = True

    def __init__(self, short: Attention, long: Attention, long_from: int, most_keys: int = 0) -> None:
        """``short`` takes the long spans too where they have over ``most_keys`` keys in all."""
        self._short, self._long, self._long_from, self._most_keys = short, long, long_from, most_keys
        self._short_tokens = 0

    def plan(self, batch: Spans, groups: Groups, tokens: int) -> None:
        lengths = batch.ends - batch.starts
        spans = int(lengths.searchsorted(self._long_from))
        if self._most_keys and batch.ends[spans:].sum() > self._most_keys:
            spans = len(lengths)
        self._short_tokens = int(lengths[:spans].sum())
        if spans:
            self._short.plan(Spans(*(column[:spans] for column in batch)), groups, self._short_tokens)
        if spans < len(lengths):
            self._long.plan(Spans(*(column[spans:] for column in batch)), (), tokens - self._short_tokens)

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, variant: Variant = PLAIN) -> None:
        short = self._short_tokens
        if short:
            self._short(q[:short], keys, values, out[:short], variant)
        if short < len(q):
            self._long(q[short:], keys, values, out[short:], variant)


class FlashInferBuild:
    """Starts at once, on ``threads``: a first build takes minutes, in which the rest can load and compile."""

    def __init__(
        self, heads: Heads, dtype: torch.dtype, device: torch.device, plain: bool, decode: bool, threads: Executor
    ) -> None:
        self._obstacle, self._builds = None, []
        if not plain:
            self._obstacle = "The model has sliding windows or soft-capping, for which FlashInfer is not used"
        elif heads.size not in FLASHINFER_HEAD_SIZES:
            self._obstacle = f"The model's head size is {heads.size}, and FlashInfer is used for 64 and 128 only"
        elif find_spec("flashinfer") is None:
            self._obstacle = "FlashInfer is not installed (install radixlm's `cuda` extra)"
        else:
            try:
                from .paged import Decode, Prefill, build
            except Exception as error:
                self._obstacle = _failure(error)
            else:
                kinds = [Prefill, Decode][: 1 + decode]
                self._builds = [threads.submit(build, kind, heads, dtype, device) for kind in kinds]

    def obstacle(self) -> str | None:
        """Waits for the build. A missing nvcc, an old GPU and a broken install each raise their own kind of error."""
        errors = [error for build in self._builds if (error := build.exception())]
        return _failure(errors[0]) if errors else self._obstacle


def _failure(error: BaseException) -> str:
    return f"FlashInfer could not build its kernels ({type(error).__name__}: {str(error)[-500:]})"


class GpuAttention:
    """Tree attention takes every span, until `use_flashinfer` hands some of them over."""

    def __init__(self, heads: Heads, dtype: torch.dtype, table: Tensor, step_tokens: int, fp8: bool = False) -> None:
        self._heads, self._dtype, self._table, self._fp8 = heads, dtype, table, fp8
        tiling = choose_tiling(heads, 1 if fp8 else 2, table.device)
        self._tree = TreeAttention(heads, TreePlanner(tiling, step_tokens), table)
        self.eager: Attention = self._tree
        self.mixed_graphs = True  # whether a graph takes spans of several tokens
        self.name = "Triton"

    def use_flashinfer(self, decode: bool) -> None:
        from .paged import Decode, Prefill, make_workspace, prefill_backend

        self._shared = (self._heads, self._dtype, make_workspace(self._heads, self._table.device), self._table)
        prefill = f"FlashInfer {prefill_backend(self._table.device)} for long prompts"
        if decode:
            self._pages, self.mixed_graphs = torch.zeros_like(self._table).view(-1), False
            self.eager = SplitAttention(Decode(*self._shared), Prefill(*self._shared), 2)
            self.name = f"FlashInfer fa2, and {prefill}"
        else:
            self.eager = SplitAttention(
                self._tree, Prefill(*self._shared, self._fp8), LONG_SPAN, GATHERED_TOKENS * self._fp8
            )
            self.name = f"Triton tree attention, and {prefill}"

    def for_graph(self, tokens: int) -> Attention:
        if self.mixed_graphs:
            return self._tree
        from .paged import Decode

        return Decode(*self._shared, (tokens, self._pages))
