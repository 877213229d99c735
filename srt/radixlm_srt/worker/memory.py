"""Divides the device's free memory among the weights, a step's working space and the KV pool."""

import torch

from radixlm_kernels.linear.quantized import WIDEN_FROM

from ..common.config import CPU_MEMORY_FRACTION, GPU_MEMORY_FRACTION, EngineConfig
from ..common.errors import StartupError
from ..common.messages import Limits
from ..models.adapters.spec import AdapterRoom
from ..models.blocks import block_type
from ..models.blocks.base import Conditions, Needs
from ..models.decoder import shared_needs
from ..models.specs.model import ModelSpec
from ..scheduler.speculation import MOST_DRAFTED
from .device import free_memory
from .host_sizes import check_host_memory, host_extras, staging_bytes
from .logprobs import ROWS_AT_ONCE
from .pool_sizes import MAX_KV_TOKENS, Costs, PoolSizes
from .step_sizes import StepSize, step_sizes

MIN_KV_TOKENS = 256
INDEX_LIMIT = 2**31  # Kernels index a layer's pool, and the tables, with 32 bits.

# Steps shrink until their working space takes no more of what the weights leave than this.
WORKING_SHARE = 0.3
LARGE_CARD_BYTES = 64 * 2**30  # With so much free, they shrink only if they would take it all.

CELL_BYTES = 12  # an int32 in the table of tokens, in that of slots, and in FlashInfer's of pages
WINDOW_CELL_BYTES = 4  # and in that of window slots
SORT_BYTES = 40  # for each logit, the temporaries of a sort or a softmax
SCORE_BYTES = 10  # for each logit of a known token: itself, and two copies in float32

# A GPU's allocator rounds up, which shows in the many small tensors of quantised matrices.
QUANTIZED_SLACK = 0.02


