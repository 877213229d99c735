"""Every kernel compiles for each kind of card, and fits it. No GPU is needed.

A compile takes up to a second, so each kernel is tried at one or two sizes. With
RADIXLM_COMPILE_ALL set, every tile in the tables is.
"""

import os
import re
from pathlib import Path

import pytest
from cross_compile import CARDS, KIB, compile_for

import radixlm_kernels
from radixlm_kernels.attention.tiles import tree_tiles
from radixlm_kernels.launch import HOPPER
from radixlm_kernels.linear.streamed_plan import PLAIN_PAIR_SIZES

H100 = 90
HOPPER_ONLY = {"linear/streamed.cu", "attention/tree_streamed.cu"}
REGISTERS = 2**16  # of a multiprocessor
TENSOR_COLUMNS = 512  # of the memory in which sm100 keeps its products
# Blocks that are two to a multiprocessor also leave room for what the driver keeps.
HOPPER_HALF_BYTES = 113 * KIB
# A few numbers may be put aside. float8 keys are widened in registers, which leaves fewer.
MOST_SPILLED_BYTES = {"attention": 64, "fp8 attention": 128, "recurrence": 128, "streamed": 16}
WAITS = 2  # in attention: one for the scores, and one for the sums

# Query heads, KV heads, their size, and the window.
LLAMA = (32, 8, 128, 0)
GPT_OSS = (64, 8, 64, 128)
GEMMA_LOCAL = (16, 8, 256, 1024)
GEMMA_GLOBAL = (16, 2, 512, 0)
ONE_KV_HEAD = [(64, 1, 128, 0), (32, 1, 256, 0), (16, 1, 512, 0)]  # One token fills a tile.

STREAMED_MATRICES = [("int4", 32), ("int8", 16), ("fp8", 128), ("fp4", 16), ("fp4", 32)]

EACH_KERNEL = [
    ("attention", *LLAMA, False),
    ("experts", "float", 1, 2048),
    ("recurrence",),
    ("gated_linear", 1, 32, 64, 128, 256, 2048),
    ("adapters", 16, 64),
    ("rotation", False),
    ("elementwise",),
    ("draws",),
]
# The tightest fits, on the card that was tuned and on one with the least shared memory.
TIGHT = {
    H100: [
        *(("attention", *kind, False) for kind in (GPT_OSS, GEMMA_LOCAL, GEMMA_GLOBAL)),
        ("experts", "mxfp4", 1),
        ("rounded_linear", 128, 256, 2048),
        ("plain_linear", 4096, 16, 256),
        *(("quantized_linear", *matrix, 128) for matrix in STREAMED_MATRICES),
        ("quantized_linear", "int4", 128, 256),
        ("streamed_attention", 32, 8, 0, 0.0),
        ("streamed_attention", 40, 8, 100, 30.0),
    ],
    89: [
        *(("attention", *kind, False) for kind in (GEMMA_LOCAL, GEMMA_GLOBAL)),
        ("attention", *GEMMA_GLOBAL, True),
    ],
}


def every_tile(capability):
    has_fp8 = capability >= 89
    calls = [("routing", 128, 8), ("routing", 128, 2048)]
    for kind in (LLAMA, GPT_OSS, GEMMA_LOCAL, GEMMA_GLOBAL):
        calls += [("attention", *kind, fp8) for fp8 in {False, has_fp8}]
    calls += [("attention", *kind, False) for kind in ONE_KV_HEAD]
    if has_fp8:
        calls.append(("rotation", True))
    for kind in ("float", "mxfp4", "fp8", "int4", "int8"):
        calls.append(("experts", kind, 1, 8, 64, 160, 2048))  # These reach each row of the tables.
    calls += [("adapters", rank, tokens) for rank in (8, 16, 64, 256) for tokens in (64, 2048)]
    if capability == H100:
        widths = range(16, 257, 16)
        sizes = (*widths, *PLAIN_PAIR_SIZES)
        calls += [("gated_linear", *sizes), ("rounded_linear", *sizes)]
        calls += [("plain_linear", outputs, *widths) for outputs in (4096, 6144)]
        calls += [("quantized_linear", *matrix, *widths) for matrix in STREAMED_MATRICES]
    return calls


