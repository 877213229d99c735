"""Gated DeltaNet in Triton: which kernel takes which span, and their launches.

The work list lives on the device, and a graph's launches depend on its token count alone. So one
CUDA graph serves any mix of decoding rows, forced runs and prompts.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..arrays import ceil_div, staged
from ..launch import AMPERE, HOPPER, early_launch, generation
from . import scan_kernels
from .decode_kernel import decode
from .interface import DeltaHeads, DeltaInputs, DeltaWeights, Runs, States
from .pieces import Sizes
from .work_list import CHUNK, make_work_list, most_ints

LONG_SPAN = 16  # tokens, from which the scan is faster than the decode kernel
# A graph of no more tokens holds the decode kernel alone, to spare decoding four idle launches.
SMALL_GRAPH = 64
LARGEST_SCANNED_KEY = 128  # Longer keys overfill the scan's shared memory.
SCAN_COLUMNS = 64  # of a matrix, for each block. On all but Hopper, half, or registers spill.

# A graph cannot know its work, and each spare block takes time to start. Past these numbers, a
# block takes several records in turn.
MOST_DECODE_BLOCKS = 2048
GRAPH_LONG_SPANS = 4
GRAPH_PARTIAL_CHUNKS = 4


class Grids(NamedTuple):
    """How many blocks for each head share out each section of the work list. Zero is no launch."""

    short_spans: int
    long_spans: int
    chunks: int


class FusedRecurrence:
    """A `Recurrence` that gives short spans to the decode kernel, and long ones to the scan."""

    def __init__(self, heads: DeltaHeads, device: torch.device, step_tokens: int) -> None:
        major = generation(device)
        self._heads = heads
        self._sizes = Sizes.of(heads)
        self._can_scan = major >= AMPERE and heads.key_size <= LARGEST_SCANNED_KEY
        self._scan_stages = 3 if major == HOPPER else 2
        columns = SCAN_COLUMNS if major == HOPPER else SCAN_COLUMNS // 2
        self._scan_columns = min(columns, self._sizes.value_block)
        self._early = early_launch(device)
        self._plan = torch.zeros(most_ints(step_tokens), dtype=torch.int32, device=device)
        self._grids = Grids(0, 0, 0)

    def suits_graph(self, runs: Runs) -> bool:
        return True  # A graph that can hold a long run holds the scan too.

    def plan(self, runs: Runs, tokens: int, graphed: bool = False) -> None:
        scans = self._can_scan and not (graphed and tokens <= SMALL_GRAPH)
        work = make_work_list(runs, long_from=LONG_SPAN if scans else tokens + 1)
        self._plan[: len(work.ints)].copy_(staged(work.ints, self._plan.device), non_blocking=True)

        if not graphed:
            padding = tokens - int(runs.counts.sum())
            grids = Grids(max(work.short_spans, padding), work.long_spans, work.chunks)
        elif scans:
            grids = Grids(tokens, GRAPH_LONG_SPANS, ceil_div(tokens, CHUNK) + GRAPH_PARTIAL_CHUNKS)
        else:
            grids = Grids(tokens, 0, 0)
        most_spans = ceil_div(MOST_DECODE_BLOCKS, self._heads.value)
        self._grids = grids._replace(short_spans=min(grids.short_spans, most_spans))

    def __call__(
        self, inputs: DeltaInputs, weights: DeltaWeights, states: States, out: Tensor
    ) -> None:
        if self._grids.short_spans:
            self._decode(inputs, weights, states, out)
        if self._grids.long_spans:
            self._scan(inputs, weights, states, out)

    def _decode(
        self, inputs: DeltaInputs, weights: DeltaWeights, states: States, out: Tensor
    ) -> None:
        decode[(self._heads.value, self._grids.short_spans)](
            self._plan,
            *inputs,
            *(each.stride(0) for each in inputs),
            *weights,
            *states,
            out,
            len(out),
            SIZES=self._sizes,
            num_warps=4,
            **self._early,
        )

    def _scan(
        self, inputs: DeltaInputs, weights: DeltaWeights, states: States, out: Tensor
    ) -> None:
        heads = self._heads
        plan = self._plan
        qkv, z, b, a = inputs
        _, spans, chunks = self._grids
        mixed, squares, decays = self._scratch(len(out), qkv.dtype, qkv.device)
        columns = self._scan_columns
        common = {"SIZES": self._sizes, "num_stages": 1, **self._early}

        scan_kernels.convolve[(2 * heads.key + heads.value, chunks)](
            plan, qkv, qkv.stride(0), weights.conv, states.tails, mixed, num_warps=4, **common
        )
        scan_kernels.solve[(heads.value, chunks)](
            plan,
            mixed,
            b,
            a,
            b.stride(0),
            a.stride(0),
            weights.a_log,
            weights.dt_bias,
            squares,
            decays,
            num_warps=4,
            **common,
        )
        scan_kernels.scan[(heads.value * self._sizes.value_block // columns, spans)](
            plan,
            qkv,
            qkv.stride(0),
            mixed,
            squares,
            decays,
            *states,
            out,
            COLUMNS=columns,
            STAGES=self._scan_stages,
            num_warps=4,
            **common,
        )
        scan_kernels.normalize[(heads.value, chunks)](
            plan, z, z.stride(0), weights.norm, weights.eps, out, num_warps=8, **common
        )

    def _scratch(
        self, tokens: int, dtype: torch.dtype, device: torch.device
    ) -> tuple[Tensor, Tensor, Tensor]:
        """What the scan's kernels hand to each other."""
        heads = self._heads
        mixed = torch.empty(tokens, heads.channels, dtype=dtype, device=device)
        squares = torch.empty(tokens, heads.value, 2, CHUNK, dtype=dtype, device=device)
        decays = torch.empty(tokens, heads.value, 2, dtype=torch.float32, device=device)
        return mixed, squares, decays
