"""The Llama decoder. Mistral is the same; Qwen2 adds biases, and Qwen3 a norm over each head."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from radixlm_kernels.attention.interface import Attention, Variant
from radixlm_kernels.choose import Kernels
from radixlm_kernels.linear.plain import Linear, Norm
from radixlm_kernels.linear.quantized import Quantized

from ..checkpoint.config import LlamaConfig, ModelConfig
from .rope import rotation_table

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


class Weights(Protocol):
    def has(self, matrix: str) -> bool: ...

    def get(self, name: str, *shape: int) -> Tensor: ...

    def matrix(self, name: str, outputs: int, inputs: int, in_layer: bool) -> Tensor | Quantized: ...


class Layer:
    def __init__(self, config: ModelConfig, own: LlamaConfig, kernels: Kernels, weights: Weights, prefix: str) -> None:
        def linear(inputs: int, bias: bool, outputs: dict[str, int]) -> Linear:
            """Projections of one input run as one matrix."""
            matrices = [weights.matrix(f"{prefix}.{name}", n, inputs, in_layer=True) for name, n in outputs.items()]
            biases = [weights.get(f"{prefix}.{name}.bias", n) if bias else None for name, n in outputs.items()]
            return kernels.stacked(matrices, biases)

        hidden, inner, size = config.hidden, config.intermediate, config.head_size
        q, kv = config.heads * size, config.kv_heads * size
        self.attention_norm = Norm(weights.get(f"{prefix}.input_layernorm.weight", hidden), own.eps)
        self.qkv = linear(hidden, own.qkv_bias, {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv})
        self.head_norms = None
        if own.head_norms:
            self.head_norms = torch.stack([weights.get(f"{prefix}.self_attn.{x}_norm.weight", size) for x in "qk"])
        self.out = linear(q, own.out_bias, {"self_attn.o_proj": hidden})
        self.mlp_norm = Norm(weights.get(f"{prefix}.post_attention_layernorm.weight", hidden), own.eps)
        self.gate_up = linear(hidden, own.mlp_bias, {"mlp.gate_proj": inner, "mlp.up_proj": inner})
        self.down = linear(inner, own.mlp_bias, {"mlp.down_proj": hidden})


class Llama:
    def __init__(self, config: ModelConfig, kernels: Kernels, weights: Weights, context_length: int) -> None:
        assert config.llama is not None
        self.config, self.kernels, own, shape = config, kernels, config.llama, (config.vocab, config.hidden)
        # A tied checkpoint may store the matrix under either name, or under both.
        absent = {name for name in (EMBEDDING, HEAD) if own.tied and not weights.has(name)}
        self.embedding = weights.get(f"{HEAD if EMBEDDING in absent else EMBEDDING}.weight", *shape)
        head = self.embedding if HEAD in absent else weights.matrix(HEAD, *shape, in_layer=False)
        is_embedding = isinstance(head, Tensor) and torch.equal(head, self.embedding)
        self.head = kernels.stacked([self.embedding if is_embedding else head], [None])
        self.layers = [Layer(config, own, kernels, weights, f"model.layers.{i}") for i in range(config.layers)]
        self.norm = Norm(weights.get("model.norm.weight", config.hidden), own.eps)
        self.dtype, self.device = self.embedding.dtype, self.embedding.device
        self.rotations = rotation_table(own.rope, config.head_size, context_length, self.device)
        self.variants = [Variant(window) for window in config.windows_within(context_length)]
        linears = (linear for layer in self.layers for linear in (layer.qkv, layer.out, layer.gate_up, layer.down))
        self.names = {"linear": "; or ".join(dict.fromkeys(linear.name for linear in linears))}

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.embedding)

    def forward(self, tokens: Tensor, positions: Tensor, slots: Tensor, kv: Tensor, attention: Attention) -> Tensor:
        rope_store, rotations, eps = self.kernels.rope_store, self.rotations, self.norm.eps
        x = self.embed(tokens)
        attended = x.new_empty(len(x), self.config.heads, self.config.head_size)
        for layer, variant, (keys, values) in zip(self.layers, self.variants, kv, strict=True):
            qkv = layer.qkv.normed(x, layer.attention_norm)
            q = rope_store(qkv, positions, slots, rotations, layer.head_norms, eps, keys, values)
            attention(q, keys, values, attended, variant)
            layer.out.add_to(x, attended.flatten(1))
            layer.down.add_to(x, layer.gate_up.gated(x, layer.mlp_norm))
        return x

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        return self.head.normed(hidden, self.norm, out)
