"""Times a layer's four 4-bit products beside vLLM's Machete and Marlin, on an H100.

    python bench/beside_machete.py [--shape NAME] [--tokens COUNT ...]

vLLM must be installed. All three multiply the same GPTQ weights, with no norm, gate or residual.
They take turns under steady load, on several layers, so that no weights stay in the L2 cache.
"""

import argparse
from functools import partial

import torch
import vllm._C_stable_libtorch  # noqa: F401  It registers the operators.
from linear import DEVICE, DTYPE, GROUP, LAYERS, SHAPES
from timing import in_turns
from vllm.scalar_type import scalar_types

from radixlm_kernels.linear.fused_quantized import FusedQuantizedLinear
from radixlm_kernels.linear.quantized import Quantized, nibbles, pack

OPERATORS = torch.ops._C
GPTQ = scalar_types.uint4b8.id
TOKENS = (1, 4, 16, 64, 96, 128, 256, 512, 1024, 2048, 4096, 8448)
MOST_DIFFERENCE = 0.01


def ours(words, scales):
    zeros = torch.full_like(scales, 8, dtype=torch.uint8)
    in_our_order = pack(nibbles(words.view(torch.uint8)).flatten(1), 4)
    return FusedQuantizedLinear(Quantized(in_our_order, scales, zeros, 4, GROUP), None)


def machete(words, scales):
    packed = OPERATORS.machete_prepack_B(words.T, DTYPE, GPTQ, DTYPE)
    by_group = scales.T.contiguous()
    return lambda x: OPERATORS.machete_mm(
        x, packed, GPTQ, None, by_group, None, GROUP, None, None, None
    )


def marlin(words, scales):
    """It wants its lines' scales in another order, which is no matter while they are equal."""
    outputs = len(words)
    inputs = words.shape[1] * 8
    none = words.new_empty(0)
    packed = OPERATORS.gptq_marlin_repack(words.T.contiguous(), none, inputs, outputs, 4, False)
    locks = words.new_zeros(torch.cuda.get_device_properties(DEVICE).multi_processor_count)
    tensors = (None, packed, None, scales.T.contiguous(), None, None, none, none, none, locks)
    defaults = (True, False, True, False)  # vLLM's own: whole lines, summed in float32
    return lambda x: OPERATORS.marlin_gemm(x, *tensors, GPTQ, len(x), outputs, inputs, *defaults)


MAKERS = {"radixlm": ours, "Machete": machete, "Marlin": marlin}


def random_matrix(outputs, inputs):
    fields = torch.empty(outputs, inputs // 2, dtype=torch.uint8, device=DEVICE).random_()
    scales = torch.empty(inputs // GROUP, dtype=DTYPE, device=DEVICE).uniform_(1e-4, 2e-4)
    return fields.view(torch.int32), scales.repeat(outputs, 1)


def make_layers(make, matrices):
    return [[make(*matrix) for matrix in matrices] for _ in range(LAYERS)]


def run_layer(layer, xs):
    return [product(x) for product, x in zip(layer, xs, strict=True)]


def time_layers(layers_by_name, shape, tokens):
    """Check that all give our results, and return each one's microseconds for a layer."""
    xs = [torch.randn(tokens, inputs, dtype=DTYPE, device=DEVICE) for _, inputs in shape.matrices]
    our_results = run_layer(layers_by_name["radixlm"][0], xs)
    calls = {}
    for name, layers in layers_by_name.items():
        for result, wanted in zip(run_layer(layers[0], xs), our_results, strict=True):
            difference = (result - wanted).float().norm() / wanted.float().norm()
            if not difference < MOST_DIFFERENCE:
                raise SystemExit(f"{name} differs by {difference:.3f} at {tokens} tokens")
        calls[name] = [partial(run_layer, layer, xs) for layer in layers]
    return in_turns(calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]

    matrices = [random_matrix(*sizes) for sizes in shape.matrices]
    layers = {name: make_layers(make, matrices) for name, make in MAKERS.items()}
    print(f"{'us':8}", *(f"{name:>8}" for name in layers))
    for tokens in arguments.tokens:
        times = time_layers(layers, shape, tokens)
        print(f"{tokens:<8}", *(f"{time:8.1f}" for time in times.values()), flush=True)


if __name__ == "__main__":
    main()
