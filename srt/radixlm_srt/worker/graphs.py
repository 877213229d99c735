"""CUDA graphs, each for the steps of up to some number of tokens."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ..common.messages import Limits
from ..models.base import Model
from .attentions import Attentions
from .tables import TokenInputs

# The sizes of graphs for steps with more tokens than max_running.
WIDE_SIZES = (32, 64, 128, 256, 512, 640, 768, 1024, 1536, 2048, 3072, 4096)
# A GPU takes about as long over this as an eager step takes to launch, so no graph does more.
WIDE_GRAPH_FLOPS = 2**44


class Buffers(NamedTuple):
    """What one graph reads and writes. Their addresses are part of the graph."""

    inputs: TokenInputs
    attention: Attentions
    output: Tensor  # Graphs share its memory, so it lasts until the next replay.
    has_logits: bool  # Past max_running the output is hidden states, which are far narrower.


class Graph(NamedTuple):
    tokens: int
    buffers: Buffers
    replay: Callable[[], None]


class Graphs:
    """A step takes the smallest graph that holds it, and fills the rest with the padding row."""

    def __init__(self, graphs: list[Graph], mixed: bool) -> None:
        self.mixed = mixed  # whether they take spans of any length, or only those of one token
        self._graphs = sorted(graphs, key=attrgetter("tokens"))
        self._sizes = [graph.tokens for graph in self._graphs]

    def __len__(self) -> int:
        return len(self._graphs)

    def find(self, tokens: int) -> Graph | None:
        index = bisect_left(self._sizes, tokens)
        return self._graphs[index] if index < len(self._graphs) else None


def graph_outputs(model: Model, limits: Limits, mixed: bool) -> list[Tensor]:
    """An output for each graph to capture, with a row for each token. The shortest is first."""
    spec = model.spec
    rows = limits.max_running
    logits = torch.empty(rows, spec.vocab, dtype=model.dtype, device=model.device)
    outputs = [logits[:tokens] for tokens in _decode_sizes(rows)]

    widest = min(WIDE_GRAPH_FLOPS // (2 * spec.layer_parameters), limits.step_tokens)
    wide_sizes = [tokens for tokens in WIDE_SIZES if rows < tokens <= widest]
    if mixed and wide_sizes:
        hidden = logits.new_empty(wide_sizes[-1], spec.hidden)
        outputs += [hidden[:tokens] for tokens in wide_sizes]
    return outputs


def _decode_sizes(rows: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, rows, 32)]
    return [size for size in sizes if size < rows] + [rows]


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One stream serves every capture, since cuBLAS keeps a workspace for each that it meets."""
    return torch.cuda.Stream(device)


def capture(
    outputs: list[Tensor],
    prepare: Callable[[Tensor], Buffers],
    run: Callable[[Buffers], None],
    quiet: bool,
) -> list[Graph]:
    """Capture ``run`` once for each output. ``prepare`` plans an empty step that writes to it."""
    graphs = []
    pool = torch.cuda.graph_pool_handle()
    stream = _capture_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        # The largest goes first, so that the others fit in the memory that it took.
        for output in tqdm(outputs[::-1], "Capturing CUDA graphs", leave=False, disable=quiet):
            buffers = prepare(output)
            run(buffers)  # Kernels cannot compile or load during a capture.
            stream.synchronize()
            # Not torch.cuda.graph(), which empties the allocator's cache for every graph.
            captured = torch.cuda.CUDAGraph()
            captured.capture_begin(pool)
            run(buffers)
            captured.capture_end()
            graphs.append(Graph(len(output), buffers, captured.replay))
    stream.synchronize()
    torch.cuda.empty_cache()  # No other stream could reuse what the trial runs left there.
    return graphs
