"""Products whose inputs are rounded to FP8, against their reference."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from radixlm_kernels import launch, reference
from radixlm_kernels.arrays import ceil_div
from radixlm_kernels.linear import fused_rounded, streamed
from radixlm_kernels.linear.fused_rounded import FusedRoundedLinear
from radixlm_kernels.linear.quantized import WHOLE_ROW, QuantizedLinear, Rounding, stack, to_fp8
from radixlm_kernels.linear.rounded import RoundedLinear, can_round, round_inputs
from tensors import (  # noqa: F401
    DEVICE,
    DTYPES,
    assert_repeats_in_a_graph,
    assert_same_linear,
    randn,
    seeded,
    settled_norm,
)

pytestmark = pytest.mark.skipif(
    DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="needs FP8"
)

# As a share of the product's size. Rounding itself moves it by about 0.03. On a GPU the last digit
# of a division may differ, and round an input the other way.
TOLERANCES = {torch.float32: 5e-3, torch.float16: 5e-3, torch.bfloat16: 1e-2}
CASES = {
    "by row": (Rounding(), WHOLE_ROW, 592),
    "by tensor, which clips": (Rounding(scale=2 / 448), WHOLE_ROW, 2064),
    "by block, the last one short": (Rounding(128), 128, 2096),
    "by row, with weights in blocks": (Rounding(), 32, 96),
}


@pytest.fixture(autouse=True)
def exact_float8(monkeypatch):
    """Triton's interpreter drops the carry when it rounds to float8, so torch does it instead."""
    convert = interpreter._convert_float

    def by_torch(values, source, target, mode):
        if (source, target) != (tl.float32, tl.float8e4nv):
            return convert(values, source, target, mode)
        return torch.tensor(np.array(values)).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", by_torch)


def random_matrix(rounding, group, inputs, outputs=32):
    matrix = to_fp8(randn(outputs, inputs) * inputs**-0.5)
    factors = (1 + torch.rand(outputs, ceil_div(inputs, group), device=DEVICE)) / 2
    return matrix._replace(scales=matrix.scales * factors, group=group, rounding=rounding)


def assert_near(actual, wanted):
    assert (actual.float() - wanted).norm() < TOLERANCES[actual.dtype] * wanted.norm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [3, pytest.param(300, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES)
def test_the_fused_kernels(case, tokens, dtype):
    matrix = random_matrix(*CASES[case])
    bias = randn(32, dtype=dtype) / 8
    ours = FusedRoundedLinear(matrix, bias)
    plain = RoundedLinear(matrix, bias)
    x = randn(tokens, matrix.inputs, dtype=dtype)
    norm = settled_norm(randn(matrix.inputs, dtype=dtype))
    assert_near(ours.normed(x, norm), plain.normed(x.float(), norm))

    gate_up = randn(tokens, 2 * matrix.inputs, dtype=dtype)
    for gelu in (False, True):
        assert_near(ours.after_gate(gate_up, gelu), plain.after_gate(gate_up.float(), gelu))

    residual = torch.zeros(tokens + 1, 32, dtype=dtype, device=DEVICE)
    ours.add_to(residual[:tokens], x)
    assert_near(residual[:tokens], plain(x.float()))
    assert not residual[tokens].any()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [3, 70, 260, 1100])
@pytest.mark.parametrize("rounding", [Rounding(), Rounding(scale=4 / 448)])
@pytest.mark.parametrize("outputs", [144, 288])  # Only the second's gate can be streamed.
def test_hoppers_products(outputs, rounding, tokens, dtype):
    matrix = random_matrix(rounding, WHOLE_ROW, inputs=272, outputs=outputs)
    bias = randn(outputs, dtype=dtype) / 8
    ours = FusedRoundedLinear(matrix, bias)
    plain = RoundedLinear(matrix, bias)
    x = randn(tokens, 272, dtype=dtype)
    norm = settled_norm(torch.ones_like(x[0]))
    assert_near(ours.normed(x, norm), plain.normed(x.float(), norm))
    for gelu in (False, True):
        assert_near(ours.gated(x, norm, gelu), plain.gated(x.float(), norm, gelu))

    residual = torch.ones(tokens + 1, outputs, dtype=dtype, device=DEVICE)
    ours.add_to(residual[:tokens], x)
    assert_near(residual[:tokens], 1 + plain(x.float()))
    assert (residual[tokens] == 1).all()


def test_a_layer_that_may_not_fuse_leaves_hoppers_products_alone(monkeypatch):
    matrix = random_matrix(Rounding(), WHOLE_ROW, inputs=64)
    fused = FusedRoundedLinear(matrix, None, fuses=True)
    unfused = FusedRoundedLinear(matrix, None, fuses=False)
    monkeypatch.setattr(streamed, "generation", lambda device: launch.HOPPER)
    assert unfused.takes_gate(2048)
    assert not fused.takes_gate(2048)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8, 24, 64, 90, 200, 400, 2100])
