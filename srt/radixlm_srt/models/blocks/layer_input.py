"""Gives each layer an embedding of its own, as Gemma 4's E2B and E4B do."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from radixlm_kernels.reference import rms_norm

from ..base import Places
from ..loader import Loader
from ..specs.base import Matrix
from ..specs.layer_input import LayerInputSpec
from .base import Block, Conditions, Needs

INPUT_BYTES = 16  # for each number of the layers' inputs, with the temporaries of their norm


class LayerInputs:
    """Makes every layer's input at once: from a table, and from the token's first embedding."""

    def __init__(self, width: int, loader: Loader) -> None:
        spec = loader.spec
        all_widths = len(spec.layers) * width
        self._width = width
        self._table = loader.table("model.embed_tokens_per_layer", all_widths)
        self._table_scale = loader.rounded(width**0.5)
        matrix = Matrix("per_layer_model_projection", all_widths, spec.hidden, False, "none", 1)
        self._projection = loader.linear("model", matrix)
        self._gains = loader.gains("model.per_layer_projection_norm", width)
        # The projection is divided by the root of `hidden` before its norm, which comes to this.
        self._eps = loader.decoder.norm_eps * spec.hidden

    def __call__(
        self, tokens: Tensor, embedded: Tensor, look_up: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """The inputs, as ``[layer, token, :]``."""
        by_layer = (len(tokens), -1, self._width)
        inputs = rms_norm(self._projection(embedded).view(by_layer), self._gains, self._eps)
        inputs.add_(look_up(tokens, self._table).view(by_layer), alpha=self._table_scale)
        return inputs.mul_(0.5**0.5).transpose(0, 1)


class LayerInputBlock(Block[LayerInputSpec]):
    """The residual gates the layer's input, and the product is projected back."""

    def __init__(self, spec: LayerInputSpec, loader: Loader, prefix: str) -> None:
        self.gate = loader.linear(prefix, spec.gate)
        self.projection = loader.linear(prefix, spec.projection)
        self.linears = (self.gate, self.projection)
        self.out_norm = loader.out_norm(prefix, "post_per_layer_input_norm", scaled=True)

    def add_to(self, residual: Tensor, places: Places, cache: Tensor) -> None:
        """In place of a cache, this block is given its layer's input."""
        gated = F.gelu(self.gate(residual), approximate="tanh").mul_(cache)
        self.out_norm.add_to(residual, self.projection(gated))

    @staticmethod
    def needs(spec: LayerInputSpec, conditions: Conditions) -> Needs:
        width_bytes = spec.width * conditions.itemsize
        return Needs(
            activations=2 * conditions.step_tokens * width_bytes,
            largest_matrix=spec.hidden * width_bytes,
        )
