"""Chooses the device and the dtype, and says what the device can do."""

import platform
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from radixlm_kernels.choose import ADA, AMPERE
from radixlm_kernels.linear.plain import Linear

from ..common.errors import StartupError

TIMED_ROUNDS = 4
CALLS_IN_A_ROUND = 4


def choose_device(name: str, rank: int, ranks: int) -> torch.device:
    """Give this rank its device. Ranks take GPUs in order, or divide a CPU's threads."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        if ranks > 1:
            torch.set_num_threads(max(torch.get_num_threads() // ranks, 1))
        return torch.device("cpu")
    _, _, index = name.partition(":")
    first = int(index or 0)
    _check_gpus(name, first, ranks)
    torch.cuda.set_device(first + rank)
    return torch.device("cuda", first + rank)


def _check_gpus(name: str, first: int, ranks: int) -> None:
    count = torch.cuda.device_count()
    if first + ranks <= count:
        return
    if ranks == 1:
        wanted = f"The device {name} was"
        remedy = "the device cpu"
    else:
        wanted = f"{ranks} GPUs from cuda:{first} on were"
        remedy = "a lower tp"
    raise StartupError(
        f"{wanted} asked for, but torch {torch.__version__} sees {count} CUDA devices. "
        f"Check the driver and torch's build, or use {remedy}."
    )


def choose_dtype(
    name: str, stored: str | None, device: torch.device, overflows_float16: bool = False
) -> torch.dtype:
    """The dtype named, or for "auto" the fastest that suits the checkpoint's ``stored`` one."""
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device) >= AMPERE
        if overflows_float16:
            return torch.bfloat16 if has_bfloat16 else torch.float32
        return torch.bfloat16 if has_bfloat16 and stored != "float16" else torch.float16
    # Without these instructions bfloat16 is emulated, many times slower than float32.
    has_bfloat16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if has_bfloat16 and stored == "bfloat16" else torch.float32


def allows_rounding(name: str, stored: str | None) -> bool:
    """Whether a CPU's quantised products may be only as exact as bfloat16.

    Not where a finer dtype was named, nor where "auto" follows a checkpoint in float32.
    """
    return name == "bfloat16" or (name == "auto" and stored in ("bfloat16", "float16"))


def choose_kv_dtype(name: str, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    if name == "auto":
        return dtype
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < ADA:
        raise StartupError(
            f"kv_dtype 'fp8' needs compute capability 8.9 or more, not a {device_name(device)}."
        )
    return torch.float8_e4m3fn


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()}, {torch.get_num_threads()} threads"


def free_memory(device: torch.device) -> int:
    """The bytes that the device has free, after torch has given back what it was keeping."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(device)
        return free
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # Most machines have no such limit.
        free = min(free, _free_in_container())
    return free


def _free_in_container() -> int:
    group = Path("/sys/fs/cgroup")
    limit = int((group / "memory.max").read_text())
    usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return limit - int(usage["anon"])


def measure_device(
    linear: type[Linear], dtype: torch.dtype, device: torch.device
) -> dict[str, float]:
    """The device's physical limits: its best rates at multiplying matrices and reading memory."""
    on_gpu = device.type == "cuda"
    side = 8192 if on_gpu else 1024
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    multiply = linear(matrix, None)
    flops = 2 * side**3 / _best_seconds(lambda: multiply(matrix), device)

    wanted_bytes = 2**31 if on_gpu else 2**29  # far more than any cache holds
    data_bytes = min(wanted_bytes, free_memory(device) // 2)
    data = torch.rand(data_bytes // torch.float32.itemsize, device=device)
    bytes_per_s = data.nbytes / _best_seconds(data.sum, device)
    return {"flops": flops, "bytes_per_s": bytes_per_s}


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    rounds = []
    for _ in range(TIMED_ROUNDS):
        start = time.perf_counter()
        for _ in range(CALLS_IN_A_ROUND):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        rounds.append(time.perf_counter() - start)
    return min(rounds) / CALLS_IN_A_ROUND
