"""A CPU's quantised layers, against a product in float64 with the weights that were packed."""

import os
import platform
import subprocess
import sys
from collections import namedtuple

import pytest
import torch

from radixlm_kernels.linear import cpu_quantized
from radixlm_kernels.linear.cpu_quantized import cpu_quantized_linear
from radixlm_kernels.linear.cpu_tiles import TiledLinear
from radixlm_kernels.linear.quantized import WHOLE_ROW, Quantized, QuantizedLinear, pack, to_fp8

OUTPUTS = 150  # a tile, and part of another
TOKEN_COUNTS = (1, 5, 50)  # Kernels take four tokens at a time, and many are left to widening.
EXACT = 1e-5  # Errors are shares of each token's norm.
ROUNDED = 1e-2


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    yield
    cpu_quantized._works.cache_clear()


def integer_matrix(bits, inputs, group, shuffled=False):
    """A matrix, and its weights."""
    own_groups = torch.arange(inputs) // group
    groups = int(own_groups[-1]) + 1
    fields = torch.randint(2**bits, (OUTPUTS, inputs), dtype=torch.uint8)
    zeros = torch.randint(2**bits, (OUTPUTS, groups), dtype=torch.uint8)
    scales = (torch.randn(OUTPUTS, groups) / 2**bits).half()
    weights = (fields.double() - zeros[:, own_groups]) * scales[:, own_groups]
    order = torch.randperm(inputs) if shuffled else None
    if shuffled:
        weights = weights[:, order.argsort()]
    return Quantized(pack(fields, bits), scales, zeros, bits, group, order), weights


def fp8_matrix(inputs=160, group=64):
    """Its rows differ a millionfold in size, one of them is zero, and one input is an outlier."""
    original = torch.randn(OUTPUTS, inputs) * torch.logspace(-3, 3, OUTPUTS)[:, None]
    original[7] = 0
    original[:, 3] *= 50
    matrix = to_fp8(original)
    scales = matrix.scales * (1 + torch.rand(OUTPUTS, -(-inputs // group)))
    matrix = matrix._replace(scales=scales, group=group)
    return matrix, QuantizedLinear(matrix, None)(torch.eye(inputs)).T.double()


def largest_error(layer, weights, dtype=torch.float32, bias=0):
    errors = []
    for tokens in TOKEN_COUNTS:
        x = torch.randn(tokens, weights.shape[1]).to(dtype)
        product = layer(x)
        assert product.dtype == dtype
        assert product.is_contiguous()
        wanted = x.double() @ weights.T + bias
        errors.append(((product - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
    return max(errors)


@pytest.mark.parametrize(
    ("dtype", "may_round", "allowed"),
    [
        (torch.float32, False, EXACT),
        (torch.float16, False, 1e-3),
        (torch.float32, True, ROUNDED),
        (torch.bfloat16, True, ROUNDED),
    ],
)
@pytest.mark.parametrize(
    ("bits", "inputs", "group", "extras"),
    [
        (4, 256, 128, True),
        (4, 160, 64, False),  # The last group is short.
        (4, 192, 96, False),
        (4, 1024, WHOLE_ROW, False),
        (8, 80, WHOLE_ROW, True),
        (8, 80, 32, False),
    ],
)
def test_products_with_integers(bits, inputs, group, extras, dtype, may_round, allowed):
    matrix, weights = integer_matrix(bits, inputs, group, shuffled=extras)
    bias = torch.randn(OUTPUTS).to(dtype) if extras else None
    layer = cpu_quantized_linear(matrix, bias, dtype, may_round)
    assert isinstance(layer, TiledLinear)
    assert largest_error(layer, weights, dtype, bias if extras else 0) < allowed
    assert layer(torch.empty(0, inputs, dtype=dtype)).shape == (0, OUTPUTS)


def test_products_with_fp8_round_only_if_they_may():
    matrix, weights = fp8_matrix()
    exact = cpu_quantized_linear(matrix, None, torch.float32, may_round=False)
    assert largest_error(exact, weights) < EXACT

    rounding = cpu_quantized_linear(matrix, None, torch.float32, may_round=True)
    assert "rounded to int8" in rounding.name
    identity = torch.eye(matrix.inputs)
    for read in (rounding(identity), torch.cat([rounding(row) for row in identity.split(1)])):
        assert ((read.T - weights).norm(dim=1) <= 2 * ROUNDED * weights.norm(dim=1)).all()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("may_round", [False, True])
def test_a_nan_stays_in_its_token(bits, may_round):
    layer = cpu_quantized_linear(integer_matrix(bits, 64, 32)[0], None, torch.float32, may_round)
    for tokens in TOKEN_COUNTS:
        x = torch.randn(tokens, 64)
        x[0, 9] = torch.nan
        assert layer(x)[0].isnan().all()
        assert layer(x)[1:].isfinite().all()


def missing(*arguments):
    raise RuntimeError("This build has no such kernel.")


def misreading(x, packed, group, pairs):
    return x.new_ones(len(x), len(packed))


@pytest.mark.parametrize("kernel", [missing, misreading])
def test_a_kernel_that_fails_its_trial_is_not_used(kernel, monkeypatch):
    cpu_quantized._works.cache_clear()
    monkeypatch.setattr(torch, "_weight_int4pack_mm_for_cpu", kernel)
    matrix, weights = integer_matrix(4, 64, 32)
    layer = cpu_quantized_linear(matrix, None, torch.float32, may_round=True)
    assert largest_error(layer, weights) < EXACT

    cpu_quantized._works.cache_clear()
    monkeypatch.setattr(torch.ops.quantized, "embedding_bag_4bit_rowwise_offsets", missing)
    layer = cpu_quantized_linear(matrix, None, torch.float32, may_round=True)
    assert isinstance(layer, QuantizedLinear)


def test_a_matrix_with_a_field_that_is_not_read_takes_the_plain_product():
    fields = [*Quantized._fields, "rotation"]
    defaults = [*Quantized._field_defaults.values(), None]

    class Rotated(namedtuple("Rotated", fields, defaults=defaults)):
        kind = Quantized.kind
        inputs = Quantized.inputs

    matrix, _ = integer_matrix(4, 64, 32)
    layer = cpu_quantized_linear(Rotated(*matrix, torch.eye(64)), None, torch.float32, True)
    assert isinstance(layer, QuantizedLinear)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="It hides x86's instructions.")
def test_without_avx512():
    """There, torch packs 4-bit weights in another layout. It reads these settings only once."""
    older = {
        "ATEN_CPU_CAPABILITY": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    }
    command = [sys.executable, "-m", "pytest", "--noconftest", "-n0", __file__, "-k", "products"]
    run = subprocess.run(command, env=os.environ | older, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
