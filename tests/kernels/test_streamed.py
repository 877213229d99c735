"""Hopper's streamed product: its plans anywhere, and its results on such a GPU."""

from itertools import product

import pytest
import torch
from cuda.bindings.driver import CUresult
from random_matrices import random_integer_matrix, random_matrix

from radixlm_kernels import launch
from radixlm_kernels.hopper.program import checked
from radixlm_kernels.linear import streamed
from radixlm_kernels.linear.fused import CublasLinear, FusedLinear
from radixlm_kernels.linear.fused_quantized import FusedQuantizedLinear
from radixlm_kernels.linear.plain import Linear
from radixlm_kernels.linear.quantized import WHOLE_ROW, QuantizedLinear
from radixlm_kernels.linear.streamed_plan import (
    MOST_PIECES,
    MOST_SHARERS,
    MOST_TOKENS,
    Product,
    plan_plain,
    plan_widened,
)
from radixlm_srt.worker.gpu_setup import MORE_SIZES
from tensors import (  # noqa: F401
    DEVICE,
    assert_close,
    assert_repeats_in_a_graph,
    assert_same_linear,
    randn,
    seeded,
    settled_norm,
)

BF16 = torch.bfloat16
H100 = launch.Card(launch.HOPPER, multiprocessors=132, shared_memory=227 * 1024)


def on_hopper(test):
    is_there = launch.generation(DEVICE) == launch.HOPPER
    return pytest.mark.gpu(pytest.mark.skipif(not is_there, reason="needs Hopper")(test))


@pytest.mark.parametrize("multiprocessors", [16, 45, 78, 114, 132])
@pytest.mark.parametrize("make_plan", [plan_plain, plan_widened])
def test_every_plan_is_one_that_the_kernel_can_run(make_plan, multiprocessors):
    token_counts = [2, 16, 17, 128, 129, 256, 257, 513, 700, 1793, 2048, 8448]
    line_counts = [16, 1024, 4112, 6144, 8704, 17024, 28672, 151936]
    for tokens, lines, steps in product(token_counts, line_counts, [1, 4, 7, 17, 33, 64, 433]):
        plan = make_plan(Product(tokens, lines, steps, multiprocessors))
        warps, width, crew_blocks = plan.tile
        assert plan.all_steps == plan.token_tiles * plan.line_tiles * steps
        assert plan.line_tiles * crew_blocks * warps * 16 >= lines
        assert plan.token_tiles * width >= tokens > (plan.token_tiles - 1) * width
        assert warps * width <= 8 * MOST_TOKENS  # which a slot of the partials holds
        assert plan.blocks <= multiprocessors  # They wait for each other.

        crews, unpaired = divmod(plan.blocks, crew_blocks)
        assert not unpaired
        assert plan.wave_steps % (crews * steps) == 0
        assert crew_blocks == 2 or not plan.wave_steps
        shared_steps = plan.all_steps - plan.wave_steps
        assert 0 < shared_steps <= crews * plan.share_steps
        for start in range(0, shared_steps, steps):
            pieces = (start + steps - 1) // plan.share_steps - start // plan.share_steps + 1
            assert pieces <= MOST_PIECES


