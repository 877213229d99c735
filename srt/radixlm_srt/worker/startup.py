"""From a configuration to a core that is ready for requests."""

import os
import sys
import threading
import warnings
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from msgspec.structs import replace

from radixlm_kernels.batch import LONG_SPAN, Attention, Heads
from radixlm_kernels.choose import choose_kernels

from ..config import EngineConfig
from ..core.loop import Core
from ..errors import StartupError
from ..grammar.compiler import Compiler
from ..grammar.vocabulary import load_vocabulary
from ..messages import Job, Ready, Start
from ..models.base import Model
from ..text.tokenizer import Tokenizer
from .device import choose_device, choose_dtype, choose_kv_dtype, device_name, free_memory
from .memory import plan_memory
from .runner import ModelRunner
from .weights import load_llama

NOTICE_SECONDS = 5
SLOWER = "Long prompts take Triton's attention in its place, which is slower at them."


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
            plain = not shape.capped and not any(0 < window < limits.context_length for window in shape.windows)
            runner, names, warning = _load_and_compile(load, heads, dtype, device, plain, config)
        else:
            runner, names, warning = load(), {"attention": "torch"}, kernels.warning
        names |= {"norm, RoPE, activation": kernels.name, "sampling": kernels.name} | runner.model.names
        if device.type == "cuda":
            _run_worst_case(runner)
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


def _load_and_compile(
    load: Callable[[], ModelRunner],
    heads: Heads,
    dtype: torch.dtype,
    device: torch.device,
    plain: bool,
    config: EngineConfig,
) -> tuple[ModelRunner, dict[str, str], str | None]:
    """FlashInfer builds while the weights load, and Triton compiles for each size of step on a thread of its own.

    Returns the runner, what it uses, and a warning if FlashInfer is missing from that.
    """
    from radixlm_kernels.gpu_attention import FlashInferBuild, GpuAttention

    @torch.inference_mode()
    def compile_step(inputs: torch.Tensor) -> None:
        with torch.cuda.device(device):
            runner.model.logits(runner.hidden(inputs, attention.eager))

    threads = ThreadPoolExecutor(8)
    # Triton's matrix instructions begin with Ampere.
    fp8 = config.kv_dtype == "fp8"
    decode = not fp8 and (not config.tree_attention or torch.cuda.get_device_capability(device)[0] < 8)
    flashinfer = FlashInferBuild(heads, dtype, device, plain, decode, threads)
    runner = load()
    attention = GpuAttention(
        heads, dtype, runner.slots, max(runner.limits.step_tokens, runner.limits.max_running, 128), fp8
    )
    with _notice("Compiling Triton kernels, which takes some seconds at a model's first start.", config.quiet):
        # The largest is planned last, and its empty plan serves the others.
        list(threads.map(compile_step, [runner.padding(tokens, attention.eager) for tokens in (1, 2, 4, 32, 128)]))
    with _notice(
        "Compiling FlashInfer's attention, which takes a minute or two once for each head size.", config.quiet
    ):
        obstacle = flashinfer.obstacle()
    threads.shutdown()
    if not obstacle:
        attention.use_flashinfer(decode)
    runner.attention = attention.eager
    steps = "eager"
    if config.cuda_graphs and _waits_for_device(runner, attention.for_graph(2)):
        steps = "eager, since the model's code reads values back from the device"
    elif config.cuda_graphs:
        runner.capture_graphs(attention.for_graph, attention.mixed_graphs, config.quiet)
        steps = f"{len(runner.graphs)} CUDA graphs"
    return runner, {"attention": attention.name, "steps": steps}, obstacle and f"{obstacle}. {SLOWER}"


def _waits_for_device(runner: ModelRunner, attention: Attention) -> bool:
    """Such code cannot be captured in a graph."""
    if runner.model.config.llama:
        return False
    inputs = runner.padding(2, attention)
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        runner.model.logits(runner.hidden(inputs, attention))
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


@contextmanager
def _notice(text: str, quiet: bool) -> Iterator[None]:
    """Says what is going on, if it takes long."""
    timer = threading.Timer(NOTICE_SECONDS, print, [text], {"file": sys.stderr})
    if not quiet:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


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
    for length in {min(length, limits.context_length - 1) for length in (2 * LONG_SPAN, limits.step_tokens)}:
        for i in range(
            max(min(limits.step_tokens, limits.kv_tokens) // length, 1)
        ):  # Long spans have their own kernels.
            core.add(Job(i, array("i", [0] * length).tobytes(), 1))
        while core.busy:
            core.step()
    vocab, zeros = runner.model.config.vocab, runner.tokens.new_zeros
    for dtype in (runner.model.dtype, torch.float32):
        runner.model.kernels.mask(zeros(1, vocab, dtype=dtype), zeros(1), zeros(1, -(-vocab // 32)))
