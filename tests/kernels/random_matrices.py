"""Quantised matrices of every kind, whose products with normal inputs are about 1."""

import torch

from quantizers import FLOAT4
from radixlm_kernels.arrays import ceil_div
from radixlm_kernels.linear.quantized import Quantized, QuantizedLinear, pack, to_fp8
from tensors import DEVICE, randn

OUTPUTS = 22


def random_matrix(kind, inputs, group, shuffled, outputs=OUTPUTS):
    if kind == "fp8":
        return random_fp8_matrix(inputs, group, outputs)
    if kind == "fp4":
        return random_fp4_matrix(inputs, group, outputs)
    return random_integer_matrix(int(kind.removeprefix("int")), inputs, group, shuffled, outputs)


def random_fp8_matrix(inputs, group, outputs=OUTPUTS):
    matrix = to_fp8(randn(outputs, inputs) * inputs**-0.5)
    factors = (1 + torch.rand(outputs, ceil_div(inputs, group), device=DEVICE)) / 2
    return matrix._replace(scales=matrix.scales * factors, group=group)


def random_fp4_matrix(inputs, group, outputs=OUTPUTS):
    """Make NVFP4 or MXFP4, and check that the reference reads exactly what was packed."""
    fields = torch.randint(16, (outputs, inputs), device=DEVICE)
    scales = randn(outputs, ceil_div(inputs, group)).exp()
    scales = (
        scales.to(torch.float8_e4m3fn) if group == 16 else 2 ** scales.log2().round().bfloat16()
    )
    factors = (1 + torch.rand(outputs, device=DEVICE)) * inputs**-0.5 / 16
    matrix = Quantized(pack(fields.byte(), 4), scales, None, 4, group, factors=factors)

    widened = QuantizedLinear(matrix, None)(torch.eye(inputs, device=DEVICE)).T
    by_column = (scales.float() * factors[:, None]).repeat_interleave(group, 1)
    assert torch.equal(widened, FLOAT4.to(DEVICE)[fields] * by_column)
    return matrix


def random_integer_matrix(bits, inputs, group, shuffled, outputs=OUTPUTS):
    """Make a matrix, and check that the reference reads exactly the weights that were packed."""
    groups = ceil_div(inputs, group)
    fields = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8, device=DEVICE)
    zeros = torch.randint(2**bits, (outputs, groups), device=DEVICE).byte()
    scales = (randn(outputs, groups) * inputs**-0.5 / 2**bits * 2).half()
    order = torch.randperm(inputs, device=DEVICE) if shuffled else None
    matrix = Quantized(pack(fields, bits), scales, zeros, bits, group)

    checked = min(inputs, 2080)  # A longer row's identity matrix would take a gigabyte.
    group_of_column = torch.arange(checked, device=DEVICE) // group
    widened = QuantizedLinear(matrix, None)(torch.eye(checked, inputs, device=DEVICE)).T
    centred = fields[:, :checked].float() - zeros[:, group_of_column]
    assert torch.equal(widened, centred * scales[:, group_of_column])
    return matrix._replace(order=order)
