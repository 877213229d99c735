"""Compiles the quantised products for a GPU that is not there, and says what each kernel uses.

    python quantized_resources.py '[[86, "int4", 128, 128], [89, "rounded", 128, 512]]'

A case is a capability, a kind, a group and a count of tokens. It runs as a program of its own,
because the tests' process has Triton's interpreter switched on.
"""

import json
import re
import sys
from unittest.mock import patch

import torch
import triton
from cross_compile import TURING, compile_here, inspect

from radixlm_kernels import hazard
from radixlm_kernels.arrays import ceil_div
from radixlm_kernels.linear.fused_quantized import FusedQuantizedLinear
from radixlm_kernels.linear.fused_rounded import FusedRoundedLinear
from radixlm_kernels.linear.plain import Linear, Norm
from radixlm_kernels.linear.quantized import Quantized, Rounding

LINES = 256
INPUTS = 4096


def blank_matrix(kind, group):
    bits = int(kind[-1])
    words = torch.zeros(LINES, INPUTS * bits // 32, dtype=torch.int32)
    scales = torch.ones(LINES, ceil_div(INPUTS, group))
    if kind.startswith("int"):
        return Quantized(words, scales.half(), scales.byte(), bits, group)
    if kind == "fp4":
        scales = scales.to(torch.float8_e4m3fn if group == 16 else torch.bfloat16)
        return Quantized(words, scales, None, bits, group, factors=torch.ones(LINES))
    return Quantized(words, scales, None, bits, group)


def multiply(kind, group, tokens, dtype):
    x = torch.zeros(tokens, INPUTS, dtype=dtype)
    if kind != "rounded":
        layer = FusedQuantizedLinear(blank_matrix(kind, group), None, Linear)
        layer(x)
        return
    matrix = blank_matrix("fp8", group)._replace(rounding=Rounding(group))
    layer = FusedRoundedLinear(matrix, None)
    x = x.half()  # In bfloat16, whole rows would go to torch.
    layer.normed(x, Norm(x[0], 1e-5))


def compile_case(capability, kind, group, tokens, ptxas=None):
    """The facts of each kernel that one product launches. ``ptxas`` is a version to assume."""
    version = tuple(ptxas or hazard.hopper_ptxas())
    dtype = torch.float16 if capability == TURING else torch.bfloat16
    with patch.object(hazard, "hopper_ptxas", lambda: version):
        kernels = compile_here(capability, lambda: multiply(kind, group, tokens, dtype))
    return {kernel.name: facts(kernel) for kernel in kernels}


def registers(kernel):
    usage = inspect(kernel, triton.knobs.nvidia.cuobjdump, "--dump-resource-usage")
    return int(re.search(r"REG:(\d+)", usage)[1])


def facts(kernel):
    waits = re.findall(r"wgmma.wait_group.sync.aligned (\d+)", kernel.asm["ptx"])
    return {
        "shared": kernel.metadata.shared,
        "stages": kernel.metadata.num_stages,
        "warps": kernel.metadata.num_warps,
        "last_waits": [int(count) for count in waits[-2:]],
        "registers": registers(kernel),
    }


if __name__ == "__main__":
    print(json.dumps([compile_case(*case) for case in json.loads(sys.argv[1])]))
