"""Calls that launch each kernel at real models' sizes, for `cross_compile` to compile.

No kernel runs, so the tensors hold nothing.
"""

from unittest.mock import patch

import torch

from radixlm_kernels import activation, norm, rope, rows, sampling
from radixlm_kernels.adapters.fused import FusedAdapters
from radixlm_kernels.adapters.interface import Factors
from radixlm_kernels.arrays import ceil_div
from radixlm_kernels.attention.interface import Heads, Variant
from radixlm_kernels.attention.pages import gather_pages
from radixlm_kernels.attention.prompt import PromptAttention
from radixlm_kernels.attention.tiles import prompt_tiles, tree_tiles
from radixlm_kernels.attention.tree import TreeAttention
from radixlm_kernels.attention.tree_streamed import StreamedTreeAttention
from radixlm_kernels.draws import FIELDS
from radixlm_kernels.experts.fused import FusedExperts
from radixlm_kernels.launch import generation
from radixlm_kernels.linear.fused import CublasLinear, FusedLinear
from radixlm_kernels.linear.fused_quantized import FusedQuantizedLinear
from radixlm_kernels.linear.fused_rounded import FusedRoundedLinear
from radixlm_kernels.linear.plain import Norm
from radixlm_kernels.linear.quantized import WHOLE_ROW, Quantized, Rounding
from radixlm_kernels.recurrent.fused import FusedRecurrence
from random_experts import RandomLayer, Shape
from random_recurrent import (
    QWEN3_5_9B,
    in_place,
    random_inputs,
    random_states,
    random_weights,
    run_step,
)

CPU = torch.device("cpu")
DTYPE = torch.bfloat16
HIDDEN = 4096
MLP = 14336
VOCAB = 128_256


def floats(*shape):
    return torch.empty(shape, dtype=DTYPE)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def attention(query_heads, kv_heads, size, window, fp8=False, tokens=64):
    """Tree attention, and then the prompts' kernel."""
    heads = Heads(query_heads, kv_heads, size)
    # As in gpt-oss and in Gemma 4.
    if size <= 128:
        variant = Variant(window, sinks=torch.zeros(heads.query))
    else:
        variant = Variant(window, scale=1.0)
    q = floats(tokens, heads.query, size)
    keys = q.to(torch.float8_e4m3fn) if fp8 else q
    table = ints(1, 16)
    choice = (size, fp8, generation(CPU))
    tree = TreeAttention(heads, q.dtype, tree_tiles(*choice), table, tokens, window)
    tree(q, keys, keys, q, variant)
    PromptAttention(heads, prompt_tiles(*choice), table)(q, keys, keys, q, variant)


def streamed_attention(query_heads, kv_heads, window, softcap):
    heads = Heads(query_heads, kv_heads, 128)
    q = floats(64, heads.query, heads.size)
    tree = StreamedTreeAttention(heads, q.dtype, ints(1, 16), len(q), window)
    tree(q, q, q, q, Variant(window, softcap))


def experts(kind, *token_counts):
    shape = Shape(kind, count=8, hidden=1088, units=1088, group=32)
    parts = RandomLayer(shape, DTYPE, CPU, alike=True)
    layer = parts.build(FusedExperts)
    for tokens in token_counts:
        layer.add_to(floats(tokens, shape.hidden), parts.norm)


def routing(count, tokens):
    """The router's tiles grow with the number of experts, unlike the products'."""
    shape = Shape("float", count=count, top=8, hidden=1088, units=64)
    parts = RandomLayer(shape, DTYPE, CPU, alike=True)
    parts.build(FusedExperts).add_to(floats(tokens, shape.hidden), parts.norm)


def recurrence():
    """A step of a short span and a long one."""
    heads = QWEN3_5_9B
    runs = in_place([1, 99])
    run_step(
        FusedRecurrence(heads, CPU, 100),
        runs,
        random_inputs(heads, 100, DTYPE, CPU),
        random_weights(heads, DTYPE, CPU),
        random_states(heads, runs, DTYPE, CPU),
    )


