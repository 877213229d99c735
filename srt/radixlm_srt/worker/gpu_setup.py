"""Puts a runner on a GPU's fast path: compiles the kernels, and captures the graphs."""

import os
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch

from radixlm_kernels.choose import AMPERE
from radixlm_kernels.linear.streamed_plan import MOST_TOKENS, PLAIN_PAIR_SIZES

from ..common.config import EngineConfig
from ..models.specs.base import LayerKind
from .attentions import Attentions, heads_of
from .device import free_memory
from .inputs import NO_RUNS
from .runner import COMPILED_SIZES, ModelRunner, widest_step
from .tables import TokenInputs

if TYPE_CHECKING:
    from radixlm_kernels.attention.gpu import GpuAttention

COMPILER_THREADS = 8
BUILD_NICENESS = 10  # FlashInfer's compilers give way to the start, and then to the steps.
# cuBLAS keeps memory on the device for every thread that has used it, and the plan allows for one.
FREE_BYTES_PER_THREAD = 2**30
# Steps of these sizes launch the other tiles of the dense products, and of the experts.
MORE_SIZES = (48, 80, 112, *range(144, 257, 16), *PLAIN_PAIR_SIZES)
EXPERT_SIZES = (8, 512, 1024, 2048)
HEAD_ROWS = MOST_TOKENS  # More would launch no other tile of the output head, and take much memory.
NOTICE_SECONDS = 5
CACHED_BUILD_SECONDS = 2  # A build that takes longer yet is compiling, and is not waited for.
COMPILING_KERNELS = "Compiling kernels, which takes some seconds at a model's first start."
COMPILING_FLASHINFER = (
    "Compiling FlashInfer's attention, which takes a minute or two once for each head size."
)
MEANWHILE = "tree attention, and FlashInfer for long prompts once it has compiled"
HAS_COMPILED = "FlashInfer has compiled, and now takes long prompts."
SLOWER = "Long prompts take Triton's attention in its place, which is slower at them."


class KernelReport(NamedTuple):
    """What the start-up block says of the kernels."""

    names: dict[str, str]  # by task
    warning: str | None


