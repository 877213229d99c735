"""Each kernel but attention, against its reference."""

import platform

import numpy as np
import pytest
import torch

from radixlm_kernels import reference, sampling
from radixlm_kernels.activation import gate_mul, soft_cap
from radixlm_kernels.attention.interface import Heads
from radixlm_kernels.attention.pages import gather_pages
from radixlm_kernels.draws import CELL, FIELDS, TEMPERATURE
from radixlm_kernels.linear import fused
from radixlm_kernels.linear.plain import Linear, OneDnnLinear, has_onednn
from radixlm_kernels.norm import add_normed, rms_norm
from radixlm_kernels.reference import QKV, Projected
from radixlm_kernels.rope import rope_store
from radixlm_kernels.rows import move_rows
from tensors import (  # noqa: F401
    DEVICE,
    DTYPES,
    assert_close,
    assert_same_linear,
    ints,
    randn,
    seeded,
    settled_norm,
)


def random_words(*shape):
    return np.random.default_rng(0).integers(-(2**31), 2**31, shape).astype(np.int32)


def rope_arguments(qkv, head_size, head_norms):
    """What `rope_store` takes before the pool, for three tokens."""
    positions = ints([0, 17, 5])
    slots = ints([4, 1, 8])
    rotations = randn(20, head_size)
    return qkv, positions, slots, rotations, head_norms, 1e-6


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [48, 576, 4096])
def test_rms_norm(width, dtype):
    x = randn(3, width, dtype=dtype)
    norm = settled_norm(randn(width, dtype=dtype))
    assert_close(rms_norm(x, *norm), reference.rms_norm(x, *norm))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("inputs", "outputs", "biased"),
    [(48, 70, True), (576, 38, False), (200, 272, False), (14336, 6, True)],
)
def test_fused_linear(inputs, outputs, biased, dtype):
    weight = randn(outputs, inputs, dtype=dtype) * inputs**-0.5
    bias = randn(outputs, dtype=dtype) if biased else None
    ours = fused.FusedLinear(weight, bias)
    plain = Linear(weight.float(), bias.float() if biased else None)
    assert_same_linear(ours, plain, inputs, outputs, (1, 2, 3, 9, 70), dtype)


def test_a_fused_linear_takes_no_tokens():
    assert fused.FusedLinear(randn(32, 64), None)(randn(0, 64)).shape == (0, 32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "gelu"), [(80, False), (1536, False), (2112, True)])
def test_gate_mul(width, gelu, dtype):
    gate_up = randn(3, 2 * width, dtype=dtype)
    assert_close(gate_mul(gate_up, gelu), reference.gate_mul(gate_up, gelu))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pair", [False, True])
def test_add_normed(pair, dtype):
    residual, x, other = randn(3, 3, 2816, dtype=dtype)
    weights = randn(3 if pair else 1, 2816)
    wanted = residual.clone()
    add_normed(residual, x, other if pair else None, weights, 1e-6, 0.7)
    reference.add_normed(wanted, x, other if pair else None, weights, 1e-6, 0.7)
    assert_close(residual, wanted)


@pytest.mark.parametrize("dtype", DTYPES)
def test_soft_cap(dtype):
    logits = randn(3, 4100, dtype=dtype) * 40
    wanted = 30 * (logits.float() / 30).tanh()
    soft_cap(logits, 30.0)
    assert_close(logits, wanted)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "normed", "projected"),
    [
        (Heads(9, 3, 64), False, QKV),
        (Heads(16, 8, 128), True, QKV),
        (Heads(7, 1, 96), True, QKV),
        (Heads(16, 8, 256), True, Projected(norms_values=True)),
        (Heads(16, 2, 512), True, Projected(values=False, norms_values=True)),
        (Heads(8, 1, 256), True, Projected(keys=False, values=False)),
    ],
)
def test_rope_store_writes_only_its_slots(heads, normed, projected, dtype):
    all_heads = heads.query + (projected.keys + projected.values) * heads.kv
    qkv = randn(3, all_heads * heads.size, dtype=dtype)
    norms = randn(2, heads.size, dtype=dtype) if normed else None
    arguments = rope_arguments(qkv, heads.size, norms)
    pool = randn(2, 10, heads.kv, heads.size, dtype=dtype)
    wanted = pool.clone()
    queries = rope_store(*arguments, *pool, projected)
    assert queries.shape == (3, heads.query, heads.size)
    assert_close(queries, reference.rope_store(*arguments, *wanted, projected))
    assert_close(pool, wanted)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "projected", [QKV, Projected(values=False, norms_values=True), Projected(False, False)]
)
def test_rope_store_moves_the_keys_scales_to_the_queries(projected, dtype):
    all_heads = 6 + (projected.keys + projected.values) * 2
    arguments = rope_arguments(randn(3, all_heads * 64, dtype=dtype), 64, head_norms=None)
    scales = torch.tensor([[2, 0.5], [4, 8]], device=DEVICE)
    wanted = torch.zeros(2, 10, 2, 64, dtype=dtype, device=DEVICE)
    queries = reference.rope_store(*arguments, *wanted, projected)
    for function in (rope_store, reference.rope_store):
        pool = torch.zeros_like(wanted)
        scaled = function(*arguments, *pool, projected, scales)
        assert_close(scaled, queries * scales[0, [0, 0, 0, 1, 1, 1], None])
        assert_close(pool, wanted / scales[:, None, :, None])