def test_long_lines_of_a_real_model_keep_their_digits(tokens):
    """Hopper adds float8 products with fewer bits than a float32 has.

    The reference takes the kernel's own inputs, since a token full of ties may round otherwise.
    """
    matrix = random_matrix(Rounding(), WHOLE_ROW, inputs=14336, outputs=9216)
    ours = FusedRoundedLinear(matrix, None)
    x = randn(tokens, 14336, dtype=torch.bfloat16)
    norm = settled_norm(torch.ones_like(x[0]))
    fields, scales = ours._round(x, norm)
    wanted = QuantizedLinear(matrix, None)(fields.float() * scales)
    assert_near(ours.normed(x, norm), wanted)
    first = ours.gated(x, norm)
    assert_near(first, reference.gate_mul(wanted))
    assert all(torch.equal(ours.gated(x, norm), first) for _ in range(20))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [288, 2100, 8448])
def test_a_70b_models_longest_lines_add_up_and_repeat_exactly(tokens):
    matrix = random_matrix(Rounding(), WHOLE_ROW, inputs=28672, outputs=8192)
    ours = FusedRoundedLinear(matrix, None)
    x = randn(tokens, 28672, dtype=torch.bfloat16)

    def added_to_zeros():
        residual = x.new_zeros(tokens, 8192)
        ours.add_to(residual, x)
        return residual

    first = added_to_zeros()
    fields, scales = ours._round(x)
    assert_near(first, QuantizedLinear(matrix, None)(fields.float() * scales))
    assert_repeats_in_a_graph(added_to_zeros, first)


def test_more_tokens_and_lines_than_one_block_takes():
    matrix = random_matrix(Rounding(32), 32, inputs=64, outputs=130)
    x = randn(130, 64)
    assert_near(FusedRoundedLinear(matrix, None)(x), RoundedLinear(matrix, None)(x))


def test_torchs_product_takes_the_same_inputs():
    matrix = random_matrix(Rounding(), WHOLE_ROW, inputs=64)
    bias = randn(32, dtype=torch.bfloat16)
    layer = FusedRoundedLinear(matrix, bias)
    x = randn(5, 64)
    assert_near(layer._torch_product(layer._round(x)), RoundedLinear(matrix, bias)(x))


@pytest.mark.parametrize(
    ("generation", "calls"),
    [(launch.HOPPER, 1), (launch.AMPERE, 0)],  # Ada has the same number as Ampere.
)
def test_torchs_product_serves_from_hopper_on(generation, calls, monkeypatch):
    monkeypatch.setattr(fused_rounded, "generation", lambda device: generation)
    matrix = random_matrix(Rounding(), WHOLE_ROW, inputs=64)
    layer = FusedRoundedLinear(matrix, None, fuses=False)
    layer._torch_product = Mock(wraps=layer._torch_product)
    x = randn(5, 64, dtype=torch.bfloat16)
    assert_near(layer(x), RoundedLinear(matrix, None)(x.float()))
    assert layer._torch_product.call_count == calls


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(("group", "inputs"), [(WHOLE_ROW, 80), (32, 80), (128, 64), (128, 5120)])
def test_one_or_two_tokens_are_not_rounded_on_a_gpu(group, inputs, dtype):
    matrix = random_matrix(Rounding(), group, inputs)
    bias = randn(32, dtype=dtype)
    layer = FusedRoundedLinear(matrix, bias)
    assert not layer.takes_gate(2)
    assert_same_linear(layer, QuantizedLinear(matrix, bias), inputs, 32, [1, 2], dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rounding", [Rounding(), Rounding(32), Rounding(scale=0.01)])
def test_zeros_stay_zeros_and_a_nan_stays_in_its_token(rounding):
    x = randn(3, 64)
    x[0] = 0
    x[1, 5] = torch.nan
    matrix = random_matrix(rounding, WHOLE_ROW, inputs=64)
    product = RoundedLinear(matrix, None)(x)
    assert not product[0].any()
    assert product[1].isnan().all()
    assert product[2].isfinite().all()

    fields = FusedRoundedLinear(matrix, None)._round(x).fields.float()
    assert not fields[0].any()
    assert fields.isnan().any(1).tolist() == [False, True, False]


def test_each_group_fills_the_range():
    x = randn(2, 80) * torch.logspace(-3, 3, 80, device=DEVICE)
    fields, scales = round_inputs(x, Rounding(32))
    assert scales.shape == (2, 3, 1)
    assert (fields.float().abs().amax(2) == 448).all()


def test_stacked_matrices_take_the_largest_fixed_scale():
    parts = [random_matrix(Rounding(scale=scale), WHOLE_ROW, 32) for scale in (0.1, 0.3, 0.2)]
    assert stack(parts).rounding == Rounding(scale=0.3)


@pytest.mark.parametrize(("inputs", "weights"), [(16, 128), (96, 96), (128, 48)])
def test_groups_that_no_kernel_takes_are_not_rounded(inputs, weights):
    assert not can_round(random_matrix(None, weights, 384), Rounding(inputs))
