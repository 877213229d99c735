"""Gated DeltaNet: the torch path against transformers, and Triton against the torch path."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5 import modeling_qwen3_5 as theirs

from radixlm_kernels.recurrent import fused
from radixlm_kernels.recurrent.fused import FusedRecurrence
from radixlm_kernels.recurrent.interface import DeltaHeads, DeltaInputs, States
from radixlm_kernels.recurrent.plain import PlainRecurrence
from radixlm_kernels.recurrent.work_list import make_work_list, most_ints
from random_recurrent import (
    QWEN3_5_9B,
    QWEN3_5_27B,
    empty_output,
    in_place,
    make_runs,
    random_inputs,
    random_states,
    random_weights,
    run_step,
)
from tensors import DEVICE, TOLERANCES, seeded  # noqa: F401

CPU = torch.device("cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32  # The interpreter has no bf16.
SMALL = DeltaHeads(key=1, value=2, key_size=16, value_size=16, taps=4)
UNEVEN = DeltaHeads(key=2, value=4, key_size=24, value_size=12, taps=3)
WIDE = DeltaHeads(key=1, value=1, key_size=16, value_size=80, taps=4)  # Several blocks scan it.

# Each run is (count, source, target).
SHORT_SPANS = [
    *[(1, 1, 1)],
    *[(1, 2, 3)],  # Two spans start from one checkpoint.
    *[(2, 2, 4)],
    *[(1, 5, 6), (1, 6, 7), (4, 7, 5)],  # It saves two checkpoints, and ends where it began.
    *[(2, 0, 8)],
]
LONG_SPANS = [
    *[(16, 2, 9)],
    *[(1, 10, 11), (1, 11, 12), (70, 12, 13), (2, 13, 10)],
    *[(64, 0, 14)],
]


def relative_error(actual, wanted):
    return float((actual.float() - wanted.float()).norm() / wanted.float().norm().clamp(min=1e-9))


def assert_matches_plain(heads, runs, inputs, weights, states, out, after):
    """Check a step's output and pool, slot by slot and span by span."""
    plain = PlainRecurrence(heads, DEVICE, len(out))
    wanted, wanted_states = run_step(plain, runs, inputs, weights, states)
    tolerance = TOLERANCES[out.dtype]
    for first, count, target in zip(runs.firsts, runs.counts, runs.targets, strict=True):
        tokens = slice(first, first + count)
        assert relative_error(out[tokens], wanted[tokens]) < tolerance, f"from token {first}"
        assert relative_error(after.matrices[target], wanted_states.matrices[target]) < tolerance
    assert not out[runs.counts.sum() :].any()

    untouched = sorted(set(range(len(states.matrices))) - set(runs.targets.tolist()))
    assert_same(after.matrices[untouched], states.matrices[untouched])
    assert_same(after.tails, wanted_states.tails)


def assert_same(actual, wanted):
    torch.testing.assert_close(actual, wanted, atol=0, rtol=0, equal_nan=True)


def check_step(heads, runs, dtype=DTYPE, padding=0, graphed=False, edit=None):
    used = int(runs.counts.sum())
    inputs = random_inputs(heads, used + padding, dtype, DEVICE)
    for each in inputs:
        each[used:] = torch.nan
    if edit:
        edit(inputs)
    weights = random_weights(heads, dtype, DEVICE)
    states = random_states(heads, runs, dtype, DEVICE)
    ours = FusedRecurrence(heads, DEVICE, used + padding)
    result = run_step(ours, runs, inputs, weights, states, graphed)
    assert_matches_plain(heads, runs, inputs, weights, states, *result)


