"""How many tokens and rows a step has by default. Less memory gets smaller steps."""

from typing import NamedTuple

import torch

from ..common.config import EngineConfig

MIB = 2**20
WAVE_TOKENS = 64  # for each multiprocessor, as cuBLAS works in tiles of 128 by 256


class StepSize(NamedTuple):
    tokens: int
    rows: int
    # The bytes kept for what is not counted: kernels that load on first use, the libraries'
    # workspaces, the graphs' own memory, and the allocator's slack.
    reserve: int


CPU_SIZE = StepSize(1024, 64, reserve=0)
PLAIN_GPU_SIZE = StepSize(1024, 64, reserve=1024 * MIB)  # with torch's attention
GPU_SIZES = (
    StepSize(8192, 512, reserve=1536 * MIB),
    StepSize(4096, 256, reserve=1280 * MIB),
    StepSize(2048, 128, reserve=1024 * MIB),
    StepSize(1024, 64, reserve=896 * MIB),
    StepSize(512, 32, reserve=768 * MIB),  # Steps so short never widen a quantised matrix.
    StepSize(128, 32, reserve=576 * MIB),
)


def step_sizes(config: EngineConfig, device: torch.device, gpu_attention: bool) -> list[StepSize]:
    """The sizes to choose from, the largest first. What the user chose is the same in all."""
    if not gpu_attention:
        return [_as_chosen(PLAIN_GPU_SIZE if device.type == "cuda" else CPU_SIZE, config)]
    full, *smaller = GPU_SIZES
    if not config.step_tokens:
        full = full._replace(tokens=_whole_waves(full.tokens, device))
    # Every running request must get its token in a step.
    smaller = [size._replace(tokens=max(size.tokens, config.max_running or 0)) for size in smaller]
    return [_with_own_reserve(_as_chosen(size, config)) for size in (full, *smaller)]


def _as_chosen(size: StepSize, config: EngineConfig) -> StepSize:
    rows = config.max_running or size.rows
    return size._replace(tokens=config.step_tokens or size.tokens, rows=rows)


def _with_own_reserve(size: StepSize) -> StepSize:
    """The reserve follows from the sizes alone, so a restart that names them plans the same."""
    holding = [each for each in GPU_SIZES if each.tokens >= size.tokens and each.rows >= size.rows]
    smallest = holding[-1] if holding else GPU_SIZES[0]
    return size._replace(reserve=smallest.reserve)


def _whole_waves(tokens: int, device: torch.device) -> int:
    """About so many tokens, rounded so that no multiprocessor idles in a product's last wave."""
    wave: int = WAVE_TOKENS * torch.cuda.get_device_properties(device).multi_processor_count
    return wave * max(round(tokens / wave), 1)
