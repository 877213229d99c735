"""CUDA graphs, each for the steps of up to some number of tokens."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from radixlm_kernels.attention.interface import Attention

WIDE_SIZES = (32, 64, 128, 256, 512, 640, 768, 1024, 1536, 2048, 3072, 4096)  # for more tokens than max_running


class Graph(NamedTuple):
    tokens: int
    inputs: Tensor
    attention: Attention
    captured: torch.cuda.CUDAGraph
    output: Tensor  # logits or, past max_running, hidden states. Graphs share it, so it lasts until the next replay.


def graph_sizes(max_rows: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, max_rows, 32)]
    return [size for size in sizes if size < max_rows] + [max_rows]


class Graphs:
    """A step takes the smallest graph that holds it, and fills the rest with the padding row."""

    def __init__(self) -> None:
        self._graphs: list[Graph] = []

    def __len__(self) -> int:
        return len(self._graphs)

    def find(self, tokens: int) -> Graph | None:
        at = bisect_left(self._graphs, tokens, key=lambda graph: graph.tokens)
        return self._graphs[at] if at < len(self._graphs) else None

    def capture(
        self,
        outputs: list[Tensor],
        attention_for: Callable[[int], Attention],
        padding: Callable[[int, Attention], Tensor],
        run: Callable[[Tensor, Attention, Tensor], object],
        quiet: bool,
    ) -> None:
        """A graph for each output, the shortest first.

        ``padding(tokens, attention)`` plans an empty step; ``run(inputs, attention, output)`` is what is captured.
        """
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # The largest goes first, so that the others fit in the memory that it took.
            for output in tqdm(outputs[::-1], "Capturing CUDA graphs", leave=False, disable=quiet):
                attention = attention_for(len(output))
                graph = Graph(len(output), padding(len(output), attention), attention, torch.cuda.CUDAGraph(), output)
                run(graph.inputs, graph.attention, graph.output)  # Kernels cannot compile or load in a capture.
                stream.synchronize()
                # Not torch.cuda.graph(), which empties the allocator's cache for every graph.
                graph.captured.capture_begin(pool)
                run(graph.inputs, graph.attention, graph.output)
                graph.captured.capture_end()
                self._graphs.insert(0, graph)
        stream.synchronize()
