"""Compiles the quantised products for a GPU that need not be here, and prints a line of JSON each.

    python quantized_resources.py CASE...

A case is CAPABILITY:SHARED_MEMORY:KIND:GROUP:TOKENS. It needs a process of its own, without
Triton's interpreter.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from radixlm_kernels import norm
from radixlm_kernels.linear import fused_quantized
from radixlm_kernels.linear.plain import Linear, Norm
from radixlm_kernels.linear.quantized import Quantized

LINES = 256
INPUTS = 4096


class AbsentDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability  # Triton keeps compiled kernels by device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def pretend(capability, room):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    early = {"EARLY": True, "launch_pdl": True} if capability >= 90 else {"EARLY": False}
    for module in (fused_quantized, norm):
        module.early_launch = lambda device: early
        module.shared_memory = lambda device: room


def empty_matrix(kind, group):
    bits = int(kind[-1])
    words = torch.zeros(LINES, INPUTS * bits // 32, dtype=torch.int32)
    scales = torch.ones(LINES, -(-INPUTS // group))
    if kind.startswith("int"):
        return Quantized(words, scales.half(), scales.byte(), bits, group)
    return Quantized(words, scales, None, bits, group)


def run(kind, group, tokens):
    layer = fused_quantized.FusedQuantizedLinear(empty_matrix(kind, group), None, Linear)
    x = torch.zeros(tokens, INPUTS, dtype=torch.bfloat16)
    layer.add_to(x.new_zeros(tokens, LINES), x)


def main(*cases):
    launch = triton.JITFunction.run

    def compile_only(function, *arguments, warmup, **keywords):
        kernel = launch(function, *arguments, warmup=True, **keywords)
        ptx = kernel.asm["ptx"]
        facts = {
            "case": case,
            "name": kernel.name,
            "shared_memory": kernel.metadata.shared,
            "stages": kernel.metadata.num_stages,
            "warps": kernel.metadata.num_warps,
            "operands_in_registers": bool(re.search(r"wgmma.mma_async[^;]*}, {", ptx)),
            "products_left_running": re.findall(r"wgmma.wait_group.sync.aligned (\d+)", ptx),
        }
        print(json.dumps(facts), flush=True)

    triton.JITFunction.run = compile_only
    for case in cases:
        capability, room, kind, group, tokens = case.split(":")
        pretend(int(capability), int(room))
        run(kind, int(group), int(tokens))


if __name__ == "__main__":
    main(*sys.argv[1:])
