"""Readies a GPU: compiles the kernels, captures the graphs, and runs the largest steps once."""

import sys
import threading
import warnings
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from msgspec.structs import replace

from radixlm_kernels.attention.interface import LONG_SPAN, Attention, Heads

from ..common.config import EngineConfig
from ..common.messages import Job
from ..grammar.compiler import Compiler
from ..scheduler.loop import StepLoop
from ..scheduler.step import Runner
from .runner import Forward, ModelRunner, Sampled

NOTICE_SECONDS = 5
COMPILING_TRITON = "Compiling Triton kernels, which takes some seconds at a model's first start."
COMPILING_FLASHINFER = "Compiling FlashInfer's attention, which takes a minute or two once for each head size."
SLOWER = "Long prompts take Triton's attention in its place, which is slower at them."


def load_and_compile(
    load: Callable[[], ModelRunner],
    heads: Heads,
    dtype: torch.dtype,
    device: torch.device,
    plain: bool,
    config: EngineConfig,
) -> tuple[ModelRunner, dict[str, str], str | None]:
    """FlashInfer builds while the weights load, and Triton compiles for each size of step on a thread of its own.

    ``plain`` says that no layer has a window or a cap. Returns the runner, what it uses, and any warning.
    """
    from radixlm_kernels.attention.gpu import FlashInferBuild, GpuAttention

    @torch.inference_mode()
    def compile_step(inputs: torch.Tensor) -> None:
        with torch.cuda.device(device):
            runner.model.logits(runner.hidden(inputs, attention.eager))

    threads, fp8 = ThreadPoolExecutor(8), config.kv_dtype == "fp8"
    # Triton's matrix instructions begin with Ampere.
    decode = not fp8 and (not config.tree_attention or torch.cuda.get_device_capability(device)[0] < 8)
    flashinfer = FlashInferBuild(heads, dtype, device, plain, decode, threads)
    runner = load()
    attention = GpuAttention(
        heads, dtype, runner.slots, max(runner.limits.step_tokens, runner.limits.max_running, 128), fp8
    )
    with _notice(COMPILING_TRITON, config.quiet):
        # The largest is planned last, and its empty plan serves the others.
        empty = [runner.padding(tokens, attention.eager) for tokens in (1, 2, 4, 32, 128)]
        # Every rank must make its collectives in one order.
        list(threads.map(compile_step, empty) if config.tp == 1 else map(compile_step, empty))
    with _notice(COMPILING_FLASHINFER, config.quiet):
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


def run_worst_case(runner: ModelRunner, leader: Runner[Forward, Sampled]) -> None:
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
    core = StepLoop(leader, limits, EngineConfig(model="", prefix_cache=False), Compiler("unused"))

    def run(job: Job, count: int) -> None:
        for i in range(count):
            core.add(replace(job, id=i))
        while core.busy:
            core.step()

    for job in variants:
        run(job, limits.max_running if job is variants[-1] else 1)
    # FlashInfer has one kernel for many long spans, and another for a few very long ones.
    for length in {min(length, limits.context_length - 1) for length in (2 * LONG_SPAN, limits.step_tokens)}:
        count = max(min(limits.step_tokens, limits.kv_tokens) // length, 1)
        run(Job(0, array("i", [0] * length).tobytes(), 1), count)
    vocab, zeros = runner.model.config.vocab, runner.tokens.new_zeros
    for dtype in (runner.model.dtype, torch.float32):
        runner.model.kernels.mask(zeros(1, vocab, dtype=dtype), zeros(1), zeros(1, -(-vocab // 32)))
