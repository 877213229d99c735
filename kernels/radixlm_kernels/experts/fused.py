"""Routed experts on a GPU. The host reads nothing back, so a CUDA graph can hold a step.

one or two tokens   norm_and_score            product   product   combine
more                rms_norm, score, choose   product   product   combine
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ..arrays import ceil_div
from ..launch import dot_side, early_launch, shared_memory
from ..linear.plain import Norm
from ..linear.strips import STRIP_LINES, Strips
from ..linear.widening import Reading
from ..norm import rms_norm
from .interface import Expert, Experts, Gate, Router
from .product_kernel import product
from .routing_kernels import COUNT_STRIDE, choose, combine, norm_and_score, score
from .stack import put, stack_one
from .tiles import FEW_TOKENS, Tile, choose_tiles, fit

COMBINE_COLUMNS = 1024
WIDE_SCORE_FROM = 1024  # tokens


class _Routing(NamedTuple):
    """`routing_kernels` says what these hold."""

    logits: Tensor
    chosen: Tensor
    counts: Tensor
    lists: Tensor | None  # None for a few tokens


class FusedExperts(Experts):
    def __init__(self, router: Router, experts: Iterable[Expert], gate: Gate) -> None:
        super().__init__(router._replace(weight=router.weight.contiguous()), gate)
        gated = down = None
        for index, expert in zip(range(self.count), experts, strict=True):
            own_gated, own_down = stack_one(expert)
            gated = put(gated, own_gated, index, self.count)
            down = put(down, own_down, index, self.count)
        if gated is None or down is None:
            raise ValueError("The router has no experts.")
        self._gated = gated
        self._down = down
        kind = gated.layout.kind
        self.name = "fused Triton" if kind == "float" else f"{kind} weights in fused Triton"
        self._sizes = {
            "EXPERTS": self.count,
            "PADDED_EXPERTS": triton.next_power_of_2(self.count),
            "TOP": router.top,
        }

    def normed(self, x: Tensor, norm: Norm) -> Tensor:
        out = torch.empty_like(x)
        self._run(x, norm, out, add=False)
        return out

    def add_to(self, residual: Tensor, norm: Norm) -> None:
        self._run(residual, norm, residual, add=True)

    def working_bytes(self, tokens: int) -> int:
        top = self.router.top
        hidden = self._down.layout.outputs
        floats = 3 * hidden + top * (self._gated.layout.outputs + hidden)
        words = tokens * (2 * self.count + top) + self.count * COUNT_STRIDE.value
        return int(tokens * floats * self.router.weight.itemsize + 4 * words)

    def tiles(self, tokens: int) -> tuple[Tile, Tile]:
        pairs_per_expert = tokens * self.router.top / self.count
        first, _ = choose_tiles(self._gated.layout.kind, tokens, pairs_per_expert)
        _, second = choose_tiles(self._down.layout.kind, tokens, pairs_per_expert)
        return first, second

    def _run(self, x: Tensor, norm: Norm, out: Tensor, add: bool) -> None:
        tokens, hidden = x.shape
        router = self.router
        is_few = tokens <= FEW_TOKENS
        routing = _Routing(
            logits=x.new_empty(tokens, self.count, dtype=torch.float32),
            chosen=x.new_empty(tokens * router.top, dtype=torch.int32),
            counts=x.new_empty(self.count * COUNT_STRIDE.value, dtype=torch.int32),
            lists=None if is_few else x.new_empty(self.count, tokens, dtype=torch.int32),
        )
        normed = self._route_few(x, norm, routing) if is_few else self._route(x, norm, routing)
        first_tile, second_tile = self.tiles(tokens)
        units = self._product(normed, self._gated, routing, first_tile, gated=True)
        products = self._product(units, self._down, routing, second_tile, gated=False)
        combine[(tokens, ceil_div(hidden, COMBINE_COLUMNS))](
            products,
            routing.logits,
            routing.chosen,
            router.expert_scales,
            out,
            routing.counts,
            self._usage,
            self.touched_by_chance(tokens),
            PADDED_TOP=triton.next_power_of_2(router.top),
            RENORMALIZE=router.renormalize,
            HIDDEN=hidden,
            BLOCK=COMBINE_COLUMNS,
            ADD=add,
            **self._sizes,
            **early_launch(x.device),
        )

    def _route_few(self, x: Tensor, norm: Norm, routing: _Routing) -> Tensor:
        """Fill in the logits, and return the normalised tokens."""
        tokens, hidden = x.shape
        router = self.router
        normed = torch.empty_like(x)
        norm_and_score[(self.count + 1, tokens)](
            x,
            norm.weight,
            norm.weight if router.gains is None else router.gains,
            router.weight,
            router.bias,
            normed,
            routing.logits,
            routing.counts,
            norm.eps,
            EXPERTS=self.count,
            HIDDEN=hidden,
            PADDED_HIDDEN=triton.next_power_of_2(hidden),
            **early_launch(x.device),
        )
        return normed

    def _route(self, x: Tensor, norm: Norm, routing: _Routing) -> Tensor:
        """Fill in all of ``routing``, and return the normalised tokens."""
        tokens, hidden = x.shape
        router = self.router
        normed = rms_norm(x, norm.weight, norm.eps)
        scored = normed if router.gains is None else rms_norm(x, router.gains, norm.eps)

        # Small tiles spread a short step over the device.
        side = 64 if tokens >= WIDE_SCORE_FROM else 16
        tile_experts = min(dot_side(self.count), side)
        score[(ceil_div(self.count, tile_experts), ceil_div(tokens, side))](
            scored,
            router.weight,
            router.bias,
            routing.logits,
            routing.counts,
            tokens,
            EXPERTS=self.count,
            HIDDEN=hidden,
            TILE_TOKENS=side,
            TILE_EXPERTS=tile_experts,
            TILE_INPUTS=8192 // (side * x.itemsize),
            num_stages=5,
            **early_launch(x.device),
        )
        choose[(tokens,)](*routing, **self._sizes, **early_launch(x.device))
        return normed

    def _product(
        self, x: Tensor, stack: Strips, routing: _Routing, tile: Tile, gated: bool
    ) -> Tensor:
        """Each pair's product with its expert's matrix."""
        layout = stack.layout
        tile = fit(tile, layout, x.itemsize, shared_memory(x.device))
        tokens = len(routing.logits)
        pairs = len(routing.chosen)
        pair_tiles = pairs if routing.lists is None else self._most_tiles(tokens, tile.pairs)
        lines = stack.weights.shape[1] * STRIP_LINES
        out = x.new_empty(pairs, layout.outputs)
        product[(pair_tiles * ceil_div(lines, tile.lines),)](
            x,
            out,
            stack.weights,
            stack.scales,
            stack.line_scales,
            stack.bias,
            stack.order,
            *routing,
            tokens,
            float(self.gate.alpha),
            float(self.gate.limit),
            GATE=self.gate.kind if gated else None,
            OUTPUTS=layout.outputs,
            INPUTS=layout.inputs,
            READING=Reading.of(layout, x.dtype, tile.lines, tile.inputs),
            TILE_PAIRS=tile.pairs,
            STAGES=tile.stages,
            num_warps=tile.warps,
            **self._sizes,
            **early_launch(x.device),
        )
        return out

    def _most_tiles(self, tokens: int, tile_pairs: int) -> int:
        """The most tiles of pairs that any routing needs: each expert's last may hold just one."""
        pairs = tokens * self.router.top
        touched = min(self.count, pairs)
        return min(
            touched + (pairs - touched) // tile_pairs, touched * ceil_div(tokens, tile_pairs)
        )
