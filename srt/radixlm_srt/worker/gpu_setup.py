"""Puts a runner on a GPU's fast path: compiles the kernels, and captures the graphs."""

import sys
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import torch

from radixlm_kernels.attention.interface import Attention, Heads
from radixlm_kernels.choose import AMPERE

from ..common.config import EngineConfig
from .runner import ModelRunner
from .tables import TokenInputs

COMPILER_THREADS = 8
COMPILED_SIZES = (1, 2, 4, 32, 128)  # Steps of these sizes launch every variant of our kernels.
NOTICE_SECONDS = 5
COMPILING_TRITON = "Compiling Triton kernels, which takes some seconds at a model's first start."
COMPILING_FLASHINFER = (
    "Compiling FlashInfer's attention, which takes a minute or two once for each head size."
)
SLOWER = "Long prompts take Triton's attention in its place, which is slower at them."


class KernelReport(NamedTuple):
    """What the start-up block says of the kernels."""

    names: dict[str, str]  # by task
    warning: str | None


class GpuSetup:
    """Starts FlashInfer's build at once, so make it before the weights load."""

    def __init__(
        self,
        config: EngineConfig,
        heads: Heads,
        dtype: torch.dtype,
        device: torch.device,
        plain: bool,
    ) -> None:
        """``plain`` says that no layer has a window or a cap."""
        from radixlm_kernels.attention.gpu import FlashInferBuild  # It needs Triton.

        self._config = config
        self._heads = heads
        self._fp8 = config.kv_dtype == "fp8"
        tree_decodes = config.tree_attention and torch.cuda.get_device_capability(device) >= AMPERE
        self._flashinfer_decodes = not tree_decodes and not self._fp8
        self._threads = ThreadPoolExecutor(COMPILER_THREADS)
        self._build = FlashInferBuild(
            heads, dtype, device, plain, self._flashinfer_decodes, self._threads
        )

    def equip(self, runner: ModelRunner) -> KernelReport:
        """Give the runner the GPU's attention and, where it can have them, graphs."""
        from radixlm_kernels.attention.gpu import GpuAttention

        config = self._config
        widest = max(runner.limits.step_tokens, runner.limits.max_running, *COMPILED_SIZES)
        table = runner.tables.slots
        attention = GpuAttention(self._heads, runner.model.dtype, table, widest, self._fp8)
        with _notice(COMPILING_TRITON, config.quiet):
            self._compile_triton(runner, attention.eager)
        with _notice(COMPILING_FLASHINFER, config.quiet):
            obstacle = self._build.obstacle()
        self._threads.shutdown()
        if not obstacle:
            attention.use_flashinfer(self._flashinfer_decodes)
        runner.attention = attention.eager

        if not config.cuda_graphs:
            steps = "eager"
        elif _waits_for_device(runner, attention.for_graph(2)):
            steps = "eager, since the model's code reads values back from the device"
        else:
            runner.capture_graphs(attention.for_graph, attention.mixed_graphs, config.quiet)
            steps = f"{len(runner.graphs)} CUDA graphs"
        warning = f"{obstacle}. {SLOWER}" if obstacle else None
        return KernelReport({"attention": attention.name, "steps": steps}, warning)

    def _compile_triton(self, runner: ModelRunner, attention: Attention) -> None:
        """Run an empty step of each size, each on a thread of its own."""

        @torch.inference_mode()
        def run(inputs: TokenInputs) -> None:
            with torch.cuda.device(runner.device):
                runner.model.logits(runner.hidden(inputs, attention))

        # The largest is planned last, and its empty plan serves the others.
        steps = [runner.plan_padding(tokens, attention) for tokens in COMPILED_SIZES]
        if self._config.tp == 1:
            list(self._threads.map(run, steps))
            return
        for inputs in steps:  # Every rank must make its collectives in one order.
            run(inputs)


def _waits_for_device(runner: ModelRunner, attention: Attention) -> bool:
    """Whether the model's code reads a value back from the device, which no graph can hold."""
    if runner.model.spec.decoder:
        return False
    inputs = runner.plan_padding(2, attention)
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
    """Say what is going on, if it takes long."""
    timer = threading.Timer(NOTICE_SECONDS, print, [text], {"file": sys.stderr})
    if not quiet:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
