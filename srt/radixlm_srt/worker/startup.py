"""From a configuration to a core that is ready for requests."""

import os
from pathlib import Path

import torch

from radixlm_kernels.batch import Heads
from radixlm_kernels.choose import choose_kernels

from ..core.loop import Core
from ..errors import StartupError
from ..grammar.compiler import Compiler
from ..grammar.vocabulary import load_vocabulary
from ..messages import Ready, Start
from ..models.base import Model
from ..text.tokenizer import Tokenizer
from .device import choose_device, choose_dtype, choose_kv_dtype, device_name, free_memory
from .memory import plan_memory
from .runner import ModelRunner
from .warm_up import load_and_compile, run_worst_case
from .weights import load_llama


def start_core(start: Start) -> tuple[Core, ModelRunner, Ready]:
    config, shape = start.config, start.model
    vocabulary = load_vocabulary(Tokenizer(Path(start.tokenizer_folder)), shape.vocab, start.eos_ids)
    device = choose_device(config.device)
    dtype = choose_dtype(config.dtype, shape.stored_dtype, device)
    heads = Heads(shape.heads, shape.kv_heads, shape.head_size)
    kernels = choose_kernels(heads, dtype, device, config.fused_linear)
    kv_dtype, stored_bytes = choose_kv_dtype(config.kv_dtype, dtype, device), sum(map(os.path.getsize, start.weights))
    limits = plan_memory(config, shape, dtype, device, kernels.gpu_attention, free_memory(device), stored_bytes)

    def load() -> ModelRunner:
        model: Model
        if shape.llama:
            model = load_llama(shape, start.weights, kernels, limits.context_length, dtype, device, config)
        else:
            from ..models.borrowed import load_borrowed

            model = load_borrowed(shape, start.folder, config, kernels, dtype, device)
        free_memory(device)  # Returns the loader's temporaries to the driver, before the pool asks for them.
        return ModelRunner(model, limits, kv_dtype, config.tree_attention)

    try:
        if kernels.gpu_attention:
            plain = not shape.capped and not any(shape.windows_within(limits.context_length))
            runner, names, warning = load_and_compile(load, heads, dtype, device, plain, config)
        else:
            runner, names, warning = load(), {"attention": "torch"}, kernels.warning
        names |= {"norm, RoPE, activation": kernels.name, "sampling": kernels.name} | runner.model.names
        if device.type == "cuda":
            run_worst_case(runner)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"{device} ran out of memory with a KV pool of {limits.kv_tokens} tokens. Lower kv_tokens, "
            f"memory_fraction, max_running or step_tokens. ({str(error).partition('. If')[0]})"
        ) from error
    dtype_name = str(dtype).removeprefix("torch.")
    ready = Ready(
        limits, str(device), device_name(device), dtype_name, dtype.itemsize, kv_dtype.itemsize, names, warning
    )
    return Core(runner, limits, config, Compiler(vocabulary)), runner, ready
