"""Routed experts: in an MLP's place, or beside one."""

import torch
from torch import Tensor

from radixlm_kernels.experts.interface import Router

from ..base import Places
from ..loader import Loader
from ..specs.experts import ExpertsSpec, MlpAndExpertsSpec, SharedAndRoutedSpec
from .base import Block, Conditions, Needs
from .mlp import MlpBlock

ROUTING_BYTES = 8  # for each token and expert: a logit, and a place in the expert's list
LIVE_UNITS = 4  # In torch, at worst, one expert takes every token and has so many temporaries.


class ExpertsBlock(Block[ExpertsSpec]):
    """One call routes each token, and sums what its experts give."""

    def __init__(self, spec: ExpertsSpec, loader: Loader, prefix: str) -> None:
        self.norm = loader.norm(f"{prefix}.post_attention_layernorm")
        name = f"{prefix}.mlp.gate"
        router = Router(
            weight=loader.widened(name, (spec.count, spec.hidden)),
            top=spec.top,
            renormalize=spec.renormalize,
            bias=loader.vector(f"{name}.bias", spec.count) if spec.bias else None,
        )
        self.routed = loader.experts(f"{prefix}.mlp.experts", spec, router)
        self.experts = (self.routed,)

    def add_to(self, residual: Tensor, places: Places, cache: Tensor) -> None:
        self.routed.add_to(residual, self.norm)

    @staticmethod
    def needs(spec: ExpertsSpec, conditions: Conditions) -> Needs:
        # Each of a token's experts has its units, and its result before the sum.
        token_bytes = spec.top * (spec.units + spec.hidden) * conditions.itemsize
        if not conditions.gpu_attention:
            token_bytes += LIVE_UNITS * spec.units * torch.float32.itemsize
        token_bytes += spec.count * ROUTING_BYTES
        return Needs(activations=conditions.step_tokens * token_bytes, largest_matrix=0)


class MlpAndExpertsBlock(Block[MlpAndExpertsSpec]):
    """The MLP, the router and the experts each norm the residual in their own way."""

    def __init__(self, spec: MlpAndExpertsSpec, loader: Loader, prefix: str) -> None:
        mlp = spec.mlp
        experts = spec.experts
        self.norm = loader.norm(f"{prefix}.pre_feedforward_layernorm")
        self.gate_up = loader.linear(prefix, *mlp.gate_up)
        self.down = loader.linear(prefix, mlp.down)
        self.linears = (self.gate_up, self.down)
        self._gelu = mlp.gelu

        router_gains = loader.vector(f"{prefix}.router.scale", experts.hidden).float()
        router = Router(
            weight=loader.widened(f"{prefix}.router.proj", (experts.count, experts.hidden)),
            top=experts.top,
            expert_scales=loader.vector(f"{prefix}.router.per_expert_scale", experts.count),
            gains=router_gains * experts.hidden**-0.5,
        )
        self.experts_norm = loader.norm(f"{prefix}.pre_feedforward_layernorm_2")
        self.routed = loader.experts(f"{prefix}.experts", experts, router)
        self.experts = (self.routed,)

        last = "post_feedforward_layernorm"
        self.out_norm = loader.out_norm(prefix, last, f"{last}_1", f"{last}_2", scaled=mlp.scaled)

    def add_to(self, residual: Tensor, places: Places, cache: Tensor) -> None:
        dense = self.down(self.gate_up.gated(residual, self.norm, self._gelu))
        routed = self.routed.normed(residual, self.experts_norm)
        self.out_norm.add_to(residual, dense, routed)

    @staticmethod
    def needs(spec: MlpAndExpertsSpec, conditions: Conditions) -> Needs:
        dense = MlpBlock.needs(spec.mlp, conditions)
        return Needs.together([dense, ExpertsBlock.needs(spec.experts, conditions)])


class SharedAndRoutedBlock(Block[SharedAndRoutedSpec]):
    """Routed experts, and one that every token takes. All read the residual under one norm."""

    def __init__(self, spec: SharedAndRoutedSpec, loader: Loader, prefix: str) -> None:
        self.routed = ExpertsBlock(spec.experts, loader, prefix)
        self.experts = self.routed.experts
        self.gate_up = loader.linear(prefix, *spec.mlp.gate_up)
        self.down = loader.linear(prefix, spec.mlp.down)
        self.linears = (self.gate_up, self.down)
        share = loader.widened(f"{prefix}.mlp.shared_expert_gate", (1, spec.mlp.hidden))
        self.share = loader.kernels.stacked([share], [None])

    def add_to(self, residual: Tensor, places: Places, cache: Tensor) -> None:
        norm = self.routed.norm
        units = self.gate_up.gated(residual, norm)
        units *= self.share.normed(residual, norm).sigmoid_()
        self.routed.add_to(residual, places, cache)
        self.down.add_to(residual, units)

    @staticmethod
    def needs(spec: SharedAndRoutedSpec, conditions: Conditions) -> Needs:
        return MlpAndExpertsBlock.needs(spec, conditions)