def launched_kernels():
    """The name of each kernel that the source launches, but for Triton's quantised products."""
    package = Path(radixlm_kernels.__file__).parent
    programs = {path.relative_to(package).as_posix() for path in package.rglob("*.cu")}
    files = package.rglob("*.py")
    source = "\n".join(file.read_text() for file in files if "quantized" not in file.name)
    functions = re.findall(r"^@triton\.jit.*\ndef (\w+)", source, re.MULTILINE)
    return programs | {name for name in functions if re.search(rf"\b{name}\[", source)}


def is_triton(kernel):
    return not kernel["name"].endswith(".cu")


def check_attention(kernels, capability, size, fp8):
    attend, _, attend_prompts = kernels
    if capability in (89, H100):
        most = MOST_SPILLED_BYTES["fp8 attention" if fp8 and size <= 128 else "attention"]
        assert max(kernel["spilled"] for kernel in kernels) <= most
    if capability != H100:
        return
    if tree_tiles(size, fp8, HOPPER).blocks == 2:
        assert attend["shared"] <= HOPPER_HALF_BYTES
    if not fp8:
        assert attend["wgmmas"] and attend_prompts["wgmmas"]
    assert max(kernel["waits"] for kernel in kernels) <= WAITS


def check_experts(kernels, capability, kind):
    for product in (kernel for kernel in kernels if kernel["name"] == "product"):
        assert product["copies_ahead"]
        if capability == H100 and kind != "float":  # `hazard.finished` says why.
            assert product["products_left_running"] == ["0"]


def check_recurrence(kernels, capability):
    decode, _, solve, scan, _ = kernels
    assert scan["copies_ahead"]
    assert decode["spilled"] <= MOST_SPILLED_BYTES["recurrence"]
    if capability == H100:
        assert max(kernel["spilled"] for kernel in kernels) <= MOST_SPILLED_BYTES["recurrence"]
        # `hazard.finished` says why.
        assert solve["products_left_running"] == scan["products_left_running"] == ["0"]


@pytest.mark.parametrize("capability", CARDS)
def test_every_kernel_compiles_and_fits(capability):
    card = CARDS[capability]
    calls = EACH_KERNEL + TIGHT.get(capability, [])
    if os.environ.get("RADIXLM_COMPILE_ALL"):
        calls += every_tile(capability)
    by_call = compile_for(capability, calls)

    names = {kernel["name"] for kernels in by_call for kernel in kernels}
    left_out = set() if capability == H100 else HOPPER_ONLY
    assert names - {"round_inputs"} == launched_kernels() - left_out, (
        "A new kernel needs a call in launches.py."
    )

    for call, kernels in zip(calls, by_call, strict=True):
        for kernel in kernels:
            assert kernel["shared"] <= card.shared_memory, (call, kernel)
            assert kernel["tensor_columns"] <= TENSOR_COLUMNS, (call, kernel)
            if not is_triton(kernel):
                assert kernel["registers"] <= REGISTERS, (call, kernel)
                assert kernel["spilled"] <= MOST_SPILLED_BYTES["streamed"], (call, kernel)
                continue
            assert kernel["starts_early"] == kernel["awaits_inputs"], (call, kernel)
            assert card.generation >= HOPPER or not kernel["starts_early"], (call, kernel)
        match call:
            case ("attention", _, kv_heads, size, _, fp8) if kv_heads > 1:
                check_attention(kernels, capability, size, fp8)
            case ("experts", kind, *_):
                check_experts(kernels, capability, kind)
            case ("adapters", 16, _) if capability == H100:
                assert not any(kernel["spilled"] for kernel in kernels)
            case ("gated_linear", *_) if capability == H100:
                assert not any(kernel["spilled"] for kernel in kernels if is_triton(kernel))
            case ("recurrence",):
                check_recurrence(kernels, capability)


def test_one_tokens_attention_leaves_the_l1_cache_to_the_products():
    calls = [("attention", *kind, False, 1) for kind in (LLAMA, GEMMA_LOCAL)]
    for attend, *_ in compile_for(H100, calls):
        assert attend["shared"] <= 48 * KIB
