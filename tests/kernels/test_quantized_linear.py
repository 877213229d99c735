"""Products with a quantised matrix, against their reference."""

import pytest
import torch

from quantizers import FLOAT4
from radixlm_kernels.arrays import ceil_div
from radixlm_kernels.linear import fused_quantized
from radixlm_kernels.linear.fused_quantized import FusedQuantizedLinear
from radixlm_kernels.linear.plain import Linear
from radixlm_kernels.linear.quantized import (
    WHOLE_ROW,
    Quantized,
    QuantizedLinear,
    pack,
    to_fp8,
    unit_columns,
)
from tensors import DEVICE, DTYPES, assert_same_linear, randn, seeded  # noqa: F401

OUTPUTS = 22
FLOAT32_AND_BFLOAT16 = DTYPES[:2]


def random_matrix(kind, inputs, group, shuffled):
    if kind == "fp8":
        return random_fp8_matrix(inputs, group)
    if kind == "fp4":
        return random_fp4_matrix(inputs, group)
    return random_integer_matrix(int(kind.removeprefix("int")), inputs, group, shuffled)


def random_fp8_matrix(inputs, group):
    matrix = to_fp8(randn(OUTPUTS, inputs) * inputs**-0.5)
    factors = (1 + torch.rand(OUTPUTS, ceil_div(inputs, group), device=DEVICE)) / 2
    return matrix._replace(scales=matrix.scales * factors, group=group)


def random_fp4_matrix(inputs, group):
    """Make NVFP4 or MXFP4, and check that the reference reads exactly what was packed."""
    fields = torch.randint(16, (OUTPUTS, inputs), device=DEVICE)
    scales = randn(OUTPUTS, ceil_div(inputs, group)).exp()
    scales = scales.to(torch.float8_e4m3fn if group == 16 else torch.bfloat16)
    factors = (1 + torch.rand(OUTPUTS, device=DEVICE)) * inputs**-0.5 / 16
    matrix = Quantized(pack(fields.byte(), 4), scales, None, 4, group, factors=factors)

    widened = QuantizedLinear(matrix, None)(torch.eye(inputs, device=DEVICE)).T
    by_column = (scales.float() * factors[:, None]).repeat_interleave(group, 1)
    assert torch.equal(widened, FLOAT4.to(DEVICE)[fields] * by_column)
    return matrix


def random_integer_matrix(bits, inputs, group, shuffled):
    """Make a matrix, and check that the reference reads exactly the weights that were packed."""
    groups = ceil_div(inputs, group)
    fields = torch.randint(2**bits, (OUTPUTS, inputs), device=DEVICE).byte()
    zeros = torch.randint(2**bits, (OUTPUTS, groups), device=DEVICE).byte()
    scales = (randn(OUTPUTS, groups) * inputs**-0.5 / 2**bits * 2).half()
    order = torch.randperm(inputs, device=DEVICE) if shuffled else None
    matrix = Quantized(pack(fields, bits), scales, zeros, bits, group)

    checked = min(inputs, 2080)  # A longer row's identity matrix would take a gigabyte.
    group_of_column = torch.arange(checked, device=DEVICE) // group
    widened = QuantizedLinear(matrix, None)(torch.eye(checked, inputs, device=DEVICE)).T
    centred = fields[:, :checked].float() - zeros[:, group_of_column]
    assert torch.equal(widened, centred * scales[:, group_of_column])
    return matrix._replace(order=order)


def test_every_float8_is_read_exactly():
    fields = torch.arange(256).byte().view(8, 32)
    wanted = fields.view(torch.float8_e4m3fn).float()
    matrix = Quantized(pack(fields, 8), torch.ones(8, 1), zeros=None, bits=8, group=WHOLE_ROW)
    widened = QuantizedLinear(matrix, None)(torch.eye(32)).T
    is_number = ~wanted.isnan()
    assert torch.equal(widened[is_number], wanted[is_number])


@pytest.mark.parametrize("dtype", FLOAT32_AND_BFLOAT16)
@pytest.mark.parametrize(
    ("kind", "inputs", "group", "extras"),
    [
        ("int4", 2080, 64, True),
        ("int4", 256, WHOLE_ROW, False),
        ("int8", 160, 32, False),
        ("fp8", 592, 128, True),
        ("fp4", 1056, 16, True),
        ("fp4", 160, 32, False),
    ],
)
def test_the_fused_kernels(kind, inputs, group, extras, dtype, monkeypatch):
    monkeypatch.setattr(fused_quantized, "WIDEN_FROM", 20)
    matrix = random_matrix(kind, inputs, group, shuffled=extras)
    bias = randn(OUTPUTS, dtype=dtype) if extras else None
    ours = FusedQuantizedLinear(matrix, bias, Linear)
    plain = QuantizedLinear(matrix, bias)
    assert_same_linear(ours, plain, inputs, OUTPUTS, (1, 2, 3, 20), dtype)


@pytest.mark.parametrize("dtype", FLOAT32_AND_BFLOAT16)
@pytest.mark.parametrize(
    ("kind", "inputs", "tile"),
    [
        ("int4", 4096, (8, 128)),
        ("int4", 14336, (8, 256)),
        ("int4", 12288, (4, 128)),
        ("fp8", 4096, (8, 128)),
    ],
)
def test_the_tiles_for_long_rows(kind, inputs, tile, dtype):
    matrix = random_matrix(kind, inputs, group=128, shuffled=False)
    units = inputs // unit_columns(matrix.bits)
    assert fused_quantized._vector_tile(units, matrix.bits) == tile
    ours = FusedQuantizedLinear(matrix, None, Linear)
    plain = QuantizedLinear(matrix, None)
    assert_same_linear(ours, plain, inputs, OUTPUTS, (1, 2), dtype)
