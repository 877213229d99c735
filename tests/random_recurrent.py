"""Random Gated DeltaNet layers and steps, for the kernels' tests and bench/recurrent.py."""

import numpy as np
import torch

from radixlm_kernels.arrays import offsets
from radixlm_kernels.recurrent.interface import DeltaHeads, DeltaInputs, DeltaWeights, Runs, States

QWEN3_5_9B = DeltaHeads(key=16, value=32, key_size=128, value_size=128, taps=4)
QWEN3_5_27B = QWEN3_5_9B._replace(value=48)


def make_runs(triples):
    """Runs from a (count, source, target) each."""
    counts, sources, targets = np.array(triples, np.int32).reshape(-1, 3).T
    return Runs(offsets(counts)[:-1], counts, sources, targets)


def in_place(counts):
    """A span of each length, in slots 1, 2 and so on."""
    return make_runs([(count, slot, slot) for slot, count in enumerate(counts, 1)])


def random_weights(heads, dtype, device):
    """Some heads forget within a token, and some remember hundreds."""
    conv = torch.randn(heads.channels, heads.taps, device=device) / 2
    a_log = torch.linspace(-6, 2, heads.value, device=device)
    dt_bias = torch.randn(heads.value, device=device)
    norm = torch.rand(heads.value_size, device=device) + 0.5
    return DeltaWeights(conv.to(dtype), a_log, dt_bias.to(dtype), norm.to(dtype), 1e-6)


def random_inputs(heads, tokens, dtype, device):
    """Columns of one tensor, as one projection gives them."""
    widths = [heads.channels, heads.value * heads.value_size, heads.value, heads.value]
    projected = torch.randn(tokens, sum(widths), device=device).to(dtype)
    return DeltaInputs(*projected.split(widths, dim=1))


def random_states(heads, runs, dtype, device):
    """A pool in which the slots that spans start from hold a state, and all others NaN."""
    slots = 2 + int(max(runs.sources.max(initial=0), runs.targets.max(initial=0)))
    states = States.allocate(heads, slots, dtype, device)
    read = sorted(set(runs.sources[runs.span_bounds()[:-1]].tolist()) - {0})
    for pool in states:
        pool[1:] = torch.nan
        pool[read] = torch.randn_like(pool[read])
    states.tails[read] = _alike_in_each_key_head(heads, states.tails[read])
    return states


def _alike_in_each_key_head(heads, tails):
    """Value heads that share a query and a key have the same tail of them."""
    grouped = tails.unflatten(1, (heads.key, heads.per_key))
    grouped[..., : 2 * heads.key_size] = grouped[:, :, :1, :, : 2 * heads.key_size].clone()
    return tails


def empty_output(inputs):
    return torch.full_like(inputs.z, torch.nan, memory_format=torch.contiguous_format)


def run_step(recurrence, runs, inputs, weights, states, graphed=False):
    """The output and the pool after a step, which leaves ``states`` as they are."""
    states = States(*(pool.clone() for pool in states))
    out = empty_output(inputs)
    recurrence.plan(runs, len(out), graphed)
    recurrence(inputs, weights, states, out)
    return out, states
