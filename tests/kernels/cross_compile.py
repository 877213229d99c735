"""Compiles the calls in `launches` for a GPU that is not there, and says what each kernel uses.

    python cross_compile.py '[86, [["attention", 32, 8, 128, 0], ["recurrence"]]]'

It runs as a program of its own, because the tests' process has Triton's interpreter switched on.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import launches
import torch
import triton
from triton.backends.compiler import GPUTarget

from radixlm_kernels import launch
from radixlm_kernels.hopper.program import GROUP_THREADS, PACKAGE, Program, build
from radixlm_kernels.launch import Card
from radixlm_kernels.linear import streamed

KIB = 1024
CARDS = {
    80: Card(8, 108, 163 * KIB),  # A100
    86: Card(8, 82, 99 * KIB),  # RTX 3090, A10
    89: Card(8, 128, 99 * KIB),  # RTX 4090, L4, L40S
    90: Card(9, 132, 227 * KIB),  # H100
    100: Card(10, 148, 227 * KIB),  # B200
    120: Card(12, 170, 99 * KIB),  # RTX 5090
}
TURING = 75  # Only the quantised products are compiled for it.
WITH_TURING = CARDS | {TURING: Card(7, 40, 64 * KIB)}  # T4


def compile_for(capability, calls):
    """For each call, the facts of each kernel that it launches on such a card."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, __file__, json.dumps([capability, calls])]
    return json.loads(subprocess.check_output(command, env=environment))


def compile_here(capability, call):
    """The kernels that ``call`` launches."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Triton keeps each device's kernels apart.
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    kernels = []
    run = triton.JITFunction.run

    def compile_only(function, *arguments, **keywords):
        kernel = run(function, *arguments, **keywords | {"warmup": True})
        check_numbers(kernel, dict(zip(function.arg_names, arguments, strict=False)) | keywords)
        kernels.append(kernel)

    def note_program(program, blocks, job):
        check_fields(program, job)
        kernels.append(program)

    launch.early_launch.cache_clear()
    with (
        patch.object(triton.JITFunction, "run", compile_only),
        patch.object(Program, "launch", note_program),
        patch.object(streamed, "tensor_map", check_box),
        patch.object(launch, "read_card", lambda device: WITH_TURING[capability]),
    ):
        call()
    return kernels


def check_numbers(kernel, arguments):
    """Unlike the interpreter, the compiler believes an annotation, whatever is passed."""
    for name, kind in kernel.src.signature.items():
        if kind in ("i32", "fp32"):
            wanted = int if kind == "i32" else int | float
            assert isinstance(arguments[name], wanted), f"{kernel.name} needs a number as {name}"


def check_fields(program, job):
    """The job must have the fields of the kernel's struct, in their order and of their sizes."""
    struct = re.search(r"struct Job {(.*?)}", (PACKAGE / program.path).read_text(), re.DOTALL)[1]
    declared = re.findall(r"(\S+) (\w+);", struct)
    assert [name for _, name in declared] == list(job._fields)
    for (kind, name), value in zip(declared, job, strict=True):
        wanted = {"TensorMap": bytes, "int": int, "float": float}.get(kind, torch.Tensor | None)
        assert isinstance(value, wanted), name


def check_box(tensor, box, swizzled, is_cached=False):
    """Stands in for the driver, and asks what it would."""
    assert len(box) == tensor.ndim and max(box) <= 256
    assert box[-1] * tensor.itemsize % 16 == 0 and tensor.stride(-1) == 1
    assert all(stride * tensor.itemsize % 16 == 0 for stride in tensor.stride()[:-1])
    return b""


def program_facts(program):
    _, report = build(program)
    # With fewer registers than it counts on, a block would wait for the rest for ever.
    assert f"Used {program.first_registers} registers" in report, report
    assert "warning" not in report and "Performance Loss" not in report, report
    return {
        "name": program.path,
        "shared": program.shared_bytes,
        "tensor_columns": 0,
        "spilled": int(re.search(r"(\d+) bytes stack frame", report)[1]),
        "registers": program.first_registers * (program.groups + 1) * GROUP_THREADS,
    }


def facts(kernel):
    if isinstance(kernel, Program):
        return program_facts(kernel)
    ptx = kernel.asm["ptx"]
    usage = inspect(kernel, triton.knobs.nvidia.cuobjdump, "--dump-resource-usage")
    wgmmas = "wgmma.mma_async" in ptx
    code = inspect(kernel, triton.knobs.nvidia.nvdisasm, "--print-code") if wgmmas else ""
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "tensor_columns": kernel.metadata.tmem_size or 0,
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "starts_early": kernel.metadata.launch_pdl,
        "awaits_inputs": "griddepcontrol.wait" in ptx,
        "copies_ahead": "cp.async.cg" in ptx,
        "wgmmas": wgmmas,
        "waits": code.count("WARPGROUP.DEPBAR"),  # One for each wgmma, if ptxas serialised them.
        "products_left_running": sorted(set(re.findall(r"wait_group.sync.aligned (\d+)", ptx))),
    }


def inspect(kernel, tool, flag):
    """What one of NVIDIA's tools says of the kernel's binary."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([tool.path, flag, file.name], text=True)


if __name__ == "__main__":
    capability, calls = json.loads(sys.argv[1])
    bound_calls = [partial(getattr(launches, name), *arguments) for name, *arguments in calls]
    by_call = [compile_here(capability, call) for call in bound_calls]
    print(json.dumps([[facts(kernel) for kernel in kernels] for kernels in by_call]))
