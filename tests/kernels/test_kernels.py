"""Each kernel but attention, against its reference."""

import numpy as np
import pytest
import torch

from radixlm_kernels import reference
from radixlm_kernels.attention.interface import Heads
from radixlm_kernels.linear import plain as linear
from tensors import DEVICE, DTYPES, assert_close, assert_same_linear, ints, randn, seeded  # noqa: F401

fused = pytest.importorskip("radixlm_kernels.fused")
fused_linear = pytest.importorskip("radixlm_kernels.linear.fused")
fused_pick = pytest.importorskip("radixlm_kernels.sampling")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [48, 576, 4096])
def test_rms_norm(width, dtype):
    x, weight = randn(3, width, dtype=dtype), randn(width, dtype=dtype)
    assert_close(fused.rms_norm(x, weight, 1e-5), reference.rms_norm(x, weight, 1e-5))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("inputs", "outputs", "biased"), [(48, 70, True), (576, 38, False), (200, 272, False), (14336, 6, True)]
)
def test_fused_linear(inputs, outputs, biased, dtype, monkeypatch):
    if dtype == torch.float32:  # Its tiles would not fit a GPU's shared memory.
        monkeypatch.setattr(fused_linear, "_hopper_blocks", lambda device: 3 * (device.type == "cpu"))
    weight = randn(outputs, inputs, dtype=dtype) * inputs**-0.5
    bias = randn(outputs, dtype=dtype) if biased else None
    ours, plain = (
        fused_linear.FusedLinear(weight, bias),
        linear.Linear(weight.float(), bias.float() if biased else None),
    )
    many = inputs == 200 and DEVICE.type == "cuda"  # The interpreter would take half a minute over the largest tile.
    assert_same_linear(ours, plain, inputs, outputs, (1, 2, 3, 70, 2200 if many else 9), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [80, 1536])
def test_silu_mul(width, dtype):
    gate_up = randn(3, 2 * width, dtype=dtype)
    assert_close(fused.silu_mul(gate_up), reference.silu_mul(gate_up))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "normed"), [(Heads(9, 3, 64), False), (Heads(16, 8, 128), True), (Heads(7, 1, 96), True)]
)
def test_rope_store_writes_only_its_slots(heads, normed, dtype):
    qkv = randn(3, (heads.query + 2 * heads.kv) * heads.size, dtype=dtype)
    norms = randn(2, heads.size, dtype=dtype) if normed else None
    arguments = (qkv, ints([0, 17, 5]), ints([4, 1, 8]), randn(20, heads.size), norms, 1e-6)
    pool = randn(2, 10, heads.kv, heads.size, dtype=dtype)
    wanted = pool.clone()
    assert_close(fused.rope_store(*arguments, *pool), reference.rope_store(*arguments, *wanted))
    assert_close(pool, wanted)


@pytest.mark.gpu
def test_rope_store_saturates_in_fp8():
    qkv = randn(3, 4 * 64, dtype=torch.bfloat16) * 300
    arguments = (qkv, ints([0, 17, 5]), ints([4, 1, 8]), randn(20, 64), None, 1e-6)
    pool, wanted = torch.zeros(2, 2, 10, 1, 64, dtype=torch.float8_e4m3fn, device=DEVICE)
    fused.rope_store(*arguments, *pool), reference.rope_store(*arguments, *wanted)
    torch.testing.assert_close(pool.float(), wanted.float(), rtol=0.13, atol=0.01)
    assert pool.float().max() == 448


def test_gather_pages():
    table, pages = torch.randint(9999, (3, 5000), dtype=torch.int32, device=DEVICE), ints([-1] * 5000)
    fused.gather_pages(table, ints([2, 0]), ints([0, 4500, 4501]), pages)
    assert pages.tolist() == table[2, :4500].tolist() + table[0, :1].tolist() + [-1] * 499


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("floored", [False, True])
def test_pick(floored, dtype):
    rows, vocab = 24, 9000
    logits = randn(rows, vocab, dtype=dtype) * 2
    logits[0, [70, 71, 8000]] = 50  # A tie goes to the lowest id.
    logits[1, 4321], logits[2], logits[3, 8999] = torch.nan, -torch.inf, torch.inf
    logits[5, 1:] = -torch.inf
    draws = np.random.default_rng(0).integers(-(2**31), 2**31, (rows, 5)).astype(np.int32)
    draws[:, 0] = np.arange(rows) * 2
    draws[:, 4] = np.array([0, 1, 1, 0.5] * 6, np.float32).view(np.int32)
    floors = logits.amax(1).float() - 2 if floored else None
    tokens, wanted_tokens = ints([7] * 2 * rows), ints([7] * 2 * rows)
    picked = fused_pick.pick(logits, ints(draws), floors, tokens).tolist()
    assert picked == reference.pick(logits, ints(draws), floors, wanted_tokens).tolist()
    assert (picked[:4], picked[5]) == ([70, -1, -1, -1], 0)
    assert tokens.tolist() == wanted_tokens.tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_mask(dtype):
    logits, bits = randn(4, 4100, dtype=dtype), ints(np.random.default_rng(0).integers(-(2**31), 2**31, (2, 129)))
    wanted = logits.clone()
    fused_pick.mask(logits, ints([3, 1]), bits)
    reference.mask(wanted, ints([3, 1]), bits)
    assert torch.equal(logits, wanted) and logits[[0, 2]].isfinite().all()
    assert logits[3, :32].isfinite().tolist() == [bool(bits[0, 0].item() >> bit & 1) for bit in range(32)]


@pytest.mark.skipif(not linear.has_onednn(torch.float32), reason="needs oneDNN")
def test_onednn_linear():
    weight, bias, x = torch.randn(33, 20), torch.randn(33), torch.randn(5, 20)
    assert_close(linear.OneDnnLinear(weight, bias)(x), x @ weight.T + bias)
