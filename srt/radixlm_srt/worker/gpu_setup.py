"""Puts a runner on a GPU's fast path: compiles the kernels, and captures the graphs."""

import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import torch

from radixlm_kernels.choose import AMPERE

from ..common.config import EngineConfig
from ..models.specs.base import LayerKind
from .attentions import Attentions, heads_of
from .inputs import NO_RUNS
from .runner import COMPILED_SIZES, ModelRunner
from .tables import TokenInputs

if TYPE_CHECKING:
    from radixlm_kernels.attention.gpu import GpuAttention

COMPILER_THREADS = 8
EXPERT_SIZES = (8, 256, 512, 1024, 2048)  # Steps of these sizes launch the experts' other tiles.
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
        self._threads = ThreadPoolExecutor(COMPILER_THREADS)
        self._builds = {
            kind: FlashInferBuild(
                heads_of(kind), dtype, device, plain, decode, self._threads, kind.cache.window
            )
            for kind in dict.fromkeys(kinds)
        }

    def equip(self, runner: ModelRunner) -> KernelReport:
        """Give the runner the GPU's attention and, where it can have them, graphs."""
        by_kind = {kind: self._make_attention(runner, kind) for kind in self._builds}

        def eager() -> Attentions:
            return Attentions(runner.kinds, lambda kind: by_kind[kind].eager)

        def for_graph(tokens: int) -> Attentions:
            return Attentions(runner.kinds, lambda kind: by_kind[kind].for_graph(tokens))

        quiet = self._config.quiet
        with _notice(COMPILING_TRITON, quiet):
            self._compile_triton(runner, eager())
        with _notice(COMPILING_FLASHINFER, quiet):
            warning = self._add_flashinfer(by_kind)
        self._threads.shutdown()
        runner.attention = eager()

        if not self._config.cuda_graphs:
            steps = "eager"
        elif runner.recurrence and not runner.recurrence.suits_graph(NO_RUNS):
            steps = "eager, since the recurrent layers run in torch"
        elif _waits_for_device(runner, for_graph(2)):
            steps = "eager, since the model's code reads values back from the device"
        else:
            mixed = all(attention.mixed_graphs for attention in by_kind.values())
            runner.capture_graphs(for_graph, mixed, quiet)
            steps = f"{len(runner.graphs)} CUDA graphs"
        names = dict.fromkeys(attention.name for attention in by_kind.values())
        return KernelReport({"attention": "; or ".join(names), "steps": steps}, warning)

    def _make_attention(self, runner: ModelRunner, kind: LayerKind) -> "GpuAttention":
        from radixlm_kernels.attention.gpu import GpuAttention

        widest = max(runner.limits.step_tokens, runner.limits.max_running, *COMPILED_SIZES)
        window = kind.cache.window
        table = runner.tables.slots_for(window)
        return GpuAttention(heads_of(kind), runner.model.dtype, table, widest, self._fp8, window)

    def _add_flashinfer(self, by_kind: "dict[LayerKind, GpuAttention]") -> str | None:
        """Wait for its builds, and put them to use. Returns a warning if one cannot be had."""
        warning = None
        for kind, attention in by_kind.items():
            if obstacle := self._builds[kind].obstacle():
                warning = f"{obstacle}. {SLOWER}"
            else:
                attention.use_flashinfer(self._flashinfer_decodes)
        return warning

    def _compile_triton(self, runner: ModelRunner, attention: Attentions) -> None:
        """Run an empty step of each size, each on a thread of its own."""

        @torch.inference_mode()
        def run(inputs: TokenInputs) -> None:
            with torch.cuda.device(runner.device):
                runner.model.logits(runner.hidden(inputs, attention))

        sizes = list(COMPILED_SIZES)
        if runner.model.experts:
            sizes += [tokens for tokens in EXPERT_SIZES if tokens <= runner.limits.step_tokens]
        # The largest is planned last, and its empty plan serves the others.
        steps = [runner.plan_padding(tokens, attention) for tokens in sorted(sizes)]
        if self._config.tp == 1:
            list(self._threads.map(run, steps))
            return
        for inputs in steps:  # Every rank must make its collectives in one order.
            run(inputs)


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
