"""One layer's decode attention on a GPU, tree attention beside FlashInfer: python bench/attention.py

Each is replayed in a CUDA graph over several layers' KV, so that none of it is left in the L2 cache.
"""

import numpy as np
import torch

from radixlm_kernels.attention.gpu import GpuAttention
from radixlm_kernels.attention.interface import Heads, Spans

HEADS, LAYERS, SLOTS = Heads(32, 8, 128), 12, 330_000
# Groups of so many rows, with so many tokens in common and so many of their own.
CASES = [(1, 1, 0, 400), (1, 1, 0, 8000), (1, 16, 0, 1000), (1, 256, 0, 800), (1, 40, 0, 8100)]
CASES += [(1, 128, 2000, 350), (1, 90, 8000, 160), (4, 32, 16000, 160)]


def microseconds(attention, batch, groups, kv):
    q, out = torch.randn(2, len(batch.rows), HEADS.query, HEADS.size, dtype=kv.dtype, device=kv.device)
    attention.plan(batch, groups, len(q))
    attention(q, *kv[0], out)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for layer in kv:
            attention(q, *layer, out)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return events[0].elapsed_time(events[-1]) * 1000 / (len(events) - 1) / LAYERS


def main():
    kv = torch.randn(LAYERS, 2, SLOTS, HEADS.kv, HEADS.size, dtype=torch.bfloat16, device="cuda")
    print(f"{'rows':>8}{'shared':>8}{'own':>6}{'tree us':>9}{'FlashInfer us':>15}")
    for count, each, shared, own in CASES:
        rows, end = np.arange(count * each, dtype=np.int32), shared + own
        common = (rows // each * shared)[:, None] + np.arange(shared)
        table = np.hstack([common, count * shared + rows[:, None] * own + np.arange(own)])
        attention = GpuAttention(HEADS, kv.dtype, torch.tensor(table, dtype=torch.int32, device="cuda"), len(rows))
        batch = Spans(rows, np.full_like(rows, end - 1), np.full_like(rows, end))
        groups = [(shared, -1, tuple(members)) for members in rows.reshape(count, each).tolist() if shared]
        tree = microseconds(attention.for_graph(len(rows)), batch, groups, kv)
        attention.use_flashinfer(decode=True)
        plain = microseconds(attention.for_graph(len(rows)), batch, groups, kv)
        print(f"{f'{count} x {each}':>8}{shared:8}{own:6}{tree:9.1f}{plain:15.1f}")


if __name__ == "__main__":
    main()
