"""Compiles top-p's launches for a GPU that is not there, and says what each would use.

    python nucleus_resources.py CAPABILITY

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

from radixlm_kernels.nucleus import nucleus_floors


def compile_launches(capability, vocab=128_256, dtype=torch.bfloat16):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Triton keeps each device's kernels apart.
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    kernels = {}
    run = triton.JITFunction.run

    def compile_only(*arguments, **keywords):
        kernel = run(*arguments, **keywords | {"warmup": True})
        kernels[kernel.name] = kernel

    with patch.object(triton.JITFunction, "run", compile_only):
        nucleus_floors(torch.zeros(1, vocab, dtype=dtype), torch.ones(1, 2))
    return kernels


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return {"shared": kernel.metadata.shared, "spilled": int(re.search(r"STACK:(\d+)", usage)[1])}


if __name__ == "__main__":
    launches = compile_launches(int(sys.argv[1]))
    print(json.dumps({name: resources(kernel) for name, kernel in launches.items()}))
