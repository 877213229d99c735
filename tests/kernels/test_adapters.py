"""The adapters' kernels against each token's own product, in float64."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch

from radixlm_kernels.adapters import fused
from radixlm_kernels.adapters.fused import FusedAdapters
from radixlm_kernels.adapters.interface import NO_ADAPTER, Factors
from radixlm_kernels.adapters.plain import PlainAdapters
from radixlm_kernels.reference import gate_mul

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SEATS = 3


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def random_factors(inputs, widths, rank, dtype=torch.float16):
    a = normal(SEATS, len(widths), rank, inputs, dtype=dtype) * inputs**-0.5
    b = normal(SEATS, sum(widths), rank, dtype=dtype) * rank**-0.5
    return Factors(a, b, tuple(accumulate(widths, initial=0)))


def random_seats(tokens, seed=0):
    return np.random.default_rng(seed).integers(NO_ADAPTER, SEATS, tokens, np.int32)


def exact(product, x, factors, seats):
    wanted = product.double()
    for token, seat in enumerate(seats):
        if seat == NO_ADAPTER:
            continue
        for a, (start, end) in zip(factors.a[seat], pairwise(factors.bounds), strict=True):
            shrunk = a.double() @ x[token].double()
            wanted[token, start:end] += factors.b[seat, start:end].double() @ shrunk
    return wanted


def check(kind, seats, inputs, widths, rank, dtype=torch.float16):
    torch.manual_seed(0)
    factors = random_factors(inputs, widths, rank, dtype)
    x = normal(len(seats), inputs + 8, dtype=dtype)[:, :inputs]
    product = normal(len(seats), sum(widths), dtype=dtype)
    wanted = exact(product, x, factors, seats)
    batch = kind(SEATS, len(seats), DEVICE)
    batch.plan(seats)
    close = 20 * torch.finfo(dtype).eps

    if len(widths) == 2:
        gelu = rank > 16
        units = batch.add_and_gate(product.clone(), x, factors, gelu).double()
        torch.testing.assert_close(units, gate_mul(wanted, gelu), atol=2 * close, rtol=close)
    batch.add(product, x, factors)
    torch.testing.assert_close(product.double(), wanted, atol=close, rtol=0)


@pytest.mark.parametrize("kind", [PlainAdapters, FusedAdapters])
@pytest.mark.parametrize(
    ("tokens", "inputs", "widths", "rank"),
    [(1, 40, [24], 8), (40, 300, [264, 20, 20], 24), (2, 2100, [260, 260], 40)],
)
def test_each_token_gets_its_own_adapter(kind, tokens, inputs, widths, rank):
    check(kind, random_seats(tokens), inputs, widths, rank)


def test_the_tiles_of_large_steps(monkeypatch):
    monkeypatch.setattr(fused, "LARGE_FROM", 40)
    check(FusedAdapters, np.repeat(np.int32([1, NO_ADAPTER]), [37, 5]), 300, [136, 136], 16)


@pytest.mark.parametrize("tokens", [1, 3, 16, 17, 68, fused.LARGE_FROM, 1500])
def test_a_plan_has_every_token_once_within_the_launch(tokens):
    batch = FusedAdapters(SEATS, 1500, DEVICE)
    batch.plan(random_seats(1500))  # Nothing of it may remain.
    tiling = fused.tiling_for(tokens)
    # A token of each seat alone in a tile, and then the seats at random.
    for seats in (np.minimum(np.arange(tokens) - 1, SEATS - 1), random_seats(tokens)):
        batch.plan(seats.astype(np.int32))
        work = batch._work.cpu().numpy()
        seen = []
        for seat, first, length in work[: 3 * batch._most_tiles(tokens, tiling)].reshape(-1, 3):
            members = work[first : first + length]
            assert length <= tiling.tokens and (seats[members] == seat).all()
            seen += members.tolist()
        assert sorted(seen) == list(range(tokens))


def test_a_nan_stays_in_its_token():
    factors = random_factors(40, [24], 8)
    x = normal(3, 40)
    x[1] = torch.nan
    product = normal(3, 24)
    batch = FusedAdapters(SEATS, 3, DEVICE)
    batch.plan(np.zeros(3, np.int32))
    batch.add(product, x, factors)
    assert product.isnan().any(1).tolist() == [False, True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("tokens", [1, 2, 200, 1500])
@pytest.mark.parametrize("rank", [8, 16, 256])
def test_a_real_models_sizes(tokens, rank, dtype):
    for inputs, widths in [(4096, [4096, 1024, 1024]), (4096, [14336, 14336]), (14336, [4096])]:
        check(FusedAdapters, random_seats(tokens), inputs, widths, rank, dtype)


@pytest.mark.gpu
def test_one_graph_serves_any_mix():
    factors = random_factors(4096, [4096, 1024, 1024], 16)
    x = normal(64, 4096)
    product = normal(64, 6144)
    batch = FusedAdapters(SEATS, 64, DEVICE)
    batch.plan(np.full(64, NO_ADAPTER, np.int32))
    batch.add(product, x, factors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        batch.add(product, x, factors)
    for seed in range(4):
        seats = random_seats(64, seed)
        wanted = exact(product, x, factors, seats)
        batch.plan(seats)
        graph.replay()
        torch.testing.assert_close(product.double(), wanted, atol=0.02, rtol=0)
