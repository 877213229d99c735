"""Helpers for the kernels' tests. Without a GPU, Triton's interpreter runs those in float32."""

import pytest
import torch

from radixlm_kernels.linear.plain import Norm

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
DTYPES = [
    torch.float32,
    pytest.param(torch.bfloat16, marks=pytest.mark.gpu),
    pytest.param(torch.float16, marks=pytest.mark.gpu),
]
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def settle():
    """Wait for all writes. A kernel that starts early reads weights and gains before it waits."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def settled_norm(gains):
    settle()
    return Norm(gains, 1e-5)


def assert_close(actual, wanted):
    tolerance = TOLERANCES[actual.dtype]
    torch.testing.assert_close(actual.float(), wanted.float(), atol=tolerance, rtol=tolerance)


def assert_repeats_in_a_graph(call, first):
    """There each launch starts while the one before still runs, and both use the same partials."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        repeats = [call() for _ in range(10)]
    graph.replay()
    torch.testing.assert_close(repeats, [first] * 10, atol=0, rtol=0)


def assert_same_linear(ours, plain, inputs, outputs, token_counts, dtype):
    """Compare each method of two linear layers, of which ``plain`` works in float32."""
    norm = settled_norm(randn(inputs, dtype=dtype))
    for tokens in token_counts:
        x = randn(tokens, inputs, dtype=dtype)
        residual = randn(tokens + 1, outputs, dtype=dtype)  # Its last row must stay as it is.
        assert_close(ours.normed(x, norm), plain.normed(x.float(), norm))
        assert_close(ours.gated(x, norm) / 2, plain.gated(x.float(), norm) / 2)
        if outputs < 100:  # The interpreter is slow, and these two share their kernels with others.
            assert_close(ours(x), plain(x.float()))
            by_gelu = plain.gated(x.float(), norm, gelu=True)
            assert_close(ours.gated(x, norm, gelu=True) / 2, by_gelu / 2)

        wanted = residual.to(torch.float32, copy=True)
        ours.add_to(residual[:tokens], x)
        plain.add_to(wanted[:tokens], x.float())
        assert_close(residual, wanted)
