"""Causal attention with rotary positions, over the KV pool."""

import torch
from torch import Tensor

from radixlm_kernels.attention.interface import GATHERED_TOKENS, Variant
from radixlm_kernels.attention.plain import QUERY_BLOCK

from ...common.errors import StartupError
from ..base import Places
from ..loader import Loader
from ..specs.attention import AttentionSpec
from .base import Block, Conditions, Needs

LIVE_STATES = 8  # tensors as wide as the hidden state that a token has at once, at most
SPARE_SUMS = 8192  # tree attention's partial sums beyond two for each token, at most
GATHERED_BYTES = 5  # for each number of a gathered key: it and its value in 16 bits, and one in FP8
CAPPED_SCORE_BYTES = 16  # for each score that torch soft-caps: four float32 temporaries


class AttentionBlock(Block[AttentionSpec]):
    """Projects to heads, stores their keys and values, attends, and projects back."""

    def __init__(self, spec: AttentionSpec, loader: Loader, prefix: str) -> None:
        assert spec.rope is not None
        self.norm = loader.norm(f"{prefix}.input_layernorm")
        self.qkv = loader.linear(prefix, *spec.qkv)
        self.head_norms = None
        if spec.head_norms:
            query_norm = loader.vector(f"{prefix}.self_attn.q_norm.weight", spec.head_size)
            key_norm = loader.vector(f"{prefix}.self_attn.k_norm.weight", spec.head_size)
            self.head_norms = torch.stack([query_norm, key_norm])
        self.out = loader.linear(prefix, spec.out)
        self.linears = (self.qkv, self.out)
        self._rotations = loader.rotations(spec.rope, spec.head_size)
        self._variant = Variant(spec.window_within(loader.context_length), spec.softcap)
        self._rope_store = loader.kernels.rope_store

    def add_to(self, residual: Tensor, places: Places, cache: Tensor) -> None:
        keys, values = cache
        qkv = self.qkv.normed(residual, self.norm)
        # One kernel rotates the queries and keys, and writes the keys and values to the pool.
        queries = self._rope_store(
            qkv,
            places.positions,
            places.slots,
            self._rotations,
            self.head_norms,
            self.norm.eps,
            keys,
            values,
        )
        attended = residual.new_empty(queries.shape)
        places.attention(queries, keys, values, attended, self._variant)
        self.out.add_to(residual, attended.flatten(1))

    @staticmethod
    def needs(spec: AttentionSpec, conditions: Conditions) -> Needs:
        tokens, itemsize, gpu_attention = conditions
        per_position = spec.head_size * torch.float32.itemsize  # RoPE's table
        buffers = 0
        if gpu_attention:
            # FlashInfer reads long prompts' keys and values from a copy.
            gathered = GATHERED_BYTES * GATHERED_TOKENS * spec.cache.key_size
            buffers = gathered + _partial_sums(spec, tokens) * torch.float32.itemsize
        else:
            per_position += tokens * (itemsize + 1)  # torch's masks, as numbers and as booleans
            if spec.softcap:
                per_position += CAPPED_SCORE_BYTES * spec.heads * QUERY_BLOCK
        qkv_outputs = sum(matrix.outputs for matrix in spec.qkv)
        return Needs(
            activations=tokens * LIVE_STATES * spec.hidden * itemsize,
            largest_matrix=qkv_outputs * spec.hidden * itemsize,
            buffers=buffers,
            per_position=per_position,
        )


def _partial_sums(spec: AttentionSpec, step_tokens: int) -> int:
    """The most numbers in tree attention's partial results, which it indexes with 32 bits."""
    head_numbers = spec.head_size + 2  # with the largest score, and the sum of the weights
    numbers = (2 * step_tokens + SPARE_SUMS) * spec.heads * head_numbers
    if numbers >= 2**31:
        raise StartupError(
            f"A step of {step_tokens} tokens is too large for this model's heads. "
            "Lower step_tokens."
        )
    return numbers
