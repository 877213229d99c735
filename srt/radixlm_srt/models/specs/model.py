"""The spec of a whole model. Whatever depends on a layer's insides, it asks of the blocks."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import msgspec

from ...checkpoint.quantization import Quantization
from ...common.errors import StartupError
from .attention import AttentionSpec
from .base import BlockSpec, LayerKind, StateCache
from .delta_net import DeltaNetSpec
from .experts import ExpertsSpec, MlpAndExpertsSpec, SharedAndRoutedSpec
from .layer_input import LayerInputSpec
from .mlp import MlpSpec


class LayerSpec(msgspec.Struct, frozen=True):
    """A mixer, in which tokens meet, and then an MLP, which takes each token by itself.

    Block specs are tagged, so that either field can be a union and still reach the core.
    """

    mixer: AttentionSpec | DeltaNetSpec
    mlp: MlpSpec | ExpertsSpec | MlpAndExpertsSpec | SharedAndRoutedSpec
    own_input: LayerInputSpec | None = None  # a third block, in a few models

    @property
    def blocks(self) -> tuple[BlockSpec, ...]:
        both = (self.mixer, self.mlp)
        return (*both, self.own_input) if self.own_input else both

    def shard(self, ranks: int) -> "LayerSpec":
        return LayerSpec(self.mixer.shard(ranks), self.mlp.shard(ranks), self.own_input)


class DecoderSpec(msgspec.Struct, frozen=True):
    """What our own decoder needs beyond its layers."""

    norm_eps: float
    tied: bool  # whether the output head is the embedding
    norm_offset: float = 0.0  # what is added to each norm's stored weights
    embedding_scale: float = 1.0
    logit_cap: float = 0.0  # the bound that logits are squeezed under, or 0 for none
    overflows_float16: bool = False  # whether real weights give activations beyond its range
    # Patterns and their replacements, which turn a checkpoint's names into the blocks'.
    renames: tuple[tuple[str, str], ...] = ()
    ignored: tuple[str, ...] = ()  # patterns for the tensors, once renamed, that text does not need

    def renamed(self, name: str) -> str:
        """The blocks' name for one of a checkpoint's tensors."""
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    family: str
    vocab: int
    hidden: int
    positions: int  # the longest context
    layers: tuple[LayerSpec, ...]
    layer_parameters: int  # the weights in the layers' matrices that one token meets
    parameters: int  # all that are stored
    stored_dtype: str | None
    quantization: Quantization | None = None
    decoder: DecoderSpec | None = None  # Without it, transformers runs the model.

    @property
    def attentions(self) -> list[AttentionSpec]:
        """The mixers of the layers that are not recurrent."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    @property
    def attention(self) -> AttentionSpec:
        """The first of them. Where transformers runs the model, all have its heads."""
        return self.attentions[0]

    @property
    def states(self) -> list[StateCache]:
        """What each recurrent layer keeps."""
        return [layer.mixer.cache for layer in self.layers if isinstance(layer.mixer, DeltaNetSpec)]

    def state_bytes(self, itemsize: int) -> int:
        """The size of one state, over all layers."""
        return sum(cache.state_bytes(itemsize) for cache in self.states)

    @property
    def kv_values(self) -> int:
        """The numbers in one token's keys and values, over all layers."""
        return sum(2 * mixer.cache.key_size for mixer in self._caching_mixers())

    def window_values(self, context_length: int) -> int:
        """Those of `kv_values` that are kept in the pool of windows."""
        caches = [self._kind(mixer, context_length).cache for mixer in self._caching_mixers()]
        return sum(2 * cache.key_size for cache in caches if cache.window)

    def kinds(self, context_length: int) -> list[LayerKind | StateCache]:
        """Each layer's kind. That of a recurrent one is its cache."""
        return [
            mixer.cache if isinstance(mixer, DeltaNetSpec) else self._kind(mixer, context_length)
            for mixer in (layer.mixer for layer in self.layers)
        ]

    def attention_kinds(self, context_length: int) -> list[LayerKind]:
        """The kind of each of `attentions`."""
        return [self._kind(mixer, context_length) for mixer in self.attentions]

    def window(self, context_length: int) -> int:
        """The tokens that a request needs in the pool of windows, or 0 if there is no such pool."""
        return max(kind.cache.window for kind in self.attention_kinds(context_length))

    @cached_property
    def query_values(self) -> int:
        """The numbers in one token's queries, over all layers."""
        return sum(mixer.heads * mixer.head_size for mixer in self.attentions)

    @property
    def experts(self) -> list[ExpertsSpec]:
        """Those of each layer that has any."""
        return _experts(self.layers)

    @property
    def expert_parameters(self) -> int:
        """The weights of all the experts."""
        return sum(each.count * each.expert_weights for each in self.experts)

    @property
    def dense_parameters(self) -> int:
        """The weights in the layers' matrices that every token meets."""
        return self.layer_parameters - sum(each.top * each.expert_weights for each in self.experts)

    def has_plain_attention(self, context_length: int) -> bool:
        """Whether no layer soft-caps its scores, or slides a window over the main pool."""
        mixers = self.attentions
        if any(mixer.softcap for mixer in mixers):
            return False
        if self.decoder:  # Its windows have a pool of their own.
            return True
        return not any(mixer.window_within(context_length) for mixer in mixers)

    def bytes_per_weight(self, itemsize: int, quantize: str | None) -> float:
        """The size of one of `dense_parameters`, once loaded."""
        if self.quantization and self.quantization.only_experts:
            return itemsize
        return self.bytes_per_expert_weight(itemsize, quantize)

    def bytes_per_expert_weight(self, itemsize: int, quantize: str | None) -> float:
        if self.quantization:
            return self.quantization.bytes_per_weight
        return 1 if quantize else itemsize

    def context_length(self, wanted: int | None) -> int:
        if wanted is not None and wanted > self.positions:
            raise StartupError(
                f"context_length is {wanted}, and this model allows at most {self.positions}."
            )
        return wanted or self.positions

    def shard(self, ranks: int) -> Self:
        """Each rank's share of the model. ``vocab`` and ``hidden`` stay whole, as they are seen."""
        if ranks == 1:
            return self
        cause = self._indivisible(ranks)
        if cause:
            counts = range(1, self.attention.heads + 1)
            possible = ", ".join(str(count) for count in counts if not self._indivisible(count))
            raise StartupError(
                f"The model's {cause} do not divide among {ranks} ranks. "
                f"tp may be one of {possible}."
            )
        layers = tuple(layer.shard(ranks) for layer in self.layers)
        outside_layers = (self.parameters - count_stored(self.layers)) // ranks
        parameters = count_stored(layers) + outside_layers
        return msgspec.structs.replace(
            self, layers=layers, layer_parameters=count_met(layers), parameters=parameters
        )

    def _caching_mixers(self) -> list[AttentionSpec]:
        return [mixer for mixer in self.attentions if mixer.shares_with is None]

    def _kind(self, mixer: AttentionSpec, context_length: int) -> LayerKind:
        # transformers' code may ignore a window that config.json names, so there all is kept.
        window = mixer.window_within(context_length) if self.decoder else 0
        return LayerKind(mixer.heads, mixer.cache._replace(window=window))

    def _indivisible(self, ranks: int) -> str | None:
        for layer in self.layers:
            for block in layer.blocks:
                if cause := block.indivisible(ranks):
                    return cause
        return f"{self.hidden} hidden units" if self.hidden % ranks else None


def count_met(layers: Sequence[LayerSpec]) -> int:
    """The weights in the layers' matrices that one token meets."""
    return _count_dense(layers) + sum(each.top * each.expert_weights for each in _experts(layers))


def count_stored(layers: Sequence[LayerSpec]) -> int:
    """The weights in the layers' matrices, with every expert's."""
    return _count_dense(layers) + sum(each.count * each.expert_weights for each in _experts(layers))


def count_own_inputs(layers: Sequence[LayerSpec]) -> int:
    """The numbers in the layers' own inputs for one token."""
    return sum(layer.own_input.width for layer in layers if layer.own_input)


def _experts(layers: Sequence[LayerSpec]) -> list[ExpertsSpec]:
    return [layer.mlp.experts for layer in layers if layer.mlp.experts]


def _count_dense(layers: Sequence[LayerSpec]) -> int:
    blocks = [block for layer in layers for block in layer.blocks]
    return sum(matrix.outputs * matrix.inputs for block in blocks for matrix in block.matrices)
