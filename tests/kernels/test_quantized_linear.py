"""Products with a quantised matrix, against their reference."""

import pytest
import torch

from radixlm_kernels.linear.plain import Linear
from radixlm_kernels.linear.quantized import WHOLE_ROW, Quantized, QuantizedLinear, pack, to_fp8
from tensors import DEVICE, DTYPES, assert_same_linear, randn, seeded  # noqa: F401


def test_every_float8_is_read_exactly():
    fields = torch.arange(256).byte().view(8, 32)
    wanted = fields.view(torch.float8_e4m3fn).float()
    matrix = Quantized(pack(fields, 8), torch.ones(8, 1), None, 8, WHOLE_ROW)
    assert torch.equal(QuantizedLinear(matrix, None)(torch.eye(32)).T[~wanted.isnan()], wanted[~wanted.isnan()])


def random_matrix(kind, outputs, inputs, group, shuffled):
    if kind == "fp8":
        matrix = to_fp8(randn(outputs, inputs) * inputs**-0.5)
        groups = -(-inputs // group)
        return matrix._replace(scales=matrix.scales * (1 + torch.rand(outputs, groups, device=DEVICE)) / 2, group=group)
    bits = int(kind[3:])
    fields, zeros = (torch.randint(2**bits, (outputs, n), device=DEVICE).byte() for n in (inputs, -(-inputs // group)))
    scales = (randn(*zeros.shape) * inputs**-0.5 / 2**bits * 2).half()
    order = torch.randperm(inputs, device=DEVICE) if shuffled else None
    matrix = Quantized(pack(fields, bits), scales, zeros, bits, group, order)
    checked = min(inputs, 2080)  # A longer row's identity matrix would take a gigabyte.
    of_group = torch.arange(checked, device=DEVICE) // group
    widened = QuantizedLinear(matrix._replace(order=None), None)(torch.eye(checked, inputs, device=DEVICE)).T
    assert torch.equal(widened, (fields[:, :checked].float() - zeros[:, of_group]) * scales[:, of_group])
    return matrix


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(
    ("kind", "inputs", "group", "extras"),
    [("int4", 2080, 64, True), ("int4", 256, WHOLE_ROW, False), ("int8", 160, 32, False), ("fp8", 592, 128, True)],
)
def test_the_fused_kernels(kind, inputs, group, extras, dtype, monkeypatch):
    fused = pytest.importorskip("radixlm_kernels.linear.fused_quantized")
    monkeypatch.setattr(fused, "WIDEN_FROM", 20)
    matrix, bias = random_matrix(kind, 22, inputs, group, extras), randn(22, dtype=dtype) if extras else None
    ours, plain = fused.FusedQuantizedLinear(matrix, bias, Linear), QuantizedLinear(matrix, bias)
    assert_same_linear(ours, plain, inputs, 22, (1, 2, 3, 20), dtype)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(
    ("kind", "inputs", "tile"),
    [("int4", 4096, (8, 128)), ("int4", 14336, (8, 256)), ("int4", 12288, (4, 128)), ("fp8", 4096, (8, 128))],
)
def test_the_tiles_for_long_rows(kind, inputs, tile, dtype):
    fused = pytest.importorskip("radixlm_kernels.linear.fused_quantized")
    matrix = random_matrix(kind, 22, inputs, 128, False)
    assert fused._vector_tile(matrix.words.shape[1] // 4, matrix.bits) == tile
    ours, plain = fused.FusedQuantizedLinear(matrix, None, Linear), QuantizedLinear(matrix, None)
    assert_same_linear(ours, plain, inputs, 22, (1, 2), dtype)
