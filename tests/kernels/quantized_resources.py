"""Compiles Triton's quantised products for a GPU that is not there, and says what each kernel uses.

    python quantized_resources.py '[[86, "int4", 128, 128], [89, "rounded", 128, 512]]'

A case is a capability, a kind, a group and a count of tokens. It runs as a program of its own,
because the tests' process has Triton's interpreter switched on.
"""

import json
import re
import sys
from unittest.mock import patch

import torch
from cross_compile import TURING, compile_here
from launches import HIDDEN, blank_matrix

from radixlm_kernels import hazard
from radixlm_kernels.linear.fused_quantized import FusedQuantizedLinear
from radixlm_kernels.linear.fused_rounded import FusedRoundedLinear
from radixlm_kernels.linear.plain import Norm
from radixlm_kernels.linear.quantized import Rounding


def multiply(kind, group, tokens, dtype):
    """Without Hopper's own products, which `test_cards` compiles."""
    x = torch.zeros(tokens, HIDDEN, dtype=dtype)
    if kind != "rounded":
        layer = FusedQuantizedLinear(blank_matrix(kind, group), None, fuses=False)
        layer(x)
        return
    matrix = blank_matrix("fp8", group)._replace(rounding=Rounding(group))
    layer = FusedRoundedLinear(matrix, None, fuses=False)
    if layer._suits_torch:
        x = x.half()  # In bfloat16, whole rows would go to torch.
    layer.normed(x, Norm(x[0], 1e-5))


def compile_case(capability, kind, group, tokens, ptxas=None):
    """The facts of each kernel that one product launches. ``ptxas`` is a version to assume."""
    version = tuple(ptxas or hazard.hopper_ptxas())
    dtype = torch.float16 if capability == TURING else torch.bfloat16
    with patch.object(hazard, "hopper_ptxas", lambda: version):
        kernels = compile_here(capability, lambda: multiply(kind, group, tokens, dtype))
    return {kernel.name: facts(kernel) for kernel in kernels}


def facts(kernel):
    waits = re.findall(r"wgmma.wait_group.sync.aligned (\d+)", kernel.asm["ptx"])
    return {
        "shared": kernel.metadata.shared,
        "last_waits": [int(count) for count in waits[-2:]],
    }


if __name__ == "__main__":
    print(json.dumps([compile_case(*case) for case in json.loads(sys.argv[1])]))
