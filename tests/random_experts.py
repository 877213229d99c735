"""Made-up layers of experts, in each format."""

from typing import NamedTuple

import torch

from radixlm_kernels.arrays import ceil_div
from radixlm_kernels.experts.interface import Expert, Gate, Mxfp4, Router
from radixlm_kernels.experts.plain import PlainExperts
from radixlm_kernels.linear.plain import Norm
from radixlm_kernels.linear.quantized import WHOLE_ROW, Quantized, pack, to_fp8
from radixlm_kernels.reference import rms_norm

CLEAR_MARGIN = 0.03  # between logits, which are about 1 in size


class Shape(NamedTuple):
    kind: str
    count: int = 6
    top: int = 2
    hidden: int = 160
    units: int = 96
    gate: str = "silu"
    group: int = WHOLE_ROW
    biases: bool = False
    renormalize: bool = True
    own_scales: bool = False  # The router has Gemma 4's gains and experts' scales.
    act_order: bool = False


QWEN3_30B = Shape("float", 128, 8, 2048, 768)
GPT_OSS_20B = Shape("mxfp4", 32, 4, 2880, 2880, "clamped", biases=True)
GEMMA_4_26B = Shape("float", 128, 8, 2816, 704, "gelu_tanh", own_scales=True)


class RandomLayer:
    """The parts of a layer. Each product's values are about as large as its inputs."""

    def __init__(self, shape, dtype, device, alike=False):
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.gate = Gate(shape.gate, limit=1.5)
        self.norm = Norm(self._near_one(shape.hidden), 1e-5)
        self.router = Router(
            weight=self._floats(shape.count, shape.hidden),
            top=shape.top,
            renormalize=shape.renormalize,
            bias=self._bias(shape.count),
            expert_scales=self._near_one(shape.count) if shape.own_scales else None,
            gains=self._near_one(shape.hidden) if shape.own_scales else None,
        )
        if alike:  # quicker, where only the sizes matter
            self.experts = [self._expert(1)] * shape.count
        else:
            self.experts = [self._expert(index) for index in range(shape.count)]

    def build(self, kind):
        return kind(self.router, iter(self.experts), self.gate)

    def reference(self):
        """The same layer in plain torch, for inputs in float32."""
        experts = (Expert._make(map(_widened, expert)) for expert in self.experts)
        return PlainExperts(self.router, experts, self.gate)

    def tokens(self, count):
        """Inputs whose choice of experts no rounding can change."""
        router = self.router
        x = 3 * torch.randn(4 * count + 32, self.shape.hidden, device=self.device).to(self.dtype)
        gains = self.norm.weight if router.gains is None else router.gains
        logits = rms_norm(x.float(), gains, self.norm.eps) @ router.weight.float().T
        if router.bias is not None:
            logits += router.bias
        last_taken, first_left = logits.topk(router.top + 1).values[:, -2:].T
        return x[last_taken - first_left > CLEAR_MARGIN][:count]

    def _expert(self, index):
        hidden, units = self.shape.hidden, self.shape.units
        shuffled = self.shape.act_order and index % 3 > 0  # Some of a checkpoint's have no order.
        order = torch.randperm(hidden, device=self.device) if shuffled else None
        unit_order = torch.randperm(units, device=self.device) if shuffled else None
        return Expert(
            gate=self._matrix(units, hidden, order),
            up=self._matrix(units, hidden, order),
            down=self._matrix(hidden, units, unit_order),
            gate_bias=self._bias(units),
            up_bias=self._bias(units),
            down_bias=self._bias(hidden),
        )

    def _matrix(self, outputs, inputs, order):
        kind, group = self.shape.kind, self.shape.group
        if kind == "float":
            return self._floats(outputs, inputs)
        if kind == "mxfp4":
            smallest = 124 - inputs.bit_length() // 2
            scales = smallest + self._bytes(3, outputs, inputs // 32)
            return Mxfp4(self._bytes(256, outputs, inputs // 32, 16), scales)
        groups = ceil_div(inputs, group)
        factors = self._near_one(outputs, groups).float()
        if kind == "fp8":
            matrix = to_fp8(self._floats(outputs, inputs))
            return matrix._replace(scales=matrix.scales * factors, group=group)
        bits = int(kind.removeprefix("int"))
        words = pack(self._bytes(2**bits, outputs, inputs), bits)
        scales = (factors * inputs**-0.5 / 2**bits * 2).half()
        return Quantized(words, scales, self._bytes(2**bits, outputs, groups), bits, group, order)

    def _floats(self, outputs, inputs):
        return torch.randn(outputs, inputs, dtype=self.dtype, device=self.device) * inputs**-0.5

    def _near_one(self, *shape):
        return torch.rand(shape, dtype=self.dtype, device=self.device) + 0.5

    def _bias(self, size):
        return (self._near_one(size) - 1) / 4 if self.shape.biases else None

    def _bytes(self, limit, *shape):
        return torch.randint(limit, shape, dtype=torch.uint8, device=self.device)


def relative_error(actual, wanted):
    """The largest of any token's. It is NaN if a value is."""
    return ((actual.float() - wanted).norm(dim=1) / wanted.norm(dim=1)).max().item()


def _widened(part):
    return part.float() if isinstance(part, torch.Tensor) else part
