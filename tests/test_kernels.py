"""Each kernel against its reference. Without a GPU, Triton's interpreter runs them in float32."""

import random

import numpy as np
import pytest
import torch

from radixlm_kernels import linear, reference
from radixlm_kernels.batch import Batch, Heads
from radixlm_kernels.torch_attention import TorchAttention

fused = pytest.importorskip("radixlm_kernels.fused")
fused_pick = pytest.importorskip("radixlm_kernels.fused_pick")

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, *(pytest.param(dtype, marks=pytest.mark.gpu) for dtype in (torch.bfloat16, torch.float16))]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def assert_close(actual, wanted):
    tolerance = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}[actual.dtype]
    torch.testing.assert_close(actual.float(), wanted.float(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [48, 576, 4096])
def test_add_norm(width, dtype):
    x, residual, weight = randn(3, width, dtype=dtype), randn(3, width, dtype=dtype), randn(width, dtype=dtype)
    total = residual.clone()
    assert_close(fused.add_norm(x, residual, weight, 1e-5), reference.add_norm(x, total, weight, 1e-5))
    assert_close(residual, total)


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
    assert_close(linear.onednn_linear(weight, bias)(x), x @ weight.T + bias)


def random_step(rng, heads, dtype, longest):
    """Rows that share nested prefixes, over a pool whose other slots hold NaN."""
    free = rng.sample(range(12 * longest), 10 * longest)
    paths, spans = [[]], []
    for row in range(rng.randint(1, 10)):
        base = rng.choice(paths)
        path = base[: rng.choice([len(base), rng.randint(0, len(base))])][: longest - 1]
        own = rng.randint(1, longest - len(path))
        paths.append(path + [free.pop() for _ in range(own)])
        spans.append((row, len(paths[-1]) - rng.choice([1, 1, min(own, 3), own]), len(paths[-1])))
    spans.sort(key=lambda span: span[2] - span[1] > 1)
    pool = randn(2, 12 * longest, heads.kv, heads.size, dtype=dtype)
    pool[:, sorted(set(range(12 * longest)).difference(*paths))] = torch.nan
    table = ints([path + [free[0]] * (longest - len(path)) for path in paths[1:]])
    q = randn(sum(end - start for _, start, end in spans), heads.query, heads.size, dtype=dtype)
    return Batch(*np.array(spans, np.int32).T.copy()), table, q, pool


def plain_attention(batch, table, q, pool):
    outputs = []
    for queries, row, start, end in zip(q.double().split((batch.ends - batch.starts).tolist()), *batch, strict=True):
        keys, values = pool[:, table[row, :end]].double().repeat_interleave(q.shape[1] // pool.shape[2], 2)
        scores = torch.einsum("qhd,khd->hqk", queries, keys) / q.shape[2] ** 0.5
        future = torch.arange(end, device=DEVICE) > torch.arange(start, end, device=DEVICE)[:, None]
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -torch.inf).softmax(2), values))
    return torch.cat(outputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", [Heads(6, 2, 32), Heads(5, 1, 64), Heads(7, 1, 96), Heads(16, 1, 128)])
def test_torch_attention(heads, dtype):
    attention = TorchAttention(dtype, DEVICE)
    for seed in range(8):
        batch, table, q, pool = random_step(random.Random(seed), heads, dtype, longest=(40, 400)[seed % 2])
        attention.plan(batch, table)
        assert_close(attention(q, *pool), plain_attention(batch, table, q, pool))


def test_torch_attention_gathers_a_shared_prefix_once_and_keeps_a_nan_to_its_row():
    table = ints([[*range(1000), *range(1000 + 10 * row, 1010 + 10 * row)] for row in range(16)])
    batch = Batch(*np.array([range(16), [1009] * 16, [1010] * 16], np.int32))
    q, pool = randn(16, 4, 16), randn(2, 1160, 2, 16)
    attention = TorchAttention(torch.float32, DEVICE)
    attention.plan(batch, table)
    assert [len(work.slots) for work in attention.work] == [1160]
    pool[1, 1005] = torch.nan
    out = attention(q, *pool)
    assert out[0].isnan().all()
    assert_close(out[1:], plain_attention(batch, table, q, pool)[1:])


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "dtype"), [(64, torch.bfloat16), (128, torch.bfloat16), (128, torch.float16)])
@pytest.mark.parametrize("group", [1, 3, 5, 7, 16])
def test_flashinfer_attention(group, size, dtype):
    from radixlm_kernels.flashinfer_attention import FlashInferAttention, make_workspace

    heads = Heads(2 * group, 2, size)
    attention = FlashInferAttention(heads, dtype, make_workspace(heads, DEVICE), ints([0] * 20_000))
    for seed in range(6):
        batch, table, q, pool = random_step(random.Random(seed), heads, dtype, longest=(40, 1500)[seed % 2])
        attention.plan(batch, table)
        assert_close(attention(q, *pool), plain_attention(batch, table, q, pool))
