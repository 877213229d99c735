"""The gated MLP: SiLU of one projection, times another, projected back."""

from torch import Tensor

from ..base import Places
from ..loader import Loader
from ..specs.mlp import MlpSpec
from .base import Block, Conditions, Needs

LIVE_TENSORS = 4  # as wide as the MLP: the gate, its activation, the other half, and their product


class MlpBlock(Block[MlpSpec]):
    """Two products. The first makes the gate and what it multiplies, side by side."""

    def __init__(self, spec: MlpSpec, loader: Loader, prefix: str) -> None:
        self.norm = loader.norm(f"{prefix}.post_attention_layernorm")
        self.gate_up = loader.linear(prefix, *spec.gate_up)
        self.down = loader.linear(prefix, spec.down)
        self.linears = (self.gate_up, self.down)

    def add_to(self, residual: Tensor, places: Places, cache: Tensor) -> None:
        self.down.add_to(residual, self.gate_up.gated(residual, self.norm))

    @staticmethod
    def needs(spec: MlpSpec, conditions: Conditions) -> Needs:
        unit_bytes = spec.units * conditions.itemsize
        return Needs(
            activations=conditions.step_tokens * LIVE_TENSORS * unit_bytes,
            largest_matrix=2 * spec.hidden * unit_bytes,  # the gate and the other half, stacked
        )