class GpuSetup:
    """Starts FlashInfer's build at once, so make it before the weights load.

    Triton serves until that build ends. Graphs hold tree attention either way, so only eager steps
    change.
    """

    def __init__(
        self,
        config: EngineConfig,
        kinds: Sequence[LayerKind],
        dtype: torch.dtype,
        device: torch.device,
        plain: bool,
    ) -> None:
        """``plain`` says that no layer has a cap, or a window within the main pool."""
        from radixlm_kernels.attention.gpu import FlashInferBuild  # It needs Triton.

        self._config = config
        self._fp8 = config.kv_dtype == "fp8"
        tree_decodes = config.tree_attention and torch.cuda.get_device_capability(device) >= AMPERE
        decode = not tree_decodes and not self._fp8
        self._flashinfer_decodes = decode
        # Graphs cannot change their decoding kernel later, and ranks must report the same kernels.
        self._must_wait = decode or config.tp > 1 or not config.background_compile
        self._by_kind: dict[LayerKind, GpuAttention] = {}
        # On Linux, niceness belongs to a thread and to the programs that it starts.
        threads = ThreadPoolExecutor(COMPILER_THREADS, initializer=partial(os.nice, BUILD_NICENESS))
        self._builds = {
            kind: FlashInferBuild(
                heads_of(kind), dtype, device, plain, decode, threads, kind.cache.window
            )
            for kind in dict.fromkeys(kinds)
        }
        threads.shutdown(wait=False)

    def equip(self, runner: ModelRunner) -> KernelReport:
        """Give the runner the GPU's attention and, where it can have them, graphs."""
        self._by_kind = {kind: self._make_attention(runner, kind) for kind in self._builds}
        runner.attention = self._eager(runner)
        with _notice(COMPILING_KERNELS, self._config.quiet):
            self._compile_kernels(runner, runner.attention)

        if self._must_wait:
            with _notice(COMPILING_FLASHINFER, self._config.quiet):
                warning = self._add_flashinfer(runner)
            return self._report(self._capture_graphs(runner), warning)

        steps = self._capture_graphs(runner)
        if self._builds_have_ended(CACHED_BUILD_SECONDS):
            return self._report(steps, self._add_flashinfer(runner))
        runner.before_eager_step = partial(self._add_flashinfer_if_built, runner)
        return KernelReport({"attention": MEANWHILE, "steps": steps}, warning=None)

    def _eager(self, runner: ModelRunner) -> Attentions:
        return Attentions(runner.kinds, lambda kind: self._by_kind[kind].eager)

    def _capture_graphs(self, runner: ModelRunner) -> str:
        """Capture them if the model can have any, and say how steps will run."""

        def for_graph(tokens: int) -> Attentions:
            return Attentions(runner.kinds, lambda kind: self._by_kind[kind].for_graph(tokens))

        if not self._config.cuda_graphs:
            return "eager"
        if runner.recurrence and not runner.recurrence.suits_graph(NO_RUNS):
            return "eager, since the recurrent layers run in torch"
        if _waits_for_device(runner, for_graph(2)):
            return "eager, since the model's code reads values back from the device"
        mixed = all(attention.mixed_graphs for attention in self._by_kind.values())
        runner.capture_graphs(for_graph, mixed, self._config.quiet)
        return f"{len(runner.graphs)} CUDA graphs"

    def _report(self, steps: str, warning: str | None) -> KernelReport:
        names = dict.fromkeys(attention.name for attention in self._by_kind.values())
        return KernelReport({"attention": "; or ".join(names), "steps": steps}, warning)

    def _make_attention(self, runner: ModelRunner, kind: LayerKind) -> "GpuAttention":
        from radixlm_kernels.attention.gpu import GpuAttention

        widest = widest_step(runner.limits)
        window = kind.cache.window
        table = runner.tables.slots_for(window)
        return GpuAttention(heads_of(kind), runner.model.dtype, table, widest, self._fp8, window)

    def _builds_have_ended(self, within_seconds: float = 0) -> bool:
        return all(build.has_ended(within_seconds) for build in self._builds.values())

    def _add_flashinfer_if_built(self, runner: ModelRunner) -> None:
        if not self._builds_have_ended():
            return
        runner.before_eager_step = None
        warning = self._add_flashinfer(runner)
        if warning or not self._config.quiet:
            print(warning or HAS_COMPILED, file=sys.stderr)

    def _add_flashinfer(self, runner: ModelRunner) -> str | None:
        """Wait for its builds, and put them to use. Returns a warning if one cannot be had."""
        warning = None
        for kind, attention in self._by_kind.items():
            if obstacle := self._builds[kind].obstacle():
                warning = f"{obstacle}. {SLOWER}"
            else:
                attention.use_flashinfer(self._flashinfer_decodes)
        runner.attention = self._eager(runner)
        return warning

    def _compile_kernels(self, runner: ModelRunner, attention: Attentions) -> None:
        """Run an empty step of each size, on as many threads as there is memory for."""
        from radixlm_kernels.launchers import separate_launchers  # It needs Triton.

        @torch.inference_mode()
        def run(inputs: TokenInputs) -> None:
            with torch.cuda.device(runner.device):
                runner.model.logits(runner.hidden(inputs, attention)[:HEAD_ROWS])

        others = [*MORE_SIZES, *EXPERT_SIZES] if runner.model.experts else MORE_SIZES
        sizes = {*COMPILED_SIZES, *(min(tokens, runner.limits.step_tokens) for tokens in others)}
        # The largest is planned last, and its empty plan serves the others.
        steps = [runner.plan_padding(tokens, attention) for tokens in sorted(sizes)]
        count = min(free_memory(runner.device) // FREE_BYTES_PER_THREAD, COMPILER_THREADS)
        if count < 2 or self._config.tp > 1:  # Every rank must make its collectives in one order.
            for inputs in steps:
                run(inputs)
            return
        with separate_launchers(), ThreadPoolExecutor(count) as threads:
            list(threads.map(run, steps))


def _waits_for_device(runner: ModelRunner, attention: Attentions) -> bool:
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
