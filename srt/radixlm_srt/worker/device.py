"""Chooses the device and the dtype, and says what the device can do."""

import platform
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from radixlm_kernels.linear.plain import Linear

from ..common.errors import StartupError


def choose_device(name: str, rank: int, ranks: int) -> torch.device:
    """Ranks take GPUs in order, from the one named. On a CPU they divide the threads."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        if ranks > 1:
            torch.set_num_threads(max(torch.get_num_threads() // ranks, 1))
        return torch.device("cpu")
    first, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if first + ranks > count:
        wanted = f"The device {name} was" if ranks == 1 else f"{ranks} GPUs from cuda:{first} on were"
        raise StartupError(
            f"{wanted} asked for, but torch {torch.__version__} sees {count} CUDA devices. "
            f"Check the driver and torch's build, or use {'the device cpu' if ranks == 1 else 'a lower tp'}."
        )
    torch.cuda.set_device(first + rank)
    return torch.device("cuda", first + rank)


def choose_dtype(name: str, stored: str | None, device: torch.device) -> torch.dtype:
    if name == "auto" and device.type == "cuda":
        name = "float16" if stored == "float16" or torch.cuda.get_device_capability(device)[0] < 8 else "bfloat16"
    elif name == "auto":
        # Without these instructions bfloat16 is emulated, many times slower than float32.
        fast = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        name = "bfloat16" if fast and stored == "bfloat16" else "float32"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def choose_kv_dtype(name: str, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    if name == "auto":
        return dtype
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise StartupError(f"kv_dtype 'fp8' needs compute capability 8.9 or more, not a {device_name(device)}.")
    return torch.float8_e4m3fn


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()}, {torch.get_num_threads()} threads"


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # A container's limit, where there is one.
        group = Path("/sys/fs/cgroup")
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, int((group / "memory.max").read_text()) - int(usage["anon"]))
    return free


def measure_device(linear: type[Linear], dtype: torch.dtype, device: torch.device) -> dict[str, float]:
    """The best rates seen for reading memory and for multiplying matrices: the device's physical limits."""

    def best_seconds(work: Callable[[], object]) -> float:
        def once() -> float:
            start = time.perf_counter()
            for _ in range(4):
                work()
            if device.type == "cuda":
                torch.cuda.synchronize()
            return (time.perf_counter() - start) / 4

        return min(once() for _ in range(4))

    side = 8192 if device.type == "cuda" else 1024
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    multiply = linear(matrix, None)
    flops = 2 * side**3 / best_seconds(lambda: multiply(matrix))
    data = torch.rand(min(2**31 if device.type == "cuda" else 2**29, free_memory(device) // 2) // 4, device=device)
    return {"flops": flops, "bytes_per_s": data.nbytes / best_seconds(data.sum)}
