"""Compiles attention's launches for a GPU that is not there, and says what each would use.

    python attention_resources.py CAPABILITY "QUERY_HEADS KV_HEADS SIZE WINDOW [fp8]" ...

It is a program of its own because the tests' process has Triton's interpreter switched on.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from radixlm_kernels.attention import tree
from radixlm_kernels.attention.interface import Heads, Variant
from radixlm_kernels.attention.prompt import PromptAttention
from radixlm_kernels.attention.tiles import prompt_tiles, tree_tiles
from radixlm_kernels.launch import HOPPER

STEP_TOKENS = 64


def compile_launches(capability, attention, heads, variant, fp8, tokens=STEP_TOKENS):
    """The kernels that one call would launch."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Triton keeps each device's kernels apart.
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    kernels = []
    run = triton.JITFunction.run

    def compile_only(*arguments, **keywords):
        kernels.append(run(*arguments, **keywords | {"warmup": True}))

    q = torch.empty(tokens, heads.query, heads.size, dtype=torch.bfloat16)
    keys = q.to(torch.float8_e4m3fn) if fp8 else q
    early = {"EARLY": capability // 10 >= HOPPER}
    with (
        patch.object(triton.JITFunction, "run", compile_only),
        patch.object(tree, "early_launch", lambda device: early),
    ):
        attention(q, keys, keys, q, variant)
    return kernels


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", file.name]
        code = subprocess.check_output(command, text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {
        "shared": kernel.metadata.shared,
        "registers": int(registers),
        "spilled": int(stack),
        "wgmmas": code.count("HGMMA"),
        "waits": code.count("WARPGROUP.DEPBAR"),  # One for each wgmma, if ptxas serialised them.
    }


def launches(capability, kind):
    query_heads, kv_heads, size, window = map(int, kind.split()[:4])
    fp8 = "fp8" in kind
    heads = Heads(query_heads, kv_heads, size)
    # As in gpt-oss and in Gemma 4.
    if size <= 128:
        variant = Variant(window, sinks=torch.zeros(heads.query))
    else:
        variant = Variant(window, scale=1.0)
    table = torch.zeros(1, 16, dtype=torch.int32)
    card = (size, fp8, capability // 10)
    tiles = tree_tiles(*card)
    attentions = [
        (tree.TreeAttention(heads, tiles, table, STEP_TOKENS, window), tiles.blocks),
        (PromptAttention(heads, prompt_tiles(*card), table), 1),
    ]
    for attention, blocks in attentions:
        for kernel in compile_launches(capability, attention, heads, variant, fp8):
            yield {"kind": kind, "name": kernel.name, "blocks": blocks, **resources(kernel)}


if __name__ == "__main__":
    _, capability, *kinds = sys.argv
    print(json.dumps([launch for kind in kinds for launch in launches(int(capability), kind)]))
