"""Compiles a CUDA kernel with NVRTC, which comes with torch, and launches it on torch's stream."""

import ctypes
import hashlib
import struct
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from ..arrays import ceil_div

PACKAGE = Path(__file__).parents[1]
OPTIONS = [b"--gpu-architecture=sm_90a", b"--std=c++17", b"--ptxas-options=--verbose"]
CACHED_NAME = "kernel.cubin"
JOB_ALIGNMENT = 64  # bytes, as a tensor map needs

GROUP_THREADS = 128  # A warp group multiplies as one.
COPIER_REGISTERS = 32  # of a thread
PRODUCT_REGISTERS = 32  # beside its sums
MOST_REGISTERS = 248
REGISTER_UNIT = 8

Field = bytes | Tensor | int | float | None


class Program(NamedTuple):
    """A kernel that is named as its file, and whose one argument is a `Job`.

    A block has ``groups`` warp groups that multiply, and one more that copies. That one gives up
    most of its registers, so that the others have ``registers`` or more for each thread.
    """

    path: str  # within the package
    preamble: str  # goes before the file's text
    groups: int
    registers: int
    shared_bytes: int
    widest_product: int  # in columns
    crew_blocks: int = 1  # neighbours that are launched as one cluster

    @property
    def first_registers(self) -> int:
        """What every thread starts with. The assembler wants any one product to fit in them."""
        in_all = self.groups * self.registers + COPIER_REGISTERS
        mean = ceil_div(in_all, (self.groups + 1) * REGISTER_UNIT) * REGISTER_UNIT
        return max(mean, self.widest_product // 2 + PRODUCT_REGISTERS)

    def launch(self, blocks: int, job: Iterable[Field]) -> None:
        """Start early, as `launch` describes. ``job`` has the struct's fields, in their order."""
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config = driver.CUlaunchConfig()
        config.gridDimX = blocks
        config.blockDimX = (self.groups + 1) * GROUP_THREADS
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes = self.shared_bytes
        config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        config.attrs = [early] if self.crew_blocks == 1 else [early, _clusters(self.crew_blocks)]
        config.numAttrs = len(config.attrs)

        fields = b"".join(map(_as_bytes, job))
        packed = ctypes.create_string_buffer(fields, len(fields) + JOB_ALIGNMENT)
        argument = ctypes.c_void_p(ctypes.addressof(packed))
        function = _load(self, torch.cuda.current_device())
        checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(argument), 0))

    def source(self) -> bytes:
        left = (self.groups + 1) * self.first_registers - COPIER_REGISTERS
        sizes = constants(
            CREW_BLOCKS=self.crew_blocks,
            GROUPS=self.groups,
            REGISTERS=min(left // self.groups // REGISTER_UNIT * REGISTER_UNIT, MOST_REGISTERS),
            FIRST_REGISTERS=self.first_registers,
            COPIER_REGISTERS=COPIER_REGISTERS,
            SHARED_BYTES=self.shared_bytes,
        )
        return f'{sizes}{self.preamble}#include "{self.path}"\n'.encode()


def constants(**values: int | str) -> str:
    """Lines for a preamble, which define these as macros."""
    texts = {name: int(each) if isinstance(each, int) else each for name, each in values.items()}
    return "".join(f"#define {name} {text}\n" for name, text in texts.items())


def checked(result: tuple[Any, ...]) -> Any:
    """CUDA's functions return a status, and then any value."""
    status, *values = result
    if status:
        # In words, by which a start knows that it is out of memory.
        raise RuntimeError(status.name.replace("_", " ").lower())
    return values[0] if values else None


def build(program: Program) -> tuple[bytes, str]:
    """The kernel's binary, and the compiler's report. No GPU is needed."""
    names, texts = zip(*_files().items(), strict=True)
    handle = checked(nvrtc.nvrtcCreateProgram(program.source(), b"main", len(names), texts, names))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(handle, len(OPTIONS), OPTIONS)
        report = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(handle)))
        checked(nvrtc.nvrtcGetProgramLog(handle, report))
        text = report.decode().rstrip("\0")
        if failed:
            raise RuntimeError(f"NVRTC could not compile {program.path}: {text}")
        binary = bytearray(checked(nvrtc.nvrtcGetCUBINSize(handle)))
        checked(nvrtc.nvrtcGetCUBIN(handle, binary))
        return bytes(binary), text
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def cached_binary(program: Program) -> bytes:
    """Binaries are kept in Triton's cache, under all that they are made from."""
    made_from = repr((program.source(), _files(), OPTIONS, nvrtc.nvrtcVersion()))
    folder = get_cache_manager(hashlib.sha256(made_from.encode()).hexdigest())
    path = folder.get_file(CACHED_NAME) or folder.put(build(program)[0], CACHED_NAME)
    return Path(path).read_bytes()


@cache
def _files() -> dict[bytes, bytes]:
    """Every CUDA file's text, by its path within the package."""
    paths = sorted(PACKAGE.glob("*/*.cu*"))
    return {path.relative_to(PACKAGE).as_posix().encode(): path.read_bytes() for path in paths}


@cache
def _load(program: Program, device: int) -> Any:
    """The kernel, on the device that is current."""
    module = checked(driver.cuModuleLoadData(cached_binary(program)))
    function = checked(driver.cuModuleGetFunction(module, Path(program.path).stem.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(function, limit, program.shared_bytes))
    return function


def _clusters(blocks: int) -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    sides = attribute.value.clusterDim
    sides.x = blocks
    sides.y = sides.z = 1
    return attribute


def _as_bytes(field: Field) -> bytes:
    """Nothing is padded, so a `Job` lists its widest fields first."""
    if isinstance(field, bytes):
        return field
    if isinstance(field, int):
        return struct.pack("i", field)
    if isinstance(field, float):
        return struct.pack("f", field)
    return struct.pack("Q", 0 if field is None else field.data_ptr())
