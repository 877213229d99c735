"""Our own decoder: an embedding, layers of blocks, and an output head. It knows no family."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from .base import Places
from .blocks import block_type
from .loader import Loader
from .specs.model import LayerSpec


class Layer:
    """A mixer and an MLP, loaded."""

    def __init__(self, spec: LayerSpec, loader: Loader, prefix: str) -> None:
        self.mixer = block_type(spec.mixer)(spec.mixer, loader, prefix)
        self.mlp = block_type(spec.mlp)(spec.mlp, loader, prefix)


class Decoder:
    """A whole model on one device. Each block adds its result to the residual stream, in place."""

    def __init__(self, loader: Loader) -> None:
        self.spec = loader.spec
        self.kernels = loader.kernels
        self.embedding = loader.embedding()
        self.head = loader.head(self.embedding)
        self.layers = [
            Layer(spec, loader, prefix=f"model.layers.{index}")
            for index, spec in enumerate(loader.spec.layers)
        ]
        self.norm = loader.norm("model.norm")
        self.dtype = self.embedding.dtype
        self.device = self.embedding.device
        self.kernel_names = {"linear": self._linear_names()}

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.embedding)

    def forward(self, tokens: Tensor, places: Sequence[Places], kv: Sequence[Tensor]) -> Tensor:
        residual = self.embed(tokens)
        for layer, own_places, cache in zip(self.layers, places, kv, strict=True):
            layer.mixer.add_to(residual, own_places, cache)
            layer.mlp.add_to(residual, own_places, cache)
        return residual

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        return self.head.normed(hidden, self.norm, out)

    def _linear_names(self) -> str:
        """What multiplies the layers' matrices, each kind once."""
        blocks = [block for layer in self.layers for block in (layer.mixer, layer.mlp)]
        names = [linear.name for block in blocks for linear in block.linears]
        return "; or ".join(dict.fromkeys(names))
