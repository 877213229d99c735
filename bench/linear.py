"""Times a dense layer's four products on a GPU, with their norms, gate and residuals.

    python bench/linear.py [--shape NAME] [--formats NAME ...] [--tokens COUNT ...]

Calls are replayed in a CUDA graph, on several layers in turn, so that no weights stay in the L2
cache. The formats take turns under steady load. The format `humming` is int4 in the library
humming-kernels, which must be installed.
"""

import argparse
import json
from functools import partial
from typing import NamedTuple

import torch
from timing import BYTES_PER_S, FLOPS, in_turns

from radixlm_kernels.activation import gate_mul
from radixlm_kernels.attention.interface import Heads
from radixlm_kernels.choose import choose_kernels
from radixlm_kernels.linear.plain import Linear, Norm
from radixlm_kernels.linear.quantized import Quantized, Rounding, to_fp8
from radixlm_kernels.norm import rms_norm

DEVICE = torch.device("cuda")
DTYPE = torch.bfloat16
LAYERS = 4
GROUP = 128
TOKENS = (1, 16, 64, 96, 128, 192, 256, 320, 384, 448, 512)
BYTES_PER_WEIGHT = {"bf16": 2, "fp8": 1, "fp8-w8a8": 1, "int4": 0.52, "humming": 0.52}


class Shape(NamedTuple):
    hidden: int
    qkv: int
    units: int

    @property
    def matrices(self):
        """The outputs and inputs of each product, in the order of a layer."""
        hidden, qkv, units = self
        return [(qkv, hidden), (hidden, hidden), (2 * units, hidden), (hidden, units)]


SHAPES = {"llama-8b": Shape(4096, 6144, 14336), "qwen2.5-32b": Shape(5120, 7168, 27648)}


class HummingLinear(Linear):
    """The library's product, with our kernels for the steps around it."""

    def __init__(self, weight):
        from humming.layer import HummingLayer

        integers = {"dtype": "uint4", "group_size": GROUP}
        self._layer = HummingLayer(*weight.shape, integers, torch_dtype=DTYPE).cuda()
        self._layer.load_from_unquantized(weight)
        self._layer.transform()

    def normed(self, x, norm, out=None):
        return self(rms_norm(x, *norm), out)

    def gated(self, x, norm, gelu=False):
        return gate_mul(self.normed(x, norm), gelu)

    def _multiply(self, x):
        from humming.tune import get_heuristics_config

        # Left to itself, it would compile kernels for every count of tokens, and start none early.
        tuning = get_heuristics_config(self._layer.humming_config, len(x)) | {"use_pdl": True}
        return self._layer(x, tuning_config=json.dumps(tuning))


def random_linear(name, outputs, inputs):
    weight = torch.empty(outputs, inputs, dtype=DTYPE, device=DEVICE).uniform_(-1e-3, 1e-3)
    if name == "humming":
        return HummingLinear(weight)
    if name == "int4":
        words = weight.new_empty(outputs, inputs // 2, dtype=torch.uint8).random_()
        scales = weight[:, : inputs // GROUP] / 8
        zeros = torch.full_like(scales, 8, dtype=torch.uint8)
        weight = Quantized(words.view(torch.int32), scales, zeros, bits=4, group=GROUP)
    elif name != "bf16":
        weight = to_fp8(weight)._replace(rounding=Rounding() if name == "fp8-w8a8" else None)
    kernels = choose_kernels(Heads(32, 8, 128), DTYPE, DEVICE, fuse_linear=True)
    return kernels.stacked([weight], [None])


def random_layers(name, shape):
    return [[random_linear(name, *sizes) for sizes in shape.matrices] for _ in range(LAYERS)]


def run_layer(layer, residual, attended, norm):
    qkv, out, gate_up, down = layer
    qkv.normed(residual, norm)
    out.add_to(residual, attended)
    if down.takes_gate(len(residual)):
        residual += down.after_gate(gate_up.normed(residual, norm))
    else:
        down.add_to(residual, gate_up.gated(residual, norm))


def layer_calls(layers, shape, tokens):
    residual, attended = torch.randn(2, tokens, shape.hidden, dtype=DTYPE, device=DEVICE)
    norm = Norm(torch.ones_like(residual[0]), 1e-5)
    return [partial(run_layer, layer, residual, attended, norm) for layer in layers]


def floor(name, shape, tokens):
    weights = sum(outputs * inputs for outputs, inputs in shape.matrices)
    flops = 2 * FLOPS if name == "fp8-w8a8" else FLOPS
    return 1e6 * weights * max(BYTES_PER_WEIGHT[name] / BYTES_PER_S, 2 * tokens / flops)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    ours = [name for name in BYTES_PER_WEIGHT if name != "humming"]
    parser.add_argument("--formats", nargs="+", choices=BYTES_PER_WEIGHT, default=ours)
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]

    layers = {name: random_layers(name, shape) for name in arguments.formats}
    print(f"{'us (floor)':10}", *(f"{name:>12}" for name in layers))
    for tokens in arguments.tokens:
        times = in_turns({name: layer_calls(each, shape, tokens) for name, each in layers.items()})
        cells = [f"{time:.0f} ({floor(name, shape, tokens):.0f})" for name, time in times.items()]
        print(f"{tokens:<10}", *(f"{cell:>12}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
