"""Compiles the experts' launches for a GPU that need not be here, and prints a line of JSON each.

    python cross_compile.py CAPABILITY SHARED_MEMORY KIND TOKENS...

It needs a process of its own, without Triton's interpreter.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from radixlm_kernels import norm
from radixlm_kernels.experts import fused
from random_experts import RandomLayer, Shape


class AbsentDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def main(capability, room, kind, *token_counts):
    triton.runtime.driver.set_active(AbsentDriver(int(capability)))
    early = {"EARLY": True, "launch_pdl": True} if int(capability) >= 90 else {"EARLY": False}
    fused.early_launch = norm.early_launch = lambda device: early
    fused.shared_memory = lambda device: int(room)
    launch = triton.JITFunction.run

    def compile_only(function, *arguments, warmup, **keywords):
        kernel = launch(function, *arguments, warmup=True, **keywords)
        ptx = kernel.asm["ptx"]
        facts = {
            "name": kernel.name,
            "shared_memory": kernel.metadata.shared,
            "copies_ahead": "cp.async.cg" in ptx,
            "products_left_running": re.findall(r"wgmma.wait_group.sync.aligned (\d+)", ptx),
        }
        print(json.dumps(facts))

    triton.JITFunction.run = compile_only
    shape = Shape(kind, count=8, hidden=1088, units=1088, group=32)
    parts = RandomLayer(shape, torch.bfloat16, "cpu", alike=True)
    layer = parts.build(fused.FusedExperts)
    for tokens in map(int, token_counts):
        layer.add_to(torch.empty(tokens, shape.hidden, dtype=torch.bfloat16), parts.norm)


if __name__ == "__main__":
    main(*sys.argv[1:])
