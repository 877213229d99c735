"""The families with experts, windows and states on a GPU's tuned path, at their real head sizes."""

import random

import pytest
import torch

from driver import job
from families import HYBRIDS, make_kind, reference
from harness import load
from quantizers import LARGE_PROJECTIONS, quantize_layers
from tiny import random_ids, reference_logprobs

pytestmark = pytest.mark.gpu

WINDOW = 128
WIDE = {"hidden_size": 256, "intermediate_size": 384}
GEMMA4 = {"head_dim": 256, "global_head_dim": 512, "sliding_window": WINDOW}
HYBRID = {
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# The heads of a published model of each kind, or one KV head's share of them.
SHAPES = {
    "qwen3_moe": {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128},
    "gpt_oss": {
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "sliding_window": WINDOW,
    },
    "gemma3": {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 1024,  # Its norms' weights are near 2.
        "sliding_window": WINDOW,
    },
    "gemma4_experts": {"num_attention_heads": 8, "num_key_value_heads": 4, **GEMMA4},
    "gemma4_small": {"num_attention_heads": 8, "num_key_value_heads": 1, **GEMMA4},
    "qwen3_5": HYBRID | {"num_key_value_heads": 2, "linear_num_value_heads": 6},
    "qwen3_5_moe": HYBRID,
    "qwen3_next": HYBRID | {"num_experts": 512, "num_experts_per_tok": 10},
}
ON_GPU = {"device": "cuda", "dtype": "bfloat16", "max_running": 4, "step_tokens": 256}


@pytest.mark.parametrize(
    ("kind", "format_name"),
    [
        ("qwen3_moe", None),
        ("qwen3_moe", "awq"),
        ("gpt_oss", "mxfp4"),
        ("gemma3", None),
        ("gemma4_experts", None),
        ("gemma4_small", None),
        ("qwen3_5", None),
        ("qwen3_5", "awq"),
        ("qwen3_5_moe", "fp8-block"),
        ("qwen3_next", None),
    ],
)
def test_a_family_is_as_exact_as_transformers_in_16_bits(tmp_path, kind, format_name):
    folder = make_kind(tmp_path / "model", kind, **WIDE | SHAPES[kind])
    rounded = quantize_layers(folder, format_name, LARGE_PROJECTIONS) if format_name else folder
    driver = load(folder, kv_tokens=1280, state_slots=16, **ON_GPU)
    assert driver.runner.graphs
    exact_model = reference(rounded, torch.float32, driver.runner.device)
    their_model = reference(rounded, torch.bfloat16, driver.runner.device)

    def run_and_compare(phase, prompts, tokens):
        options = {"temperature": 1, "logprobs": 0}
        results = driver.run(*(job(i, ids, tokens, **options) for i, ids in enumerate(prompts)))
        for prompt, result in zip(prompts, results, strict=True):
            ids = prompt + result.tokens
            exact = reference_logprobs(exact_model, ids)
            ours = torch.tensor([score.logprob for score in result.logprobs])
            # Medians, since rounding may send a token to another expert.
            our_error = (ours - exact[-tokens:]).abs().median()
            their_error = (reference_logprobs(their_model, ids) - exact).abs().median()
            print(f"{kind} {phase}: errors of {our_error:.4f}, and {their_error:.4f} in theirs")
            assert our_error < 3 * their_error
        return [result.cached for result in results]

    rng = random.Random(0)
    trunk = random_ids(rng, 4 * WINDOW + 9)
    assert run_and_compare("cold and chunked", [trunk], tokens=48) == [0]
    kept = len(trunk) - 1 if kind in HYBRIDS else len(trunk)  # A state is saved before the end.
    assert run_and_compare("cached", [trunk + random_ids(rng, 5)], tokens=48)[0] >= kept

    trunk = random_ids(rng, 3 * WINDOW + 1)
    forks = [trunk + random_ids(rng, count) for count in (1, 7, 140)]
    assert min(run_and_compare("forked", forks, tokens=48)[1:]) >= len(trunk)

    run_and_compare("preempted", [random_ids(rng, 290) for _ in range(4)], tokens=64)
    assert driver.scheduler.stats().preemptions
