"""Makes a Llama one rank's part of a model, from outside: it is given a narrower shape and slices of the weights.

A rank has some of the heads, of the MLP's width and of the vocabulary. The residual stream is whole on each.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from radixlm_kernels.choose import Kernels
from radixlm_kernels.linear.plain import Linear
from radixlm_kernels.linear.quantized import Quantized

from ..checkpoint.config import ModelConfig
from ..worker.ranks import Ranks
from .formats import ALL
from .llama import EMBEDDING, HEAD, Llama
from .weights import Source


class ShardedLlama(Llama):
    def __init__(self, whole: ModelConfig, kernels: Kernels, source: Source, context_length: int, ranks: Ranks) -> None:
        shard = Shard(source, whole, ranks)
        super().__init__(whole.shard(ranks.size), kernels, shard, context_length)
        self._ranks, self._ids, self._most_ids = ranks, shard.ids, -(-whole.vocab // ranks.size)

        def wrapped(linear: Linear, name: str) -> Linear:
            return (ByOutputs if name in shard.by_outputs else ByInputs)(linear, ranks)

        for i, layer in enumerate(self.layers):
            layer.out = wrapped(layer.out, f"model.layers.{i}.self_attn.o_proj")
            layer.down = wrapped(layer.down, f"model.layers.{i}.mlp.down_proj")
        gathers = f", {len(shard.by_outputs)} matrices split by outputs" * bool(shard.by_outputs)
        self.names["ranks"] = f"{ranks.size} over {ranks.backend}{gathers}"

    def embed(self, tokens: Tensor) -> Tensor:
        own = tokens.clamp(self._ids.start, self._ids.stop - 1)
        x = super().embed(own - self._ids.start).masked_fill_((own != tokens)[:, None], 0)
        self._ranks.sum(x)
        return x

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        own = super().logits(hidden)
        own = F.pad(own, (0, self._most_ids - own.shape[1])) if own.shape[1] < self._most_ids else own
        logits = self._ranks.join(own)[:, : self.config.vocab]
        return logits.contiguous() if out is None else out.copy_(logits)


class ByInputs(Linear):
    """A rank multiplies the inputs that it made, and the products are summed."""

    def __init__(self, linear: Linear, ranks: Ranks) -> None:
        self._linear, self._ranks = linear, ranks

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        if self._ranks.rank:  # The sum must hold the residual once.
            residual.zero_()
        self._linear.add_to(residual, x)
        self._ranks.sum(residual)


class ByOutputs(ByInputs):
    """For a quantised matrix whose groups of inputs straddle the ranks. It costs a second collective."""

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        ranks = self._ranks
        own = residual[:, _share(residual.shape[1], ranks.rank, ranks.size)].clone(
            memory_format=torch.contiguous_format
        )
        self._linear.add_to(own, ranks.join(x))
        residual.copy_(ranks.join(own))


class Shard:
    """Answers the narrower model's requests for weights with this rank's slices of the whole model's."""

    def __init__(self, source: Source, whole: ModelConfig, ranks: Ranks) -> None:
        self._source, self._rank = source, ranks.rank
        self._own_hidden = _share(whole.hidden, ranks.rank, ranks.size)
        self.ids = _share(whole.vocab, ranks.rank, ranks.size)
        self.by_outputs: set[str] = set()

        def split(width: int, parts: int = ranks.size) -> tuple[int, slice]:
            """With fewer parts than ranks, neighbours hold the same one."""
            return width, _share(width, ranks.rank * parts // ranks.size, parts)

        query, inner = split(whole.heads * whole.head_size), split(whole.intermediate)
        kv = split(whole.kv_heads * whole.head_size, min(whole.kv_heads, ranks.size))
        # By the last word of a matrix's name: its whole width, and this rank's part of that.
        self._outputs = {"q_proj": query, "k_proj": kv, "v_proj": kv, "gate_proj": inner, "up_proj": inner}
        self._outputs |= dict.fromkeys((_last_word(EMBEDDING), HEAD), (whole.vocab, self.ids))
        self._inputs = {"o_proj": query, "down_proj": inner}

    def has(self, matrix: str) -> bool:
        return self._source.has(matrix)

    def get(self, name: str, *shape: int) -> Tensor:
        matrix = name.rpartition(".")[0]
        if _last_word(matrix) in self._outputs:
            width, own = self._outputs[_last_word(matrix)]
            return self._source.get(name, width, *shape[1:], cut=(own,))
        if matrix in self.by_outputs:
            return self._source.get(name, *shape, cut=(self._own_hidden,))
        tensor = self._source.get(name, *shape)
        return tensor.zero_() if _last_word(matrix) in self._inputs and self._rank else tensor  # a bias, added once

    def matrix(self, name: str, outputs: int, inputs: int, in_layer: bool) -> Tensor | Quantized:
        if _last_word(name) in self._outputs:
            outputs, rows = self._outputs[_last_word(name)]
            return self._source.matrix(name, outputs, inputs, in_layer, rows, ALL)
        inputs, columns = self._inputs[_last_word(name)]
        if self._source.can_cut(name, inputs, columns.stop - columns.start):
            return self._source.matrix(name, outputs, inputs, in_layer, ALL, columns)
        self.by_outputs.add(name)
        return self._source.matrix(name, outputs, inputs, in_layer, self._own_hidden, ALL)


def _last_word(name: str) -> str:
    return name.rpartition(".")[2]


def _share(width: int, index: int, parts: int) -> slice:
    each = -(-width // parts)
    return slice(index * each, min((index + 1) * each, width))