class MemoryPlanner:
    """Works from the model's spec alone, so a model that cannot fit is refused before it loads."""

    def __init__(
        self,
        config: EngineConfig,
        model: ModelSpec,
        dtype: torch.dtype,
        device: torch.device,
        gpu_attention: bool,
        adapters: AdapterRoom | None = None,
    ) -> None:
        self._config = config
        self._model = model
        self._itemsize = dtype.itemsize
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._gpu_attention = gpu_attention
        self._adapters = adapters

    def plan(self, free: int, stored_bytes: int = 0) -> Limits:
        """Size the pool for ``free`` bytes. ``stored_bytes`` is the size of the checkpoint."""
        config = self._config
        context = wanted_context(config, self._model)
        weights = self._weight_bytes(stored_bytes) + self._adapter_bytes()
        size = self._step_size(free, weights)
        working = self._working_bytes(size)
        pools = self._pool_sizes(size, context)
        if config.host_kv_tokens:
            working += staging_bytes(pools.costs)
        left = free - weights - working
        room = int(left * self._fraction())
        needed = config.kv_tokens or config.context_length or min(context, MIN_KV_TOKENS)
        state_slots = pools.state_slots(room, int(left * self._usual_fraction()), needed)
        state_bytes = pools.state_bytes(state_slots)
        fits = pools.tokens_that_fit(room - state_bytes)
        if fits < min(needed, MAX_KV_TOKENS):
            states = f"{state_slots} states {_gib(state_bytes)}, " if state_slots else ""
            raise StartupError(
                f"Too little memory on {self._device}: {_gib(free)} is free, the weights take "
                f"{_gib(weights)}, a step {_gib(working)}, {states}and a KV pool of {needed} "
                f"tokens {_gib(pools.pool_bytes(needed))}. {self._remedy(fits)}"
            )

        kv_tokens = min(config.kv_tokens or fits, fits, self._indexable(context, windowed=False))
        window_tokens = min(pools.window_tokens(kv_tokens), self._indexable(context, windowed=True))
        context = min(context, kv_tokens)
        if (size.rows + 1) * context >= INDEX_LIMIT:
            raise StartupError(
                f"{size.rows} rows of {context} tokens are too many. "
                "Lower max_running or context_length."
            )
        window = self._model.window(context)
        host_tokens = config.host_kv_tokens or 0
        costs = self._pool_sizes(size, context).costs  # A short context may have no windows.
        if host_tokens:
            on_device = weights + working + state_bytes + pools.pool_bytes(kv_tokens)
            check_host_memory(host_tokens, costs, window, self._free_on_host(free - on_device))
        return Limits(
            kv_tokens=kv_tokens,
            context_length=context,
            max_running=size.rows,
            step_tokens=size.tokens,
            vocab=self._model.vocab,
            window_tokens=window_tokens if window else 0,
            window=window,
            state_slots=state_slots,
            host_tokens=host_tokens,
            host_extras=host_extras(host_tokens, costs, window),
        )

    def _free_on_host(self, left_on_device: int) -> int:
        """One rank's share of the host's free memory."""
        if not self._on_gpu:
            return left_on_device
        return free_memory(torch.device("cpu")) // self._config.tp

    def _step_size(self, free: int, weights: int) -> StepSize:
        """The largest that leaves the pools their share, or else the smallest."""
        share = 1.0 if free >= LARGE_CARD_BYTES else WORKING_SHARE
        allowed = share * (free - weights)
        sizes = step_sizes(self._config, self._device, self._gpu_attention)
        return next((size for size in sizes if self._working_bytes(size) <= allowed), sizes[-1])

    def _pool_sizes(self, size: StepSize, context: int) -> PoolSizes:
        config = self._config
        kv_itemsize = 1 if config.kv_dtype == "fp8" else self._itemsize
        window = self._model.window(context)
        in_windows = self._model.window_values(context)
        cell_bytes = CELL_BYTES + WINDOW_CELL_BYTES if window else CELL_BYTES
        costs = Costs(
            per_position=cell_bytes * (size.rows + 1) + self._needs(size).per_position,
            per_token=(self._model.kv_values - in_windows) * kv_itemsize,
            per_window_token=in_windows * kv_itemsize,
            per_state=self._model.state_bytes(self._itemsize),
        )
        return PoolSizes(
            costs=costs,
            context=context,
            window=window,
            rows=size.rows,
            step_tokens=size.tokens,
            wanted_window_tokens=config.window_tokens,
            wanted_state_slots=config.state_slots,
            is_pool_given=config.kv_tokens is not None,
        )

    def _indexable(self, context: int, windowed: bool) -> int:
        """The most tokens in one of the pools that kernels can index."""
        caches = [kind.cache for kind in self._model.attention_kinds(context)]
        key_sizes = [cache.key_size for cache in caches if bool(cache.window) == windowed]
        return (INDEX_LIMIT - 1) // max(key_sizes, default=1) - 1

    def _needs(self, size: StepSize) -> Needs:
        """What the most demanding layer needs. Layers run in turn, and reuse the memory."""
        conditions = Conditions(
            step_tokens=max(size.tokens, size.rows),
            itemsize=self._itemsize,
            gpu_attention=self._gpu_attention,
            context_length=wanted_context(self._config, self._model),
            fp8_keys=self._config.kv_dtype == "fp8",
        )
        of_layers = []
        buffers = {}  # Each kind of layer has its own.
        for layer in set(self._model.layers):
            blocks = [block_type(spec).needs(spec, conditions) for spec in layer.blocks]
            of_layers.append(Needs.together(blocks))
            buffers[layer.mixer.cache] = of_layers[-1].buffers
        largest = Needs.largest(of_layers)._replace(buffers=sum(buffers.values()))
        return Needs.together([largest, shared_needs(self._model, conditions)])

    def _weight_bytes(self, stored_bytes: int) -> int:
        model = self._model
        parameters = model.parameters
        if model.decoder and model.decoder.tied and not self._on_gpu:
            parameters += model.vocab * model.hidden  # On a CPU the output head is a packed copy.
        expert_bytes = model.bytes_per_expert_weight(self._itemsize, self._config.quantize)
        saved = model.dense_parameters * self._bytes_saved()
        saved += model.expert_parameters * (self._itemsize - expert_bytes)
        weights = int(parameters * self._itemsize - saved)
        if model.quantization:
            weights = max(weights, stored_bytes)  # It may have left some matrices as they were.
        if not self._gpu_attention:
            return weights
        if model.quantization:
            quantized = model.dense_parameters + model.expert_parameters
            weights += int(quantized * model.quantization.padding_per_weight)
        if model.quantization or self._config.quantize:
            weights += int(weights * QUANTIZED_SLACK)
        return weights

    def _adapter_bytes(self) -> int:
        return self._adapters.weight_bytes(self._model, self._itemsize) if self._adapters else 0

    def _bytes_saved(self) -> float:
        """What quantisation saves on each weight of the layers' matrices, experts apart."""
        return self._itemsize - self._model.bytes_per_weight(self._itemsize, self._config.quantize)

    def _working_bytes(self, size: StepSize) -> int:
        needs = self._needs(size)
        activations = needs.activations
        if not self._model.decoder:
            activations *= 2  # transformers keeps more activations, some in float32.
        if self._adapters:
            activations += self._adapters.working_bytes(max(size.tokens, size.rows))
        draws = size.rows + MOST_DRAFTED if self._config.speculate else size.rows
        # A step's activations are freed before its draws begin.
        temporaries = max(activations, self._sampling_bytes(draws))
        working = size.reserve + needs.buffers + temporaries + self._logit_bytes(draws)
        if self._gpu_attention and self._bytes_saved():
            working += self._widened_bytes(size, needs, draws)
        return working

    def _widened_bytes(self, size: StepSize, needs: Needs, draws: int) -> int:
        """A large step may widen a quantised matrix first: once in the graphs and once outside."""
        if max(size.tokens, size.rows) < WIDEN_FROM:
            return 0
        head = self._model.vocab * self._model.hidden * self._itemsize
        return max(2 * needs.largest_matrix, head if draws >= WIDEN_FROM else 0)

    def _logit_bytes(self, draws: int) -> int:
        copies = 2  # a graph's, and a step's
        if self._config.tp > 1:
            copies += 2  # the ranks' shares, and those joined
        edited_copy = torch.float32.itemsize
        return self._model.vocab * draws * (copies * self._itemsize + edited_copy)

    def _sampling_bytes(self, draws: int) -> int:
        """The temporaries of the draws, or of scoring a prompt, which needs no rows."""
        sorting = min(draws, ROWS_AT_ONCE) * SORT_BYTES
        scoring = ROWS_AT_ONCE * SCORE_BYTES
        return self._model.vocab * max(sorting, scoring)

    def _fraction(self) -> float:
        """How much of the memory that is left the pool may take."""
        return 1.0 if self._config.kv_tokens else self._usual_fraction()

    def _usual_fraction(self) -> float:
        usual = GPU_MEMORY_FRACTION if self._on_gpu else CPU_MEMORY_FRACTION
        return self._config.memory_fraction or usual

    def _remedy(self, fits: int) -> str:
        if self._config.state_slots and self._model.states and fits < MIN_KV_TOKENS:
            return "Lower state_slots."
        if self._adapters and fits < MIN_KV_TOKENS:
            return (
                f"Of the weights, {_gib(self._adapter_bytes())} is room for adapters. Free some "
                "memory, or use fewer of them, or a lower max_loras or max_lora_rank."
            )
        if fits < MIN_KV_TOKENS:
            return (
                "Free some memory, or use a smaller model, a 16-bit dtype, or a lower max_running "
                "or step_tokens."
            )
        option = "kv_tokens" if self._config.kv_tokens else "context_length"
        remedy = f"Set {option} to {fits} or less."
        if self._fraction() < 1:
            remedy += " Or raise memory_fraction."
        return remedy


def wanted_context(config: EngineConfig, model: ModelSpec) -> int:
    """The context that the settings ask for. A pool that turns out smaller shortens it."""
    context = model.context_length(config.context_length)
    return min(context, config.kv_tokens or context)


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