@pytest.mark.parametrize("function", [rope_store, reference.rope_store])
def test_rope_store_turns_each_pair_by_its_own_position(function):
    qkv, _, slots, rotations, *norms = rope_arguments(randn(3, 4 * 24), 24, head_norms=None)
    positions = torch.randint(20, (3, 12), dtype=torch.int32, device=DEVICE)
    own_lines = rotations[positions.repeat(1, 2), torch.arange(24, device=DEVICE)]
    pool, wanted = torch.zeros(2, 2, 10, 1, 24, device=DEVICE)
    queries = reference.rope_store(qkv, ints([0, 1, 2]), slots, own_lines, *norms, *wanted)
    assert_close(function(qkv, positions, slots, rotations, *norms, *pool), queries)
    assert_close(pool, wanted)


@pytest.mark.gpu
def test_rope_store_saturates_in_fp8():
    qkv = randn(3, 4 * 64, dtype=torch.bfloat16) * 300
    arguments = rope_arguments(qkv, head_size=64, head_norms=None)
    pool, wanted = torch.zeros(2, 2, 10, 1, 64, dtype=torch.float8_e4m3fn, device=DEVICE)
    rope_store(*arguments, *pool)
    reference.rope_store(*arguments, *wanted)
    torch.testing.assert_close(pool.float(), wanted.float(), rtol=0.13, atol=0.01)
    assert pool.float().max() == 448


def test_gather_pages():
    table = torch.randint(9999, (3, 5000), dtype=torch.int32, device=DEVICE)
    pages = ints([-1] * 5000)
    gather_pages(table, rows=ints([2, 0]), bounds=ints([0, 4500, 4501]), pages=pages)
    assert pages.tolist() == table[2, :4500].tolist() + table[0, :1].tolist() + [-1] * 499


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("floored", [False, True])
def test_pick(floored, dtype):
    count = 24
    logits = randn(count, 9000, dtype=dtype) * 2
    logits[0, [70, 71, 8000]] = 50  # A tie goes to the lowest id.
    logits[1, 4321] = torch.nan
    logits[2] = -torch.inf
    logits[3, 8999] = torch.inf
    logits[5, 1:] = -torch.inf
    draws = random_words(count, FIELDS)
    draws[:, CELL] = np.arange(count) * 2
    draws[:, TEMPERATURE] = np.array([0, 1, 1, 0.5] * 6, np.float32).view(np.int32)
    floors = logits.amax(1).float() - 2 if floored else None
    tokens = ints([7] * 2 * count)
    wanted_tokens = tokens.clone()

    picked = sampling.pick(logits, ints(draws), floors, tokens).tolist()
    assert picked == reference.pick(logits, ints(draws), floors, wanted_tokens).tolist()
    assert picked[:4] == [70, -1, -1, -1]
    assert picked[5] == 0
    assert tokens.tolist() == wanted_tokens.tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_mask(dtype):
    logits = randn(4, 4100, dtype=dtype)
    bits = ints(random_words(2, 129))
    wanted = logits.clone()
    sampling.mask(logits, ints([3, 1]), bits)
    reference.mask(wanted, ints([3, 1]), bits)
    assert torch.equal(logits, wanted)
    assert logits[[0, 2]].isfinite().all()
    first_word = bits[0, 0].item()
    allowed = [bool(first_word >> bit & 1) for bit in range(32)]
    assert logits[3, :32].isfinite().tolist() == allowed


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is used on x86 only")
def test_onednn_linear():
    assert has_onednn(torch.float32), "torch's private operators have gone"
    weight = torch.randn(33, 20)
    bias = torch.randn(33)
    x = torch.randn(5, 20)
    assert_close(OneDnnLinear(weight, bias)(x), x @ weight.T + bias)


@pytest.mark.parametrize("word", [torch.int64, torch.uint8])
@pytest.mark.parametrize("to_buffer", [True, False])
def test_move_rows_touches_only_its_slots(word, to_buffer):
    widths = (3, 1500, 64)  # The second takes two blocks.
    shapes = [*((5, width) for width in widths), (2, sum(widths))]
    ours = [torch.randint(200, shape, dtype=word, device=DEVICE) for shape in shapes]
    wanted = [each.clone() for each in ours]
    slots = torch.tensor([4, 1], device=DEVICE)
    move_rows(ours[:-1], slots, ours[-1], to_buffer)
    reference.move_rows(wanted[:-1], slots, wanted[-1], to_buffer)
    assert all(map(torch.equal, ours, wanted))
    assert torch.equal(torch.cat(ours[:-1], 1)[slots], ours[-1])
