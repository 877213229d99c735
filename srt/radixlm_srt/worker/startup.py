"""From a configuration to a core that is ready for requests."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace

from radixlm_kernels.choose import Kernels, choose_kernels

from ..checkpoint.hub import is_pickled
from ..common.errors import StartupError
from ..common.messages import Change, Limits, Ready
from ..grammar.compiler import Compiler
from ..grammar.vocabulary import load_vocabulary
from ..models.adapters.seats import AdapterSeats
from ..models.base import Model
from ..models.decoder import Decoder
from ..models.loader import Loader
from ..models.sharding import ShardedDecoder, ShardLoader
from ..models.weights.in_place import Visit
from ..models.weights.open import open_weights
from ..scheduler.loop import StepLoop
from ..text.tokenizer import Tokenizer
from .adapters import AdapterLoader
from .attentions import heads_of
from .changes import Changes
from .device import (
    allows_rounding,
    choose_device,
    choose_dtype,
    choose_kv_dtype,
    device_name,
    free_memory,
)
from .gpu_setup import GpuSetup, KernelReport
from .image_steps import ImageSteps
from .memory import MemoryPlanner
from .parallel import Leader
from .ranks import Ranks
from .runner import ModelRunner, widest_step
from .start import Start
from .vision import Vision
from .warm_up import warm_up

# In the errors of torch, the driver and Triton, and in that of cuBLAS. Only torch's has a class.
SHORTAGE_SIGNS = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


class Core(NamedTuple):
    loop: StepLoop
    runner: ModelRunner
    ready: Ready  # what the frontend is told
    changes: Changes
    adapters: AdapterLoader | None


def start_core(start: Start, followers: Sequence[Connection] = ()) -> Core:
    """Load rank 0, and put the scheduler's loop over it."""
    tokenizer = Tokenizer(Path(start.tokenizer_folder), start.converted_tokenizer)
    vocabulary = load_vocabulary(tokenizer, start.model.vocab, start.eos_ids)
    rank = Rank(start)
    runner, ready = rank.load()
    leader = Leader(runner, rank.ranks, followers) if rank.ranks else runner
    if runner.device.type == "cuda":
        with _explaining_shortage(runner.device, ready.limits):
            warm_up(runner, leader)
    loop = StepLoop(leader, ready.limits, start.config, Compiler(vocabulary), tokenizer.token_bytes)
    changes = Changes(runner, rank.load_again, rank.ranks)
    adapters = None
    if start.adapter_room:
        adapters = AdapterLoader(start.adapter_room.seats, loop, changes, runner.model.dtype)
        for name, adapter in start.adapters.items():
            adapters.load(name, adapter)
    return Core(loop, runner, ready, changes, adapters)


