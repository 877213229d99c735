"""Products with a quantised matrix, against their reference."""

import pytest
import torch
from pairs import interpreter_only, widen_in_pairs
from random_matrices import OUTPUTS, random_fp8_matrix, random_integer_matrix, random_matrix

from quantizers import FLOAT4
from radixlm_kernels.linear import fused_quantized, strips
from radixlm_kernels.linear.fused_quantized import FusedQuantizedLinear
from radixlm_kernels.linear.quantized import WHOLE_ROW, Quantized, QuantizedLinear, pack
from tensors import DEVICE, DTYPES, assert_same_linear, randn, seeded, settled_norm  # noqa: F401

FLOAT32_AND_BFLOAT16 = DTYPES[:2]


def test_every_float8_is_read_exactly():
    fields = torch.arange(256).byte().view(8, 32)
    wanted = fields.view(torch.float8_e4m3fn).float()
    matrix = Quantized(pack(fields, 8), torch.ones(8, 1), zeros=None, bits=8, group=WHOLE_ROW)
    widened = QuantizedLinear(matrix, None)(torch.eye(32)).T
    is_number = ~wanted.isnan()
    assert torch.equal(widened[is_number], wanted[is_number])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("kind", "inputs", "group", "extras"),
    [
        ("int4", 2080, 64, True),
        ("int4", 256, WHOLE_ROW, False),
        ("int4", 384, 128, False),
        ("int8", 3072, 128, False),
        ("int4", 288, 96, False),
        ("int8", 160, 32, False),
        ("fp8", 592, 128, True),
        ("fp4", 1056, 16, True),
        ("fp4", 160, 16, False),
        ("fp4", 160, 32, False),
    ],
)
def test_the_fused_kernels(kind, inputs, group, extras, dtype, monkeypatch):
    monkeypatch.setattr(fused_quantized, "WIDEN_FROM", 20)
    matrix = random_matrix(kind, inputs, group, shuffled=extras)
    bias = randn(OUTPUTS, dtype=dtype) if extras else None
    ours = FusedQuantizedLinear(matrix, bias)
    plain = QuantizedLinear(matrix, bias)
    # Long lines are here to fill one token's tile. In the others the interpreter is slow at them.
    token_counts = (1,) if inputs > 1024 and DEVICE.type == "cpu" else (1, 2, 20)
    assert_same_linear(ours, plain, inputs, OUTPUTS, token_counts, dtype)


def widened_by_the_kernel(matrix):
    return FusedQuantizedLinear(matrix, None)._widened(torch.empty(0)).weight


@interpreter_only
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bits", [4, 8])
def test_integers_widened_in_pairs_are_rounded_once(bits, narrow, monkeypatch):
    widen_in_pairs(narrow, monkeypatch)
    matrix = random_integer_matrix(bits, 160, 32, shuffled=False)
    matrix = matrix._replace(scales=matrix.scales.to(narrow))
    wanted = QuantizedLinear(matrix, None)(torch.eye(160)).T.to(narrow)
    assert torch.equal(widened_by_the_kernel(matrix), wanted.float())


@interpreter_only
@pytest.mark.parametrize("in_pairs", [False, True])
def test_every_nvfp4_weight_is_widened_exactly(in_pairs, monkeypatch):
    """Each of the 16 fields meets each scale, be that negative, subnormal or the largest."""
    if in_pairs:
        widen_in_pairs(torch.bfloat16, monkeypatch)
    fields = torch.rand(256, 16).argsort(1).view(32, 128)
    scales = torch.randperm(256).byte().view(torch.float8_e4m3fn).float().nan_to_num().view(32, 8)
    float8s = scales.to(torch.float8_e4m3fn)
    matrix = Quantized(pack(fields.byte(), 4), float8s, None, 4, 16, factors=torch.ones(32))
    wanted = FLOAT4[fields] * scales.repeat_interleave(16, 1)
    assert torch.equal(widened_by_the_kernel(matrix), wanted)


@pytest.mark.parametrize("dtype", FLOAT32_AND_BFLOAT16)
@pytest.mark.parametrize(("tokens", "splits"), [(1, False), (170, False), (170, True)])
def test_gates_in_whole_strips_and_several_tiles(tokens, splits, dtype, monkeypatch):
    """The lines fill more than one tile and one round of packing, and the tokens two tiles."""
    monkeypatch.setattr(strips, "LINES_AT_ONCE", 48)
    monkeypatch.setattr(fused_quantized, "multiprocessors", lambda device: 8 if splits else 1)
    outputs = 160
    matrix = random_fp8_matrix(256, 128, outputs)
    bias = randn(outputs, dtype=dtype)
    ours = FusedQuantizedLinear(matrix, bias)
    assert_same_linear(ours, QuantizedLinear(matrix, bias), 256, outputs, [tokens], dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 32, 64, 90, 128, 700])
def test_a_real_models_sizes_repeat_exactly(tokens):
    """With the device full, a product that overran its registers would differ between runs."""
    inputs = 4096
    matrix = random_integer_matrix(4, inputs, 128, shuffled=False, outputs=28672)
    ours = FusedQuantizedLinear(matrix, None, fuses=False)  # in Triton's tiles
    x = randn(tokens, inputs, dtype=torch.bfloat16)
    norm = settled_norm(torch.ones_like(x[0]))
    first = ours.gated(x, norm)
    wanted = QuantizedLinear(matrix, None).gated(x.float(), norm)
    assert (first - wanted).norm() < 0.01 * wanted.norm()
    assert all(torch.equal(ours.gated(x, norm), first) for _ in range(20))


@pytest.mark.parametrize(
    ("tokens", "width"), [(3, 16), (33, 64), (90, 96), (97, 128), (129, 96), (193, 128)]
)
def test_tokens_take_the_narrowest_tile(tokens, width):
    layout = strips.Layout("int4", bits=4, outputs=4096, inputs=4096, group=128)
    assert fused_quantized._choose_tile(tokens, layout, torch.device("cpu")).width == width
