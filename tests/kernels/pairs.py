"""Lets Triton's interpreter widen weights in pairs, as a GPU does for 16-bit inputs."""

import pytest
import torch
import triton.language as tl

from radixlm_kernels.linear import widening
from tensors import DEVICE

interpreter_only = pytest.mark.skipif(
    DEVICE.type == "cuda", reason="there the other tests run the real instruction"
)


def widen_in_pairs(narrow, monkeypatch):
    """The interpreter runs all of this path but its one instruction, which torch stands in for."""

    def multiply_add_pairs(*arguments):
        zeros = tl.zeros_like(arguments[0])
        words = [torch.tensor((zeros + each).handle.data) for each in arguments[:3]]
        a, b, c = (each.view(narrow).double() for each in words)
        zeros.handle.data = (a * b + c).to(narrow).view(torch.int32).numpy()
        return zeros

    paired = {torch.bfloat16: "bf16", torch.float16: "f16"}[narrow]
    monkeypatch.setattr(widening, "multiply_add_pairs", multiply_add_pairs)
    monkeypatch.setattr(widening, "paired_type", lambda *_: paired)
