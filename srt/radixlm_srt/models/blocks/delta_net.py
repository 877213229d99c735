"""Gated DeltaNet: a mixer that reads and updates a state, in the pool of states."""

import torch
from torch import Tensor

from radixlm_kernels.recurrent.interface import DeltaInputs, DeltaWeights, States

from ..base import Places
from ..loader import Loader
from ..specs.delta_net import DeltaNetSpec
from .attention import LIVE_STATES
from .base import Block, Conditions, Needs

# The bytes of the scan's temporaries, for each number that a value head reads of a token.
TRITON_SCAN_BYTES = 4
TORCH_SCAN_BYTES = 32


class DeltaNetBlock(Block[DeltaNetSpec]):
    """Projects to heads, runs them through their states, and projects back."""

    def __init__(self, spec: DeltaNetSpec, loader: Loader, prefix: str) -> None:
        self.norm = loader.norm(f"{prefix}.input_layernorm")
        # Quantised checkpoints leave the last two in 16 bits, so there they cannot join the rest.
        stacks = [spec.qkvz, spec.ba] if loader.spec.quantization else [spec.qkvz + spec.ba]
        self.projections = [loader.linear(prefix, *matrices) for matrices in stacks]
        self.out = loader.linear(prefix, spec.out)
        self.linears = (*self.projections, self.out)

        name = f"{prefix}.linear_attn"
        heads = spec.value_heads
        own = loader.own(heads, spec.key_heads)
        self._weights = DeltaWeights(
            conv=_own_taps(spec, loader, f"{name}.conv1d.weight"),
            a_log=loader.weights.exact(f"{name}.A_log", (heads,), (own,)),
            dt_bias=loader.weights.exact(f"{name}.dt_bias", (heads,), (own,)),
            norm=loader.weights.exact(f"{name}.norm.weight", (spec.value_size,)),  # with no offset
            eps=self.norm.eps,
        )
        self._heads = own.stop - own.start
        self._widths = [len(self._weights.conv), self._heads * spec.value_size]

    def add_to(self, residual: Tensor, places: Places, cache: States) -> None:
        assert places.recurrence is not None
        products = [each.normed(residual, self.norm) for each in self.projections]
        qkv, z = products[0][:, : sum(self._widths)].split(self._widths, dim=1)
        b, a = products[-1][:, -2 * self._heads :].chunk(2, dim=1)
        mixed = residual.new_empty(z.shape)
        places.recurrence(DeltaInputs(qkv, z, b, a), self._weights, cache, mixed)
        self.out.add_to(residual, mixed)

    @staticmethod
    def needs(spec: DeltaNetSpec, conditions: Conditions) -> Needs:
        tokens = conditions.step_tokens
        itemsize = conditions.itemsize
        scan_bytes = TRITON_SCAN_BYTES if conditions.gpu_attention else TORCH_SCAN_BYTES
        projected = sum(matrix.outputs for matrix in spec.qkvz + spec.ba)
        numbers = LIVE_STATES * spec.hidden + projected + spec.out.inputs
        return Needs(
            activations=tokens * (numbers * itemsize + scan_bytes * spec.cache.read_numbers),
            largest_matrix=projected * spec.hidden * itemsize,
        )


def _own_taps(spec: DeltaNetSpec, loader: Loader, name: str) -> Tensor:
    """The convolution's weights for this rank's queries, keys and values."""
    widths = [matrix.outputs for matrix in spec.qkvz[:3]]
    whole = loader.weights.tensor(name, (sum(widths), 1, spec.taps))[:, 0]
    return torch.cat([part[loader.own(len(part), spec.key_heads)] for part in whole.split(widths)])
