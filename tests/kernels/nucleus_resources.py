"""Compiles top-p's launches for a GPU that is not there, and says what each would use.

    python nucleus_resources.py CAPABILITY

It is a program of its own because the tests' process has Triton's interpreter switched on.
"""

import json
import sys
from unittest.mock import patch

import torch
import triton
from attention_resources import resources
from cross_compile import AbsentDriver

from radixlm_kernels.nucleus import nucleus_floors


def compile_launches(capability, vocab=128_256, dtype=torch.bfloat16):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    kernels = {}
    run = triton.JITFunction.run

    def compile_only(*arguments, **keywords):
        kernel = run(*arguments, **keywords | {"warmup": True})
        kernels[kernel.name] = kernel

    with patch.object(triton.JITFunction, "run", compile_only):
        nucleus_floors(torch.zeros(1, vocab, dtype=dtype), torch.ones(1, 2))
    return kernels


if __name__ == "__main__":
    launches = compile_launches(int(sys.argv[1]))
    print(json.dumps({name: resources(kernel) for name, kernel in launches.items()}))
