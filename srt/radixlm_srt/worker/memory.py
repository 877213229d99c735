"""Divides the device's free memory among weights, working space and the KV pool."""

import torch

from radixlm_kernels.attention.interface import GATHERED_TOKENS
from radixlm_kernels.attention.plain import QUERY_BLOCK

from ..checkpoint.config import ModelConfig
from ..common.config import CPU_MEMORY_FRACTION, GPU_MEMORY_FRACTION, EngineConfig
from ..common.errors import StartupError
from ..common.messages import Limits
from ..scheduler.speculation import MOST_DRAFTED
from .logprobs import ROWS_AT_ONCE

MIN_KV_TOKENS = 256
CUDA_BYTES = 2**30  # kernels that load on first use, cuBLAS's workspaces, and the allocator's slack
GRAPH_BYTES = 2**29  # the graphs' own memory, and FlashInfer's buffers


def plan_memory(
    config: EngineConfig,
    model: ModelConfig,
    dtype: torch.dtype,
    device: torch.device,
    fast: bool,
    free: int,
    stored_bytes: int = 0,
) -> Limits:
    """Runs before the weights load, so that a model that cannot fit is refused at once."""
    on_gpu = device.type == "cuda"
    context = model.context_length(config.context_length)
    context = min(context, config.kv_tokens or context)
    rows = config.max_running or (512 if fast else 64)
    step_tokens = config.step_tokens or (_full_step(device) if fast else 1024)

    # On a CPU our output head is a packed copy, even where it is tied.
    copied = model.vocab * model.hidden if model.llama and model.llama.tied and not on_gpu else 0
    saved = model.layer_parameters * (dtype.itemsize - model.bytes_per_weight(dtype.itemsize, config.quantize))
    weights = int((model.parameters + copied) * dtype.itemsize - saved)
    if model.quantization:  # It may have left some matrices as they were.
        weights = max(weights, stored_bytes)
    activations = step_tokens * (4 * model.intermediate + 8 * model.hidden) * dtype.itemsize
    activations *= 1 if model.llama else 2  # transformers keeps more of them, some in float32.
    # A widened matrix, in a graph and outside; and a copy of long prompts' keys and values.
    widened = max(4 * model.intermediate, model.vocab) * model.hidden * dtype.itemsize * bool(saved)
    gathered = 5 * GATHERED_TOKENS * model.kv_heads * model.head_size
    # Logits: a graph's, a step's and an edited or masked copy; then a sort's or a softmax's temporaries.
    draws = rows + MOST_DRAFTED * bool(config.speculate)
    logits = model.vocab * (draws * (2 * dtype.itemsize + 4) + min(draws, ROWS_AT_ONCE) * 40)
    logits += model.vocab * draws * 2 * dtype.itemsize * (config.tp > 1)  # the ranks' parts, and those joined
    parts = (2 * step_tokens + 8192) * model.heads * (model.head_size + 2) * 4  # at most, tree attention's partial sums
    scores = 16 * model.heads * QUERY_BLOCK * (model.capped and not fast)  # for a position, in torch's soft-capping
    working = activations + logits + CUDA_BYTES * on_gpu + (GRAPH_BYTES + parts + widened + gathered) * fast
    # For each position: the token, slot and page tables and RoPE's; and torch attention's masks.
    per_position = 12 * (rows + 1) + 4 * model.head_size + (0 if fast else step_tokens * (dtype.itemsize + 1))
    per_position += scores
    per_token = model.kv_values * (1 if config.kv_dtype == "fp8" else dtype.itemsize)

    usual = GPU_MEMORY_FRACTION if on_gpu else CPU_MEMORY_FRACTION
    fraction = 1.0 if config.kv_tokens else config.memory_fraction or usual
    room = int((free - weights - working) * fraction)
    # The context shrinks to the pool where the pool is the smaller.
    fits = max((room - context * per_position) // per_token, room // (per_token + per_position))
    needed = config.kv_tokens or config.context_length or min(context, MIN_KV_TOKENS)
    if fits < needed:
        remedy = "Free some memory, or use a smaller model, a 16-bit dtype, or a lower max_running or step_tokens."
        if fits >= MIN_KV_TOKENS:
            remedy = f"Set {'kv_tokens' if config.kv_tokens else 'context_length'} to {fits} or less."
            remedy += " Or raise memory_fraction." if fraction < 1 else ""
        raise StartupError(
            f"Too little memory on {device}: {_gib(free)} is free, the weights take {_gib(weights)}, a step "
            f"{_gib(working)}, and a KV pool of {needed} tokens {_gib(needed * per_token)}. {remedy}"
        )
    # Kernels index a layer's pool, and the tables, with 32 bits.
    kv_tokens = min(config.kv_tokens or fits, (2**31 - 1) // (model.kv_heads * model.head_size) - 1, 2**24)
    context = min(context, kv_tokens)
    if (rows + 1) * context >= 2**31:
        raise StartupError(f"{rows} rows of {context} tokens are too many. Lower max_running or context_length.")
    if fast and parts // 4 >= 2**31:
        raise StartupError(f"A step of {step_tokens} tokens is too large for this model's heads. Lower step_tokens.")
    return Limits(kv_tokens, context, rows, step_tokens, model.vocab)


def _full_step(device: torch.device) -> int:
    """About 8,192 tokens, such that cuBLAS's tiles of 128 by 256 keep every multiprocessor busy to the last wave."""
    wave: int = 64 * torch.cuda.get_device_properties(device).multi_processor_count
    return wave * max(round(8192 / wave), 1)


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