@pytest.mark.parametrize("make_plan", [plan_plain, plan_widened])
def test_a_start_that_runs_multiples_of_16_tokens_compiles_every_tile(make_plan):
    for tokens, lines, steps in product(range(3, 257), [1024, 5120, 7168, 28672], [16, 80, 432]):
        exact = Product(tokens, lines, steps, 132)
        rounded_up = exact._replace(tokens=-(-tokens // 16) * 16)
        assert make_plan(exact) == make_plan(rounded_up)


@pytest.mark.parametrize("lines", [1024, 5120, 7168, 55296])
@pytest.mark.parametrize("steps", [16, 40, 216])
@pytest.mark.parametrize(
    ("make_plan", "sizes"), [(plan_plain, MORE_SIZES), (plan_widened, range(16, 257, 16))]
)
def test_a_long_step_needs_no_tile_that_the_start_has_not_compiled(make_plan, sizes, lines, steps):
    def tiles(token_counts):
        return {make_plan(Product(tokens, lines, steps, 132)).tile for tokens in token_counts}

    assert tiles([*range(257, 2048), *range(2048, 8449, 37)]) <= tiles(sizes)


@pytest.mark.parametrize("lines", [6144, 12288, 28672, 128256])
def test_a_plain_product_at_the_power_limit_has_no_idle_warps_and_no_cuts(lines):
    plan = plan_plain(Product(256, lines, 64, 132))
    assert plan.tile.warps == 8
    assert plan.share_steps % 64 == 0


@pytest.mark.parametrize("tokens", [1024, 1100, 1536, 2048])
def test_inputs_that_outgrow_the_cache_are_read_in_step(tokens):
    """Blocks that each began elsewhere in a tile would all fetch their inputs from memory."""
    steps = 27648 // streamed.STEP_COLUMNS
    plan = plan_widened(Product(tokens, 5120, steps, 132))
    crews = plan.blocks // plan.tile.crew_blocks
    beginnings = {crew * plan.share_steps % steps for crew in range(crews)}
    assert len(beginnings) <= MOST_SHARERS


@pytest.mark.parametrize(
    ("lines", "inputs", "dtype", "gated", "is_taken"),
    [
        (28672, 4096, BF16, True, True),
        (4112, 4096, torch.float16, False, True),
        (4112, 4096, BF16, True, False),  # A warp's lines would lie in both halves.
        (1024, 3076, BF16, False, False),  # The copy engine cannot take such lines.
        (1024, 3072, torch.float32, False, False),
    ],
)
def test_which_plain_products_are_streamed(lines, inputs, dtype, gated, is_taken, monkeypatch):
    monkeypatch.setattr(launch, "read_card", lambda device: H100)
    rows = streamed.StreamedPlain(torch.empty(lines, inputs, dtype=dtype, device="meta"), None)
    assert rows.suits(dtype, gated) == is_taken


@pytest.mark.parametrize(("tokens", "is_taken"), [(256, True), (257, False)])
def test_cublas_takes_many_tokens_that_have_no_gate(tokens, is_taken, monkeypatch):
    monkeypatch.setattr(launch, "read_card", lambda device: H100)
    layer = FusedLinear(torch.empty(64, 64, dtype=BF16, device="meta"), None)
    assert layer._is_streamed(torch.empty(tokens, 64, dtype=BF16)) == is_taken


def test_a_widened_matrix_goes_to_no_product_that_would_read_it_early():
    layer = FusedQuantizedLinear(random_matrix("int4", 128, 128, shuffled=False), None)
    assert type(layer._widened(randn(1, 128))) is CublasLinear


@pytest.mark.parametrize(
    ("kind", "group", "dtype", "is_taken"),
    [
        ("int4", 32, torch.float16, True),
        ("int4", 96, BF16, False),  # A step would end within a group.
        ("fp8", WHOLE_ROW, BF16, True),
        ("fp8", WHOLE_ROW, torch.float16, False),
    ],
)
def test_which_quantised_products_are_streamed(kind, group, dtype, is_taken, monkeypatch):
    matrix = random_matrix(kind, 288, group, shuffled=False, outputs=32)
    layer = FusedQuantizedLinear(matrix, None)
    unfused = FusedQuantizedLinear(matrix, None, fuses=False)
    monkeypatch.setattr(launch, "read_card", lambda device: H100)
    x = torch.empty(1000, 288, dtype=dtype)
    assert layer._is_streamed(x) == is_taken
    assert layer._widens(x) != is_taken
    assert not unfused._is_streamed(x)


def assert_partials_are_unsent():
    assert (streamed._partials(DEVICE) == -1).all()


@on_hopper
@pytest.mark.parametrize(
    ("outputs", "inputs", "dtype"),
    [
        (32, 8, BF16),
        (96, 2056, torch.float16),
        (1056, 3072, BF16),
        (4096, 14336, BF16),
        (6144, 4096, BF16),
        (5120, 8968, BF16),  # Its tiles are cut unevenly.
        (17024, 1096, BF16),
        (28672, 4096, BF16),
    ],
)
def test_plain_weights(outputs, inputs, dtype):
    weight = randn(outputs, inputs, dtype=dtype) * inputs**-0.5 / 2
    bias = randn(outputs, dtype=dtype) / 8
    ours = FusedLinear(weight, bias)
    assert ours._streamed.suits(dtype, gated=True)
    plain = Linear(weight.float(), bias.float())
    token_counts = (3, 90, 130, 200, 256, 257, 448, 1100)
    assert_same_linear(ours, plain, inputs, outputs, token_counts, dtype)
    assert_partials_are_unsent()


KINDS = [
    ("int4", 128, BF16),
    ("int4", 32, torch.float16),
    ("int4", 256, BF16),
    ("int8", 16, BF16),
    ("int8", WHOLE_ROW, torch.float16),
    ("fp8", 128, BF16),
    ("fp4", 16, BF16),
    ("fp4", 32, BF16),
]


@on_hopper
@pytest.mark.parametrize(("kind", "group", "dtype"), KINDS)
def test_quantised_weights(kind, group, dtype):
    inputs = 2080  # which ends within a step, and within a chunk
    outputs = 6176
    matrix = random_matrix(kind, inputs, group, shuffled=True, outputs=outputs)
    matrix = matrix._replace(scales=matrix.scales / 2) if kind != "fp4" else matrix
    bias = randn(outputs, dtype=dtype) / 8
    ours = FusedQuantizedLinear(matrix, bias)
    assert ours._streamed.suits(dtype, gated=True)
    assert_same_linear(
        ours, QuantizedLinear(matrix, bias), inputs, outputs, (2, 90, 130, 600), dtype
    )
    assert_partials_are_unsent()


@on_hopper
@pytest.mark.parametrize(("kind", "group", "dtype"), KINDS)
def test_weights_widen_exactly_as_in_triton(kind, group, dtype):
    ours = FusedQuantizedLinear(random_matrix(kind, 512, group, False, outputs=64), None)
    identity = torch.eye(512, dtype=dtype, device=DEVICE)
    assert torch.equal(ours(identity), ours._widened(identity).weight.T)


@on_hopper
@pytest.mark.parametrize("tokens", [16, 72, 90, 128, 150, 256, 288, 500, 700, 1300, 2048, 4100])
@pytest.mark.parametrize(("outputs", "inputs"), [(28672, 4096), (6144, 4096), (5120, 27648)])
def test_a_real_models_sizes_repeat_exactly_in_a_graph(outputs, inputs, tokens):
    matrix = random_integer_matrix(4, inputs, 128, shuffled=False, outputs=outputs)
    ours = FusedQuantizedLinear(matrix, None)
    x = randn(tokens, inputs, dtype=BF16)
    norm = settled_norm(torch.ones_like(x[0]))
    firsts = [ours.gated(x, norm), ours(x)]
    plain = QuantizedLinear(matrix, None)
    for first, wanted in zip(firsts, [plain.gated(x.float(), norm), plain(x.float())], strict=True):
        assert (first - wanted).norm() < 0.01 * wanted.norm()

    assert_repeats_in_a_graph(lambda: [ours.gated(x, norm), ours(x)], firsts)


@on_hopper
@pytest.mark.parametrize("tokens", [90, 288, 512, 700, 2100, 8448])
@pytest.mark.parametrize(("outputs", "inputs"), [(28672, 4096), (6144, 1024)])
def test_a_real_models_plain_gate_repeats_exactly_in_a_graph(outputs, inputs, tokens):
    weight = randn(outputs, inputs, dtype=BF16) * inputs**-0.5
    ours = FusedLinear(weight, None)
    x = randn(tokens, inputs, dtype=BF16)
    norm = settled_norm(torch.ones_like(x[0]))
    first = ours.gated(x, norm)
    wanted = Linear(weight.float(), None).gated(x.float(), norm)
    assert (first - wanted).norm() < 0.01 * wanted.norm()
    assert_repeats_in_a_graph(lambda: ours.gated(x, norm), first)


@on_hopper
def test_a_nan_keeps_to_its_token_through_a_cut_tile():
    weight = randn(256, 4096, dtype=BF16) / 64
    x = randn(20, 4096, dtype=BF16)
    x.view(torch.int16)[3] = -1  # a NaN with all bits set, which in the partials would mean unsent
    x[5, 0] = torch.inf
    result = FusedLinear(weight, None)(x)
    assert result[3].isnan().all()
    assert result[5].isinf().any()
    assert_close(result[6:], x[6:].float() @ weight.float().T)
    assert_partials_are_unsent()


def test_the_drivers_shortage_is_told_as_a_start_expects_it():
    with pytest.raises(RuntimeError, match="out of memory"):
        checked((CUresult.CUDA_ERROR_OUT_OF_MEMORY, None))
