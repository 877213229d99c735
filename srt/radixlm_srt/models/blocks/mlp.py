"""The gated MLP: SiLU or GELU of one projection, times another, projected back."""

from torch import Tensor

from ..base import Places
from ..loader import Loader
from ..specs.mlp import MlpSpec
from .base import Block, Conditions, Needs

LIVE_TENSORS = 4  # as wide as the MLP: the gate, its activation, the other half, and their product


class MlpBlock(Block[MlpSpec]):
    """Two products. The first makes the gate and what it multiplies, side by side."""

    def __init__(self, spec: MlpSpec, loader: Loader, prefix: str) -> None:
        # Where results are normed, the usual name is that of the norm of attention's result.
        norm_name = "pre_feedforward_layernorm" if spec.out_norm else "post_attention_layernorm"
        self.norm = loader.norm(f"{prefix}.{norm_name}")
        self.gate_up = loader.linear(prefix, *spec.gate_up)
        self.down = loader.linear(prefix, spec.down)
        self.linears = (self.gate_up, self.down)
        self._gelu = spec.gelu
        self.out_norm = None
        if spec.out_norm:
            name = "post_feedforward_layernorm"
            self.out_norm = loader.out_norm(prefix, name, scaled=spec.scaled)

    def add_to(self, residual: Tensor, places: Places, cache: Tensor) -> None:
        if self.down.takes_gate(len(residual)):
            result = self.down.after_gate(self.gate_up.normed(residual, self.norm), self._gelu)
        else:
            units = self.gate_up.gated(residual, self.norm, self._gelu)
            if not self.out_norm:
                self.down.add_to(residual, units)
                return
            result = self.down(units)
        if self.out_norm:
            self.out_norm.add_to(residual, result)
        else:
            residual += result

    @staticmethod
    def needs(spec: MlpSpec, conditions: Conditions) -> Needs:
        unit_bytes = spec.units * conditions.itemsize
        return Needs(
            activations=conditions.step_tokens * LIVE_TENSORS * unit_bytes,
            largest_matrix=2 * spec.hidden * unit_bytes,  # the gate and the other half, stacked
        )
