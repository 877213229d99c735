"""From a configuration to a core that is ready for requests."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from radixlm_kernels.attention.interface import Heads
from radixlm_kernels.choose import Kernels, choose_kernels

from ..common.errors import StartupError
from ..common.messages import Limits, Ready
from ..grammar.compiler import Compiler
from ..grammar.vocabulary import load_vocabulary
from ..models.base import Model
from ..models.llama import Llama
from ..models.sharding import ShardedLlama
from ..models.weights import open_weights
from ..scheduler.loop import StepLoop
from ..text.tokenizer import Tokenizer
from .device import choose_device, choose_dtype, choose_kv_dtype, device_name, free_memory
from .memory import plan_memory
from .parallel import Leader
from .ranks import Ranks
from .runner import ModelRunner
from .start import Start
from .warm_up import load_and_compile, run_worst_case


def start_core(start: Start, followers: Sequence[Connection] = ()) -> tuple[StepLoop, ModelRunner, Ready]:
    vocabulary = load_vocabulary(Tokenizer(Path(start.tokenizer_folder)), start.model.vocab, start.eos_ids)
    runner, ranks, ready = start_rank(start)
    leader = Leader(runner, ranks, followers) if ranks else runner
    if runner.device.type == "cuda":
        with _explaining_shortage(runner.device, ready.limits):
            run_worst_case(runner, leader)
    return StepLoop(leader, ready.limits, start.config, Compiler(vocabulary)), runner, ready


def start_rank(start: Start) -> tuple[ModelRunner, Ranks | None, Ready]:
    """What every rank does alike."""
    config = start.config
    shape, device = start.model.shard(config.tp), choose_device(config.device, start.rank, config.tp)
    ranks = Ranks(start.rank, config.tp, device, Path(start.rendezvous, "store")) if config.tp > 1 else None
    dtype = choose_dtype(config.dtype, shape.stored_dtype, device)
    heads = Heads(shape.heads, shape.kv_heads, shape.head_size)
    kernels = choose_kernels(heads, dtype, device, config.fused_linear)
    kv_dtype = choose_kv_dtype(config.kv_dtype, dtype, device)
    stored_bytes = sum(map(os.path.getsize, start.weights)) // config.tp
    free = _least_free(ranks, device) if ranks else free_memory(device)
    limits = plan_memory(config, shape, dtype, device, kernels.gpu_attention, free, stored_bytes)

    def load() -> ModelRunner:
        model = _load_model(start, ranks, kernels, limits, dtype, device)
        free_memory(device)  # Returns the loader's temporaries to the driver, before the pool asks for them.
        return ModelRunner(model, limits, kv_dtype, config.tree_attention)

    with _explaining_shortage(device, limits):
        if kernels.gpu_attention:
            plain = not shape.capped and not any(shape.windows_within(limits.context_length))
            runner, names, warning = load_and_compile(load, heads, dtype, device, plain, config)
        else:
            runner, names, warning = load(), {"attention": "torch"}, kernels.warning
    names |= {"norm, RoPE, activation": kernels.name, "sampling": kernels.name} | runner.model.names
    if ranks:
        _check_alike(ranks, "kernels", names)
    dtype_name = str(dtype).removeprefix("torch.")
    ready = Ready(
        limits, str(device), device_name(device), dtype_name, dtype.itemsize, kv_dtype.itemsize, names, warning
    )
    return runner, ranks, ready


def _load_model(
    start: Start, ranks: Ranks | None, kernels: Kernels, limits: Limits, dtype: torch.dtype, device: torch.device
) -> Model:
    config, shape = start.config, start.model
    if not shape.llama:
        from ..models.transformers_model import load_with_transformers

        return load_with_transformers(shape, start.folder, config, kernels, dtype, device)
    with open_weights(shape, start.weights, dtype, device, bool(config.quantize), config.quiet) as weights:
        if ranks:
            return ShardedLlama(shape, kernels, weights, limits.context_length, ranks)
        return Llama(shape, kernels, weights, limits.context_length)


def _least_free(ranks: Ranks, device: torch.device) -> int:
    """The ranks' pools must be of one size."""
    _check_alike(ranks, "devices", device_name(device))  # NCCL takes its own memory at this first collective.
    free: int = min(ranks.exchange(free_memory(device)))
    return free // ranks.size if device.type == "cpu" else free


def _check_alike(ranks: Ranks, what: str, own: object) -> None:
    """Ranks that differ would pad their steps differently, and their collectives would not match."""
    first, *others = ranks.exchange(own)
    for rank, other in enumerate(others, 1):
        if other != first:
            raise StartupError(f"tp needs the same {what} on all ranks. Rank 0 has {first}, and rank {rank} {other}.")


@contextmanager
def _explaining_shortage(device: torch.device, limits: Limits) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"{device} ran out of memory with a KV pool of {limits.kv_tokens} tokens. Lower kv_tokens, "
            f"memory_fraction, max_running or step_tokens. ({str(error).partition('. If')[0]})"
        ) from error
