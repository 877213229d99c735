"""Compiles a recurrent layer's launches for a GPU that is not there, and says what each would use.

    python recurrent_resources.py CAPABILITY

It is a program of its own because the tests' process has Triton's interpreter switched on.
"""

import json
import re
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from attention_resources import resources
from triton.backends.compiler import GPUTarget

from radixlm_kernels.launch import HOPPER
from radixlm_kernels.recurrent import fused
from random_recurrent import (
    QWEN3_5_9B,
    in_place,
    random_inputs,
    random_states,
    random_weights,
    run_step,
)


def compile_launches(capability, heads=QWEN3_5_9B, dtype=torch.bfloat16):
    """The kernels that a step of a short and a long span would launch."""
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

    cpu = torch.device("cpu")
    major = capability // 10
    runs = in_place([1, 99])
    with (
        patch.object(triton.JITFunction, "run", compile_only),
        patch.object(fused, "generation", lambda device: major),
        patch.object(fused, "early_launch", lambda device: {"EARLY": major >= HOPPER}),
    ):
        run_step(
            fused.FusedRecurrence(heads, cpu, 100),
            runs,
            random_inputs(heads, 100, dtype, cpu),
            random_weights(heads, dtype, cpu),
            random_states(heads, runs, dtype, cpu),
        )
    return kernels


def facts(kernel):
    ptx = kernel.asm["ptx"]
    return {
        **resources(kernel),
        "copies_ahead": "cp.async.cg" in ptx,
        "products_left_running": sorted(set(re.findall(r"wait_group.sync.aligned (\d+)", ptx))),
    }


if __name__ == "__main__":
    print(json.dumps({kernel.name: facts(kernel) for kernel in compile_launches(int(sys.argv[1]))}))
