"""Routed experts in Triton, against their reference."""

import pytest
import torch
from pairs import interpreter_only, widen_in_pairs

from radixlm_kernels.experts.fused import FusedExperts
from radixlm_kernels.experts.interface import Mxfp4
from radixlm_kernels.experts.plain import PlainExperts, widen_mxfp4
from radixlm_kernels.experts.tiles import Tile
from random_experts import GEMMA_4_26B, GPT_OSS_20B, QWEN3_30B, RandomLayer, Shape, relative_error
from tensors import DEVICE, TOLERANCES, seeded  # noqa: F401

ON_GPU = DEVICE.type == "cuda"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32  # Triton's interpreter has no bfloat16.

SMALL = Shape("float", count=3, hidden=64, units=32)
SHAPES = {
    "gemma": Shape("float", 5, 3, hidden=200, units=44, gate="gelu_tanh", own_scales=True),
    "mxfp4": Shape("mxfp4", 3, gate="clamped", biases=True),
    "fp8": Shape("fp8", 3, units=48, group=128, renormalize=False),
    "int4": Shape("int4", 3, group=32),
    "int8": Shape("int8", 3, hidden=80, units=48, group=16, act_order=True),
}


def assert_matches_reference(shape, dtype, token_counts, tolerance=None):
    parts = RandomLayer(shape, dtype, DEVICE)
    ours = parts.build(FusedExperts)
    plain = parts.reference()
    for tokens in token_counts:
        x = parts.tokens(tokens)
        error = relative_error(ours.normed(x, parts.norm), plain.normed(x.float(), parts.norm))
        assert error < (tolerance or TOLERANCES[dtype]), f"at {tokens} tokens"
    assert ours.usage() == pytest.approx(plain.usage())


@pytest.mark.parametrize("name", SHAPES)
def test_each_format(name):
    assert_matches_reference(SHAPES[name], DTYPE, (2, 5) if ON_GPU or name == "gemma" else (3,))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mxfp4", "int4"])
def test_float16(name):
    assert_matches_reference(SHAPES[name], torch.float16, [5])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [QWEN3_30B, GPT_OSS_20B, GEMMA_4_26B])
def test_real_sizes(shape):
    assert_matches_reference(shape, torch.bfloat16, (1, 128, 2048))


@interpreter_only
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "bfloat16") for name in ("mxfp4", "fp8", "int4", "int8")),
        *((name, "float16") for name in ("int4", "int8")),
    ],
)
def test_weights_widened_in_pairs(name, dtype, monkeypatch):
    narrow = getattr(torch, dtype)
    widen_in_pairs(narrow, monkeypatch)
    shape = SHAPES[name]._replace(top=1, hidden=64, units=32, group=32)
    tolerance = None if name == "mxfp4" else TOLERANCES[narrow]  # MXFP4 widens exactly.
    assert_matches_reference(shape, torch.float32, [1], tolerance)


def test_every_float4_is_read_exactly():
    blocks = torch.arange(16).byte().mul(16).add(1).view(1, 1, 16)
    widened = widen_mxfp4(Mxfp4(blocks, scales=torch.tensor([[128]]).byte()))
    doubled = [0, 1, 2, 3, 4, 6, 8, 12]
    assert widened[0, 1::2].tolist() == doubled + [-value for value in doubled]
    assert widened[0, 0::2].tolist() == [1] * 16


def test_mxfp4_scales_far_over_one_do_not_overflow():
    parts = RandomLayer(SMALL._replace(kind="mxfp4", top=1), DTYPE, DEVICE)
    for expert in parts.experts:
        expert.down.scales.add_(30)
    x = parts.tokens(1)
    wanted = parts.reference().normed(x.float(), parts.norm)
    actual = parts.build(FusedExperts).normed(x, parts.norm)
    assert relative_error(actual, wanted) < TOLERANCES[DTYPE]


