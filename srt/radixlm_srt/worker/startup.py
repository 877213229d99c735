"""From a configuration to a core that is ready for requests."""

import sys
import threading
from array import array
from pathlib import Path

import torch
from msgspec.structs import replace

from radixlm_kernels.batch import Heads
from radixlm_kernels.choose import choose_kernels

from ..config import EngineConfig
from ..core.loop import Core
from ..errors import StartupError
from ..grammar.compiler import Compiler
from ..grammar.vocabulary import load_vocabulary
from ..messages import Job, Ready, Start
from ..text.tokenizer import Tokenizer
from .device import choose_device, choose_dtype, device_name, free_memory
from .memory import plan_memory
from .runner import ModelRunner
from .weights import load_model

COMPILING = "Compiling FlashInfer's attention kernels. This takes a few minutes, once for each head size."


def start_core(start: Start) -> tuple[Core, ModelRunner, Ready]:
    config, shape = start.config, start.model
    vocabulary = load_vocabulary(Tokenizer(Path(start.tokenizer_folder)), shape.vocab, start.eos_ids)
    device = choose_device(config.device)
    dtype = choose_dtype(config.dtype, shape.stored_dtype, device)
    notice = threading.Timer(8, print, [COMPILING], {"file": sys.stderr})
    if not config.quiet:
        notice.start()
    try:
        kernels = choose_kernels(Heads(shape.heads, shape.kv_heads, shape.head_size), dtype, device)
    finally:
        notice.cancel()
    limits = plan_memory(config, shape, dtype, device, kernels.flashinfer, free_memory(device))
    try:
        model = load_model(shape, start.weights, kernels, dtype, device, config.quiet)
        free_memory(device)  # Returns the loader's temporaries to the driver, before the pool asks for them.
        runner = ModelRunner(model, limits)
        if kernels.flashinfer and config.cuda_graphs:
            runner.capture_graphs(config.quiet)
        if device.type == "cuda":
            _run_worst_case(runner)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"{device} ran out of memory with a KV pool of {limits.kv_tokens} tokens. Lower kv_tokens, "
            f"memory_fraction, max_running or step_tokens. ({str(error).partition('. If')[0]})"
        ) from error
    names = dict(kernels.names)
    if device.type == "cuda":
        names["decode"] = f"{len(runner.graphs)} CUDA graphs" if runner.graphs else "eager"
    dtype_name = str(dtype).removeprefix("torch.")
    ready = Ready(limits, str(device), device_name(device), dtype_name, dtype.itemsize, names, kernels.warning)
    return Core(runner, limits, config, Compiler(vocabulary)), runner, ready


def _run_worst_case(runner: ModelRunner) -> None:
    """Full steps, with every sampling path, so that no request is the first to load a kernel or find a limit."""
    limits = runner.limits
    if limits.context_length < 3:
        return
    length = min(-(-limits.step_tokens // limits.max_running) + 1, limits.context_length - 2)
    prompt = array("i", [0] * length).tobytes()
    variants = [
        Job(0, prompt, 2),
        Job(0, prompt, 2, temperature=1, top_k=2, min_p=0.1),
        Job(0, prompt, 2, temperature=1, logit_bias={0: 1}),
        Job(0, prompt, 2, temperature=1, top_p=0.5, repetition_penalty=2, logprobs=2, prompt_logprobs=2),
    ]
    core = Core(runner, limits, EngineConfig(model="", prefix_cache=False), Compiler("unused"))
    for job in variants:
        for i in range(limits.max_running if job is variants[-1] else 1):
            core.add(replace(job, id=i))
        while core.busy:
            core.step()
    vocab, zeros = runner.model.config.vocab, runner.tokens.new_zeros
    for dtype in (runner.kv.dtype, torch.float32):
        runner.model.kernels.mask(zeros(1, vocab, dtype=dtype), zeros(1), zeros(1, -(-vocab // 32)))
