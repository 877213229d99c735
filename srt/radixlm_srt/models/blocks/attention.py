"""Causal attention with rotary positions, over the KV pool."""

import torch
from torch import Tensor

from radixlm_kernels.attention.interface import GATHERED_TOKENS, Variant
from radixlm_kernels.attention.plain import QUERY_BLOCK
from radixlm_kernels.reference import Projected

from ...common.errors import StartupError
from ..base import Places
from ..loader import Loader
from ..specs.attention import AttentionSpec
from .base import Block, Conditions, Needs

LIVE_STATES = 8  # tensors as wide as the hidden state that a token has at once, at most
SPARE_SUMS = 8192  # tree attention's partial sums beyond two for each token, at most
GATHERED_BYTES = 5  # for each number of a gathered key: it and its value in 16 bits, and one in FP8
CAPPED_SCORE_BYTES = 16  # for each score under a cap or a sink, in torch: four float32 temporaries


class AttentionBlock(Block[AttentionSpec]):
    """Projects to heads, stores their keys and values, attends, and projects back."""

    def __init__(self, spec: AttentionSpec, loader: Loader, prefix: str) -> None:
        assert spec.rope is not None
        self.norm = loader.norm(f"{prefix}.input_layernorm")
        self.qkv = loader.linear(prefix, *spec.qkv)
        own_keys = spec.shares_with is None
        self._projected = Projected(own_keys, own_keys and spec.own_values, spec.value_norm)
        self.head_norms = None
        if spec.head_norms:
            names = ["q_norm", "k_norm"] if own_keys else ["q_norm"]
            gains = [loader.gains(f"{prefix}.self_attn.{name}", spec.head_size) for name in names]
            self.head_norms = torch.stack(gains)
            if spec.head_order:
                self.head_norms = self.head_norms[:, list(spec.head_order)].contiguous()
        self.out = loader.linear(prefix, spec.out)
        self.linears = (self.qkv, self.out)
        self.gate = loader.linear(prefix, spec.gate) if spec.gated else None
        self.out_norm = None
        if spec.out_norm:
            self.out_norm = loader.out_norm(prefix, "post_attention_layernorm")

        sinks = None
        if spec.sinks:
            sinks = loader.own_part(f"{prefix}.self_attn.sinks", spec.heads).float()
        window = spec.window_within(loader.context_length)
        self._variant = Variant(window, spec.softcap, spec.scale, sinks)
        self._rotations = loader.rotations(spec.rope, spec.head_size)
        self._rope_store = loader.kernels.rope_store

        # A layer that reads another's keys and values needs that layer's scales.
        writer = prefix if own_keys else f"{prefix.rpartition('.')[0]}.{spec.shares_with}"
        self.kv_scales = loader.kv_scales(f"{writer}.self_attn", spec.kv_heads)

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
            self._projected,
            self.kv_scales,
        )
        attended = residual.new_empty(queries.shape)
        places.attention(queries, keys, values, attended, self._variant)
        if self.kv_scales is not None:
            by_kv_head = attended.view(len(attended), keys.shape[1], -1)
            by_kv_head *= self.kv_scales[1, :, None]
        if self.gate:
            attended *= self.gate.normed(residual, self.norm).sigmoid_().view_as(attended)
        if self.out_norm:
            self.out_norm.add_to(residual, self.out(attended.flatten(1)))
        else:
            self.out.add_to(residual, attended.flatten(1))

    @staticmethod
    def needs(spec: AttentionSpec, conditions: Conditions) -> Needs:
        tokens, itemsize, gpu_attention = conditions
        per_position = 0
        buffers = 0
        if gpu_attention:
            # FlashInfer reads long prompts' keys and values from a copy.
            gathered = GATHERED_BYTES * GATHERED_TOKENS * spec.cache.key_size
            buffers = gathered + _partial_sums(spec, tokens) * torch.float32.itemsize
        else:
            per_position += tokens * (itemsize + 1)  # torch's masks, as numbers and as booleans
            if spec.softcap or spec.sinks:
                per_position += CAPPED_SCORE_BYTES * spec.heads * QUERY_BLOCK
        qkv_outputs = sum(matrix.outputs for matrix in spec.qkv)
        gates = spec.gate.outputs if spec.gated else 0
        return Needs(
            activations=tokens * (LIVE_STATES * spec.hidden + gates) * itemsize,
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