def test_every_token_may_take_the_same_experts():
    parts = RandomLayer(SMALL._replace(biases=True), DTYPE, DEVICE)
    parts.router.bias[1] = -100
    ours = parts.build(FusedExperts)
    ours.tiles = lambda tokens: (Tile(16, 64, 64, 4, 3),) * 2
    residual = parts.tokens(18)  # Its last row must stay as it is.
    wanted = residual.to(torch.float32, copy=True)
    ours.add_to(residual[:-1], parts.norm)
    parts.reference().add_to(wanted[:-1], parts.norm)
    assert relative_error(residual, wanted) < TOLERANCES[DTYPE]
    assert ours.usage().touched == 2


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("spoilt", [[torch.nan], [torch.nan, torch.inf, 0.0]])
def test_a_bad_token_stays_by_itself(spoilt):
    parts = RandomLayer(SMALL, DTYPE, DEVICE)
    ours = parts.build(FusedExperts)
    x = parts.tokens(len(spoilt) + 1)
    wanted = ours.normed(x, parts.norm)
    x[:-1] = x.new_tensor(spoilt)[:, None]
    actual = ours.normed(x, parts.norm)
    assert actual[0].isnan().all()
    assert torch.equal(actual[-1], wanted[-1])


def test_the_cuts_of_two_ranks_sum_to_the_whole():
    parts = RandomLayer(SMALL._replace(biases=True), DTYPE, DEVICE)
    x = parts.tokens(1)
    total = 0
    for units, has_bias in [(slice(0, 20), True), (slice(20, None), False)]:
        cuts = [
            expert._replace(
                gate=expert.gate[units],
                up=expert.up[units],
                down=expert.down[:, units],
                gate_bias=expert.gate_bias[units],
                up_bias=expert.up_bias[units],
                down_bias=expert.down_bias if has_bias else None,
            )
            for expert in parts.experts
        ]
        total += FusedExperts(parts.router, cuts, parts.gate).normed(x, parts.norm)
    wanted = parts.reference().normed(x.float(), parts.norm)
    assert relative_error(total, wanted) < TOLERANCES[DTYPE]


def test_experts_that_differ_are_refused():
    parts = RandomLayer(SHAPES["int8"], DTYPE, DEVICE)
    first, second, third = parts.experts
    mixed = [first, second._replace(up=third.up), third]
    with pytest.raises(ValueError, match="differ in format or in act-order"):
        FusedExperts(parts.router, mixed, parts.gate)
    unquantized = RandomLayer(SMALL, DTYPE, DEVICE).experts[0]
    with pytest.raises(ValueError, match="Expert 2 differs"):
        FusedExperts(parts.router, [first, second, unquantized], parts.gate)


def test_the_plain_layer_reads_only_the_chosen_experts():
    parts = RandomLayer(SMALL._replace(biases=True), DTYPE, DEVICE)
    parts.router.bias[1] = -100
    parts.experts[1].down.fill_(torch.nan)
    assert parts.build(PlainExperts).normed(parts.tokens(9), parts.norm).isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 128])
def test_a_graph_of_layers_replays_exactly_within_its_memory(tokens):
    """Kernels overlap most in a graph, so this is where one that read too early would show."""
    parts = RandomLayer(GPT_OSS_20B, torch.bfloat16, DEVICE)
    layer = parts.build(FusedExperts)
    residual = parts.tokens(tokens)
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    layer.add_to(residual, parts.norm)
    rounding = 4 * 2**20  # The allocator hands out whole blocks.
    assert torch.cuda.max_memory_allocated() - held <= layer.working_bytes(tokens) + rounding

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(4):
            layer.add_to(residual, parts.norm)
    for _ in range(20):
        wanted = parts.tokens(tokens)
        residual.copy_(wanted)
        graph.replay()
        for _ in range(4):
            layer.add_to(wanted, parts.norm)
            torch.cuda.synchronize()
        assert torch.equal(residual, wanted)
