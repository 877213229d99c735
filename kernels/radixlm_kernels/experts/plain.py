"""Routed experts in plain torch: the CPU's path, and what the fused layer is tested by."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..linear.plain import Linear, Norm
from ..linear.quantized import WEIGHTS_AT_ONCE, Quantized, QuantizedLinear
from ..reference import rms_norm
from .interface import Expert, Experts, Gate, Matrix, Mxfp4, Router

FLOAT4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # The fourth bit is the sign.

MakeLinear = Callable[[Quantized, Tensor | None], Linear]


class PlainExperts(Experts):
    """Runs each chosen expert in turn. The host reads the choices, so no CUDA graph can hold it."""

    def __init__(
        self,
        router: Router,
        experts: Iterable[Expert],
        gate: Gate,
        quantized_linear: MakeLinear = QuantizedLinear,
    ) -> None:
        super().__init__(router, gate)
        self._mlps = []
        for expert in experts:
            gates = _linear(expert.gate, expert.gate_bias, quantized_linear)
            ups = _linear(expert.up, expert.up_bias, quantized_linear)
            down = _linear(expert.down, expert.down_bias, quantized_linear)
            self._mlps.append((gates, ups, down))
            self._units = len(expert.up if isinstance(expert.up, Tensor) else expert.up.scales)
            self.name = down.name

    def normed(self, x: Tensor, norm: Norm) -> Tensor:
        chosen, shares = route(self.router, x, norm)
        touched = chosen.unique().tolist()
        self._usage += self._usage.new_tensor([1, len(touched), self.touched_by_chance(len(x))])

        normed = rms_norm(x, norm.weight, norm.eps)
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in touched:
            gates, ups, down = self._mlps[expert]
            tokens, places = torch.where(chosen == expert)
            inputs = normed[tokens]
            outputs = down(activate(self.gate, gates(inputs), ups(inputs)))
            total[tokens] += outputs * shares[tokens, places, None]
        return total.to(x.dtype)

    def working_bytes(self, tokens: int) -> int:
        # At worst, one expert takes every token. Temporaries are float32.
        hidden = self.router.weight.shape[1]
        return 4 * (tokens * (6 * hidden + 5 * self._units + 4 * self.count) + 4 * WEIGHTS_AT_ONCE)


def route(router: Router, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """Each token's experts and their shares, both ``[token, place]``. A tie goes to the first."""
    gains = norm.weight if router.gains is None else router.gains
    logits = F.linear(rms_norm(x.float(), gains, norm.eps), router.weight.float())
    if router.bias is not None:
        logits += router.bias
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : router.top]
    if router.renormalize:
        shares = logits.gather(1, chosen).softmax(1)
    else:
        shares = logits.softmax(1).gather(1, chosen)
    if router.expert_scales is not None:
        shares *= router.expert_scales[chosen]
    return chosen, shares


def activate(gate: Gate, gates: Tensor, ups: Tensor) -> Tensor:
    if gate.kind == "silu":
        return F.silu(gates) * ups
    if gate.kind == "gelu_tanh":
        return F.gelu(gates, approximate="tanh") * ups
    gates = gates.clamp(max=gate.limit)
    ups = ups.clamp(-gate.limit, gate.limit)
    return gates * torch.sigmoid(gate.alpha * gates) * (ups + 1)


def widen_mxfp4(matrix: Mxfp4) -> Tensor:
    """The weights as ``[output, input]``, in float32."""
    magnitudes = torch.tensor(FLOAT4_MAGNITUDES, device=matrix.blocks.device)
    values = torch.cat([magnitudes, -magnitudes])
    pairs = torch.cartesian_prod(values, values).flip(1)  # what each byte holds
    weights = F.embedding(matrix.blocks.int(), pairs).flatten(2)
    scales = torch.exp2(matrix.scales.float() - 127)
    return weights.mul_(scales[:, :, None]).flatten(1)


class Mxfp4Linear(Linear):
    """Widens some of the matrix's rows at a time, for each call."""

    name = "mxfp4 weights, widened by torch for each step"

    def __init__(self, matrix: Mxfp4, bias: Tensor | None) -> None:
        self.matrix = matrix
        self.bias = bias

    def _multiply(self, x: Tensor) -> Tensor:
        rows_at_once = max(WEIGHTS_AT_ONCE // x.shape[1], 1)
        blocks = self.matrix.blocks.split(rows_at_once)
        scales = self.matrix.scales.split(rows_at_once)
        wide = x.float()
        parts = [F.linear(wide, widen_mxfp4(rows)) for rows in map(Mxfp4, blocks, scales)]
        product = torch.cat(parts, 1)
        if self.bias is not None:
            product += self.bias
        return product.to(x.dtype)


def _linear(matrix: Matrix, bias: Tensor | None, quantized_linear: MakeLinear) -> Linear:
    if isinstance(matrix, Quantized):
        return quantized_linear(matrix, bias)
    if isinstance(matrix, Mxfp4):
        return Mxfp4Linear(matrix, bias)
    return Linear(matrix, bias)