def by_transformers(heads, inputs, weights):
    """One sequence's output and last matrices."""
    mixed = theirs.causal_conv1d_fn(inputs.qkv.T[None], weights.conv, activation="silu").mT
    key_width = heads.key * heads.key_size
    q, k, v = mixed.split([key_width, key_width, heads.value * heads.value_size], dim=-1)
    q, k = (x.unflatten(2, (heads.key, -1)).repeat_interleave(heads.per_key, 2) for x in (q, k))
    read, matrices = theirs.torch_recurrent_gated_delta_rule(
        q,
        k,
        v.unflatten(2, (heads.value, -1)),
        g=-weights.a_log.exp() * F.softplus(inputs.a[None] + weights.dt_bias),
        beta=inputs.b[None].sigmoid(),
        initial_state=None,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    norm = theirs.Qwen3_5RMSNormGated(heads.value_size, weights.eps)
    norm.weight.data = weights.norm
    return norm(read[0], inputs.z.unflatten(1, (heads.value, -1))).flatten(1), matrices[0]


@pytest.mark.parametrize("heads", [SMALL, UNEVEN])
@pytest.mark.parametrize("counts", [[150], [1, 1, 2, 130, 1, 15]])
def test_plain_matches_transformers_however_a_span_is_cut(heads, counts):
    runs = make_runs([(count, slot, slot + 1) for slot, count in enumerate(counts)])
    inputs = random_inputs(heads, sum(counts), torch.float32, CPU)
    weights = random_weights(heads, torch.float32, CPU)
    states = random_states(heads, runs, torch.float32, CPU)
    out, after = run_step(PlainRecurrence(heads, CPU, 150), runs, inputs, weights, states)
    for end, target in zip(runs.firsts + runs.counts, runs.targets, strict=True):
        wanted, matrices = by_transformers(heads, DeltaInputs(*(x[:end] for x in inputs)), weights)
        torch.testing.assert_close(out[:end], wanted, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(after.matrices[target], matrices, atol=1e-5, rtol=1e-4)


def test_plain_batches_give_what_each_span_gives_alone():
    runs = in_place([1] * 11 + [3, 3])
    inputs = random_inputs(UNEVEN, 17, torch.float32, CPU)
    weights = random_weights(UNEVEN, torch.float32, CPU)
    states = random_states(UNEVEN, runs, torch.float32, CPU)
    plain = PlainRecurrence(UNEVEN, CPU, 17)
    out, after = run_step(plain, runs, inputs, weights, states)
    for first, count, slot, _ in zip(*runs, strict=True):
        own = DeltaInputs(*(each[first : first + count] for each in inputs))
        alone, own_states = run_step(plain, make_runs([(count, slot, slot)]), own, weights, states)
        torch.testing.assert_close(out[first : first + count], alone)
        torch.testing.assert_close(after.matrices[slot], own_states.matrices[slot])


@pytest.mark.parametrize("heads", [UNEVEN, WIDE])
def test_short_and_long_spans_in_one_step(heads):
    check_step(heads, make_runs(SHORT_SPANS + LONG_SPANS))


def test_a_graphs_blocks_take_several_records_each(monkeypatch):
    monkeypatch.setattr(fused, "MOST_DECODE_BLOCKS", 2 * SMALL.value)
    monkeypatch.setattr(fused, "GRAPH_LONG_SPANS", 2)
    monkeypatch.setattr(fused, "GRAPH_PARTIAL_CHUNKS", 0)
    check_step(SMALL, make_runs(LONG_SPANS + SHORT_SPANS), padding=5, graphed=True)


def test_a_small_graph_takes_a_long_span_without_the_scan():
    check_step(SMALL, in_place([17]), padding=2, graphed=True)


@pytest.mark.parametrize("graphed", [False, True])
def test_a_step_of_padding_alone(graphed):
    check_step(SMALL, make_runs([]), padding=3, graphed=graphed)


def test_the_scan_is_stable_in_16_bits_when_a_token_repeats():
    def repeat(inputs):
        inputs.qkv[:] = inputs.qkv[0].clone()
        inputs.b[:] = 8  # Each token overwrites the one before,
        inputs.a[:] = -20  # and nothing fades.

    check_step(SMALL, in_place([128]), torch.float16, edit=repeat)


def test_decays_that_underflow():
    check_step(SMALL, in_place([2, 70]), edit=lambda inputs: inputs.a[::9].fill_(100))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy sees the NaNs.
@pytest.mark.parametrize("kind", [PlainRecurrence, FusedRecurrence])
def test_a_nan_stays_in_its_span(kind):
    runs = in_place([1, 1, 1, 20, 20, 20])
    inputs = random_inputs(SMALL, 63, DTYPE, DEVICE)
    weights = random_weights(SMALL, DTYPE, DEVICE)
    states = random_states(SMALL, runs, DTYPE, DEVICE)
    spoilt = [1, *range(23, 43)]
    for each in inputs:
        each[spoilt] = torch.nan
    out, after = run_step(kind(SMALL, DEVICE, 63), runs, inputs, weights, states)
    assert out.isnan().any(1).nonzero().flatten().tolist() == spoilt
    assert all(pool[[0, 1, 3, 4, 6]].isfinite().all() for pool in after)


def test_the_longest_work_list_fits():
    assert len(make_work_list(in_place([1] * 9), long_from=1).ints) == most_ints(9)


def test_state_bytes_are_what_a_pool_takes():
    states = States.allocate(UNEVEN, 3, torch.bfloat16, CPU)
    assert sum(pool.nbytes for pool in states) == 3 * UNEVEN.state_bytes(torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "dtype"), [(QWEN3_5_9B, torch.bfloat16), (QWEN3_5_27B, torch.float16)]
)
def test_real_sizes(heads, dtype):
    check_step(heads, make_runs(SHORT_SPANS + LONG_SPANS), dtype, padding=3)
    check_step(heads, in_place([1] * 200 + [7, 33, 500, 3000]), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "steps"),
    [
        (32, [in_place([1] * 32), make_runs(SHORT_SPANS), in_place([30])]),
        (512, [in_place([1] * 90), make_runs(SHORT_SPANS + LONG_SPANS), in_place([17] * 30)]),
    ],
)
def test_one_graph_serves_any_step(tokens, steps):
    heads = QWEN3_5_9B
    inputs = random_inputs(heads, tokens, DTYPE, DEVICE)
    weights = random_weights(heads, DTYPE, DEVICE)
    pool = random_states(heads, in_place([1] * 90), DTYPE, DEVICE)
    out = empty_output(inputs)
    ours = FusedRecurrence(heads, DEVICE, tokens)
    ours.plan(make_runs([]), tokens, graphed=True)
    ours(inputs, weights, pool, out)  # It compiles here.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ours(inputs, weights, pool, out)

    for runs in steps:
        before = States(*(each.clone() for each in pool))
        out.fill_(torch.nan)
        ours.plan(runs, tokens, graphed=True)
        graph.replay()
        assert_matches_plain(heads, runs, inputs, weights, before, out, pool)