class Rank:
    """The start that every rank makes alike: first its choices, and then `load`."""

    def __init__(self, start: Start) -> None:
        config = start.config
        self._start = start
        self._spec = start.model.shard(config.tp)
        self._device = choose_device(config.device, start.rank, config.tp)
        self.ranks: Ranks | None = None
        if config.tp > 1:
            rendezvous = Path(start.rendezvous, "store")
            self.ranks = Ranks(start.rank, config.tp, self._device, rendezvous)

        kinds = self._spec.attention_kinds(self._spec.positions)
        largest_heads = max(map(heads_of, kinds), key=attrgetter("size"))
        overflows = bool(self._spec.decoder and self._spec.decoder.overflows_float16)
        self._dtype = choose_dtype(config.dtype, self._spec.stored_dtype, self._device, overflows)
        may_round = allows_rounding(config.dtype, self._spec.stored_dtype)
        self._kernels: Kernels = choose_kernels(
            largest_heads, self._dtype, self._device, config.fused_linear, may_round
        )
        self._kv_dtype = choose_kv_dtype(config.kv_dtype, self._dtype, self._device)
        self._vision = Vision(start, self._dtype)
        self._limits = self._plan_memory()

    def load(self) -> tuple[ModelRunner, Ready]:
        """Load the weights, allocate the pool, and compile the kernels."""
        with _explaining_shortage(self._device, self._limits):
            if self._kernels.gpu_attention:
                runner, report = self._load_fast()
            else:
                runner = self._load_runner()
                report = KernelReport({"attention": "torch"}, self._kernels.warning)

        names = {
            **report.names,
            "norm, RoPE, activation": self._kernels.name,
            "sampling": self._kernels.name,
            **runner.model.kernel_names,
        }
        if runner.recurrence:
            names["recurrent layers"] = "Triton" if self._kernels.gpu_attention else "torch"
        if runner.adapters:
            names["adapters"] = runner.adapters.description
        self._check_alike("kernels", names)
        ready = Ready(
            limits=self._limits,
            device=str(self._device),
            device_name=device_name(self._device),
            dtype=str(self._dtype).removeprefix("torch."),
            itemsize=self._dtype.itemsize,
            kv_itemsize=self._kv_dtype.itemsize,
            kernels=names,
            warning=report.warning,
            sight=runner.images.tower.describe() if runner.images else self._vision.refusal,
        )
        return runner, ready

    def load_again(self, model: Model, change: Change, visit: Visit) -> None:
        """Load other weights as the model's were loaded, and visit each part with its new twin."""
        if isinstance(model, Decoder):
            with self._open_loader(change.files, is_update=True) as loader:
                model.load_again(loader, visit)
            if self._vision.tower:
                self._vision.tower.load_again(change.files, visit)
            return
        from ..models.bridge.model import TransformersModel
        from ..models.bridge.update import load_again

        assert isinstance(model, TransformersModel)
        load_again(model.module, change.files, change.folder, visit)

    def _plan_memory(self) -> Limits:
        config = self._start.config
        gpu_attention = self._kernels.gpu_attention
        room = self._start.adapter_room
        planner = MemoryPlanner(config, self._spec, self._dtype, self._device, gpu_attention, room)
        stored_bytes = sum(map(os.path.getsize, self._start.weights)) // config.tp
        free = self._free_memory()
        vision = self._vision
        if vision.tower:
            try:
                limits = planner.plan(free - vision.planned_bytes(), stored_bytes)
                return replace(limits, image_tokens=vision.pooled_tokens(limits.context_length))
            except StartupError:
                vision.give_up("its vision tower does not fit beside the KV pool")
        return planner.plan(free, stored_bytes)

    def _free_memory(self) -> int:
        """What the rank with the least has free, since the ranks' pools must be of one size."""
        if not self.ranks:
            return free_memory(self._device)
        # This first collective also has NCCL take its own memory before the rest is counted.
        self._check_alike("devices", device_name(self._device))
        free: int = min(self.ranks.exchange(free_memory(self._device)))
        return free // self.ranks.size if self._device.type == "cpu" else free

    def _load_fast(self) -> tuple[ModelRunner, KernelReport]:
        plain = self._spec.has_plain_attention(self._limits.context_length)
        kinds = self._spec.attention_kinds(self._limits.context_length)
        setup = GpuSetup(self._start.config, kinds, self._dtype, self._device, plain)
        runner = self._load_runner()  # FlashInfer builds meanwhile.
        return runner, setup.equip(runner)

    def _load_runner(self) -> ModelRunner:
        adapters = self._make_seats()
        model = self._load_model(adapters)
        self._vision.load(self._device)
        if not self._vision.tower:  # The frontend of a restarted core may still send images.
            self._limits = replace(self._limits, image_tokens=0)
        free_memory(self._device)  # The driver gets the loader's temporaries back for the pool.
        share = self._start.config.tree_attention
        runner = ModelRunner(model, self._limits, self._kv_dtype, share, adapters)
        if self._vision.tower:
            runner.images = ImageSteps(self._vision.tower, runner.tables)
        return runner

    def _make_seats(self) -> AdapterSeats | None:
        room = self._start.adapter_room
        if room is None:
            return None
        limits = self._limits
        batch = self._kernels.adapters(room.seats, widest_step(limits), self._device)
        return AdapterSeats(room, batch, limits.max_running, self._dtype, self._device)

    def _load_model(self, adapters: AdapterSeats | None) -> Model:
        config = self._start.config
        spec = self._start.model  # of the whole model, which the loader cuts
        kernels = self._kernels
        if not spec.decoder:
            from ..models.bridge.load import load_with_transformers  # It takes seconds to import.

            folder = self._start.folder
            files = self._start.weights if self._start.is_updated else []
            pickled = any(map(is_pickled, self._start.weights))
            return load_with_transformers(
                spec, folder, config, kernels, self._dtype, self._device, files, pickled
            )

        with self._open_loader(self._start.weights, adapters) as loader:
            return ShardedDecoder(loader) if isinstance(loader, ShardLoader) else Decoder(loader)

    @contextmanager
    def _open_loader(
        self, files: Sequence[str], adapters: AdapterSeats | None = None, is_update: bool = False
    ) -> Iterator[Loader]:
        config = self._start.config
        spec = self._start.model
        context_length = self._limits.context_length
        with open_weights(
            spec,
            files,
            self._dtype,
            self._device,
            quantize=config.quantize,
            quiet=config.quiet or is_update,
            fp8_kv=config.kv_dtype == "fp8",
            finite=is_update,
            allow_pickle=not (is_update or self._start.is_updated),
        ) as weights:
            if self.ranks:
                yield ShardLoader(
                    spec, weights, self._kernels, context_length, self.ranks, adapters
                )
            else:
                yield Loader(spec, weights, self._kernels, context_length, adapters)

    def _check_alike(self, what: str, own: object) -> None:
        """Refuse ranks that differ: they would pad steps differently, and their sums would hang."""
        if not self.ranks:
            return
        first, *others = self.ranks.exchange(own)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise StartupError(
                    f"tp needs the same {what} on all ranks. "
                    f"Rank 0 has {first}, and rank {rank} {other}."
                )


@contextmanager
def _explaining_shortage(device: torch.device, limits: Limits) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except RuntimeError as error:
        if not any(sign in str(error) for sign in SHORTAGE_SIGNS):
            raise
        first_line, *_ = str(error).splitlines()
        cause, _, _ = first_line.partition(". If")  # The rest is advice on torch's allocator.
        raise StartupError(
            f"{device} ran out of memory with a KV pool of {limits.kv_tokens} tokens. "
            f"Lower kv_tokens, memory_fraction, max_running or step_tokens. ({cause})"
        ) from error
