"""Times one layer's decode attention on a GPU, tree attention beside FlashInfer.

    python bench/attention.py

Each is replayed in a CUDA graph over several layers' KV, so that none is left in the L2 cache.
"""

from typing import NamedTuple

import numpy as np
import torch

from radixlm_kernels.attention.gpu import GpuAttention
from radixlm_kernels.attention.interface import Heads, Spans

HEADS = Heads(query=32, kv=8, size=128)
LAYERS = 12
SLOTS = 330_000
TIMED_REPLAYS = 5


class Case(NamedTuple):
    groups: int
    rows_each: int
    shared: int  # tokens that a group's rows have in common
    own: int  # tokens of each row after those


CASES = [
    Case(groups=1, rows_each=1, shared=0, own=400),
    Case(groups=1, rows_each=1, shared=0, own=8000),
    Case(groups=1, rows_each=16, shared=0, own=1000),
    Case(groups=1, rows_each=256, shared=0, own=800),
    Case(groups=1, rows_each=40, shared=0, own=8100),
    Case(groups=1, rows_each=128, shared=2000, own=350),
    Case(groups=1, rows_each=90, shared=8000, own=160),
    Case(groups=4, rows_each=32, shared=16000, own=160),
]


def decode_step(case):
    """The table of slots, the spans and the groups of a step in which every row decodes."""
    rows = np.arange(case.groups * case.rows_each, dtype=np.int32)
    group_of_row = rows // case.rows_each
    shared_slots = group_of_row[:, None] * case.shared + np.arange(case.shared)
    own_slots = case.groups * case.shared + rows[:, None] * case.own + np.arange(case.own)
    table = torch.tensor(np.hstack([shared_slots, own_slots]), dtype=torch.int32, device="cuda")

    ends = np.full_like(rows, case.shared + case.own)
    groups = []
    if case.shared:
        rows_by_group = rows.reshape(case.groups, case.rows_each).tolist()
        groups = [(case.shared, -1, tuple(members)) for members in rows_by_group]
    return table, Spans(rows, ends - 1, ends), groups


def microseconds(attention, spans, groups, kv):
    """The mean time of one layer's attention."""
    tokens = len(spans.rows)
    q, out = torch.randn(2, tokens, HEADS.query, HEADS.size, dtype=kv.dtype, device=kv.device)
    attention.plan(spans, groups, tokens)
    attention(q, *kv[0], out)  # A kernel cannot compile during a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for keys, values in kv:
            attention(q, keys, values, out)

    # The first replay warms up, and the clock starts at its end.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(1 + TIMED_REPLAYS)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds = events[0].elapsed_time(events[-1])
    return milliseconds * 1000 / TIMED_REPLAYS / LAYERS


def main():
    kv = torch.randn(LAYERS, 2, SLOTS, HEADS.kv, HEADS.size, dtype=torch.bfloat16, device="cuda")
    print(f"{'rows':>8}{'shared':>8}{'own':>6}{'tree us':>9}{'FlashInfer us':>15}")
    for case in CASES:
        table, spans, groups = decode_step(case)
        tokens = len(spans.rows)
        attention = GpuAttention(HEADS, kv.dtype, table, tokens)
        tree = microseconds(attention.for_graph(tokens), spans, groups, kv)
        attention.use_flashinfer(decode=True)
        flashinfer = microseconds(attention.for_graph(tokens), spans, groups, kv)
        rows = f"{case.groups} x {case.rows_each}"
        print(f"{rows:>8}{case.shared:8}{case.own:6}{tree:9.1f}{flashinfer:15.1f}")


if __name__ == "__main__":
    main()
