"""The Llama decoder. Mistral is the same; Qwen2 adds biases, and Qwen3 a norm over each head."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from radixlm_kernels.batch import Attention
from radixlm_kernels.choose import Kernels
from radixlm_kernels.linear import Linear, Norm

from ..model_config import ModelConfig

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Weights(Protocol):
    def has(self, name: str) -> bool: ...

    def get(self, name: str, *shape: int) -> Tensor: ...


class Layer:
    def __init__(self, config: ModelConfig, kernels: Kernels, weights: Weights, prefix: str) -> None:
        def linear(inputs: int, bias: bool, outputs: dict[str, int]) -> Linear:
            """Projections of one input run as one matrix."""

            def stack(kind: str, *shape: int) -> Tensor:
                return torch.cat([weights.get(f"{prefix}.{name}.{kind}", n, *shape) for name, n in outputs.items()])

            return kernels.linear(stack("weight", inputs), stack("bias") if bias else None)

        hidden, inner, size = config.hidden, config.intermediate, config.head_size
        q, kv = config.heads * size, config.kv_heads * size
        self.attention_norm = Norm(weights.get(f"{prefix}.input_layernorm.weight", hidden), config.eps)
        self.qkv = linear(
            hidden, config.qkv_bias, {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        )
        self.head_norms = None
        if config.head_norms:
            self.head_norms = torch.stack([weights.get(f"{prefix}.self_attn.{x}_norm.weight", size) for x in "qk"])
        self.out = linear(q, config.out_bias, {"self_attn.o_proj": hidden})
        self.mlp_norm = Norm(weights.get(f"{prefix}.post_attention_layernorm.weight", hidden), config.eps)
        self.gate_up = linear(hidden, config.mlp_bias, {"mlp.gate_proj": inner, "mlp.up_proj": inner})
        self.down = linear(inner, config.mlp_bias, {"mlp.down_proj": hidden})


class Llama:
    def __init__(self, config: ModelConfig, kernels: Kernels, weights: Weights) -> None:
        self.config, self.kernels = config, kernels
        shape = (config.vocab, config.hidden)
        # A tied checkpoint may store the matrix under either name, or under both.
        self.embedding = weights.get(HEAD if config.tied and not weights.has(EMBEDDING) else EMBEDDING, *shape)
        head = self.embedding if config.tied and not weights.has(HEAD) else weights.get(HEAD, *shape)
        self.head = kernels.linear(self.embedding if torch.equal(head, self.embedding) else head, None)
        self.layers = [Layer(config, kernels, weights, f"model.layers.{i}") for i in range(config.layers)]
        self.norm = Norm(weights.get("model.norm.weight", config.hidden), config.eps)

    def forward(
        self, tokens: Tensor, positions: Tensor, slots: Tensor, rotations: Tensor, kv: Tensor, attention: Attention
    ) -> Tensor:
        """Write each token's keys and values to ``kv[layer, :, slot]``, and return the final hidden states."""
        rope_store, eps = self.kernels.rope_store, self.config.eps
        x = F.embedding(tokens, self.embedding)
        attended = x.new_empty(len(x), self.config.heads, self.config.head_size)
        for layer, (keys, values) in zip(self.layers, kv, strict=True):
            qkv = layer.qkv.normed(x, layer.attention_norm)
            q = rope_store(qkv, positions, slots, rotations, layer.head_norms, eps, keys, values)
            attention(q, keys, values, attended)
            layer.out.add_to(x, attended.flatten(1))
            layer.down.add_to(x, layer.gate_up.gated(x, layer.mlp_norm))
        return x

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        return self.head.normed(hidden, self.norm, out)