def gated_linear(*token_counts):
    layer = FusedLinear(floats(2 * MLP, HIDDEN), None)
    # Where no kernel of ours suits, torch would really multiply, which takes a CPU up to a minute.
    with patch.object(CublasLinear, "__call__", lambda layer, x, out=None: floats(len(x), 2 * MLP)):
        for tokens in token_counts:
            layer.gated(floats(tokens, HIDDEN), Norm(floats(HIDDEN), 1e-5))


def plain_linear(outputs, *token_counts):
    layer = FusedLinear(floats(outputs, HIDDEN), None)
    for tokens in token_counts:
        layer.add_to(floats(tokens, outputs), floats(tokens, HIDDEN))


def quantized_linear(kind, group, *token_counts):
    layer = FusedQuantizedLinear(blank_matrix(kind, group, lines=6144), None)
    for tokens in token_counts:
        layer.gated(floats(tokens, HIDDEN), Norm(floats(HIDDEN), 1e-5))


def blank_matrix(kind, group, lines=256):
    bits = int(kind[-1])
    words = ints(lines, HIDDEN * bits // 32)
    scales = torch.ones(lines, ceil_div(HIDDEN, group))
    if kind.startswith("int"):
        return Quantized(words, scales.half(), scales.byte(), bits, group)
    if kind == "fp4":
        scales = scales.to(torch.float8_e4m3fn if group == 16 else torch.bfloat16)
        return Quantized(words, scales, None, bits, group, factors=torch.ones(lines))
    return Quantized(words, scales, None, bits, group)


def rounded_linear(*token_counts):
    matrix = Quantized(ints(HIDDEN, HIDDEN // 4), torch.ones(HIDDEN, 1), None, 8, WHOLE_ROW)
    layer = FusedRoundedLinear(matrix._replace(rounding=Rounding()), None)
    for tokens in token_counts:
        x = floats(tokens, HIDDEN)
        layer.add_to(x, x)
        layer.gated(x, Norm(floats(HIDDEN), 1e-5))


def adapters(rank, tokens):
    """Beside Llama's queries, keys and values, and then beside its gate."""
    batch = FusedAdapters(1, tokens, CPU)
    x = floats(tokens, HIDDEN)
    qkv = Factors(floats(1, 3, rank, HIDDEN), floats(1, 6144, rank), (0, 4096, 5120, 6144))
    batch.add(floats(tokens, 6144), x, qkv)
    gate_up = Factors(floats(1, 2, rank, HIDDEN), floats(1, 28672, rank), (0, 14336, 28672))
    batch.add_and_gate(floats(tokens, 28672), x, gate_up, gelu=False)


def elementwise():
    x = floats(1, HIDDEN)
    norm.rms_norm(x, floats(HIDDEN), 1e-5)
    norm.add_normed(x, x, x, floats(3, HIDDEN), 1e-5, 1.0)
    activation.gate_mul(x)
    activation.soft_cap(x, 30.0)
    for to_buffer in (True, False):
        rows.move_rows([ints(2, 16)], ints(1), ints(1, 16), to_buffer)
    gather_pages(ints(1, 16), ints(1), ints(2), ints(16))


def rotation(fp8):
    keys = floats(1, 8, 128).to(torch.float8_e4m3fn if fp8 else DTYPE)
    rotations = torch.empty(1, 128)
    qkv = floats(1, 48 * 128)
    rope.rope_store(qkv, ints(1), ints(1), rotations, floats(2, 128), 1e-5, keys, keys)


def draws():
    logits = floats(1, VOCAB)
    sampling.mask(logits, ints(1), ints(1, VOCAB // 32))
    sampling.pick_in_nucleus(logits, ints(1, FIELDS), torch.empty(1), torch.ones(1, 2), ints(1, 16))
