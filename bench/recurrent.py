"""Times one Gated DeltaNet layer on a GPU, between its projections, beside its floor.

    python bench/recurrent.py [--shape NAME] [--columns COUNT] [STEP ...]

A step is spans by tokens: 255x1+1x500 has 255 decoding rows and a prompt. Each is timed as an eager
step launches it, as a graph does, and with the decode kernel alone, which shows where `LONG_SPAN`
belongs. The floor is the time to move the states, the inputs and the output once. Calls are
replayed in a CUDA graph, each on its own pool, so that no state stays in the L2 cache.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from timing import BYTES_PER_S, microseconds

from radixlm_kernels.recurrent import fused
from radixlm_kernels.recurrent.plain import PlainRecurrence

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import random_recurrent as made_up
from random_experts import relative_error

SHAPES = {"qwen3.5-9b": made_up.QWEN3_5_9B, "qwen3.5-27b": made_up.QWEN3_5_27B}
DECODING = ["1x1", "8x1", "32x1", "64x1", "128x1", "256x1"]
SHORT = ["1x8", "1x16", "1x64", "32x8", "32x16", "32x32"]
LONG = ["1x512", "255x1+1x500", "16x512", "1x8192"]
DEVICE = torch.device("cuda")
DTYPE = torch.bfloat16
LAYERS = 24


def parse_step(text):
    counts = []
    for term in text.split("+"):
        spans, tokens = map(int, term.split("x"))
        counts += [tokens] * spans
    return made_up.in_place(counts)


def time_step(heads, runs):
    """The floor and the three times, in microseconds, and the output's error."""
    tokens = int(runs.counts.sum())
    inputs = made_up.random_inputs(heads, tokens, DTYPE, DEVICE)
    weights = made_up.random_weights(heads, DTYPE, DEVICE)
    pools = [made_up.random_states(heads, runs, DTYPE, DEVICE) for _ in range(LAYERS)]
    ours = fused.FusedRecurrence(heads, DEVICE, tokens)
    plain = PlainRecurrence(heads, DEVICE, tokens)
    wanted, _ = made_up.run_step(plain, runs, inputs, weights, pools[0])
    out, _ = made_up.run_step(ours, runs, inputs, weights, pools[0])
    error = relative_error(out, wanted.float())

    def timed(graphed):
        ours.plan(runs, tokens, graphed)
        return microseconds([partial(ours, inputs, weights, pool, out) for pool in pools])

    times = [timed(graphed=False), timed(graphed=True)]
    with patch.object(fused, "LONG_SPAN", tokens + 1):
        times.append(timed(graphed=False))
    state_bytes = 2 * len(runs.counts) * heads.state_bytes(DTYPE)
    token_bytes = sum(each.nbytes for each in (*inputs, out))
    return [(state_bytes + token_bytes) / BYTES_PER_S * 1e6, *times], error


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("steps", nargs="*", default=DECODING + SHORT + LONG)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3.5-9b")
    parser.add_argument("--columns", type=int, choices=[32, 64], default=fused.SCAN_COLUMNS)
    arguments = parser.parse_args()
    fused.SCAN_COLUMNS = arguments.columns

    titles = ("step", "floor us", "eager", "graph", "decode only", "error")
    print(*(f"{title:>12}" for title in titles))
    for step in arguments.steps:
        times, error = time_step(SHAPES[arguments.shape], parse_step(step))
        print(f"{step:>12}", *(f"{time:12.1f}" for time in times), f"{error:12.4f}", flush=True)


if __name__ == "__main__":
    main()
