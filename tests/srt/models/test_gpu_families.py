"""The families with experts, windows and states on a GPU's tuned path, at their real head sizes."""

import random

import pytest
import torch

from driver import job, lark
from families import HYBRIDS, reference
from harness import load
from real_heads import WINDOW, make_with_real_heads
from tiny import random_ids, reference_logprobs

pytestmark = pytest.mark.gpu

ON_GPU = {"device": "cuda", "dtype": "bfloat16", "max_running": 4, "step_tokens": 256}


@pytest.mark.parametrize(
    ("kind", "format_name"),
    [
        ("qwen3_moe", None),
        ("qwen3_moe", "awq"),
        ("mixtral", "gptq-act-order"),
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
    folder = tmp_path / "model"
    rounded = make_with_real_heads(folder, kind, format_name)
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


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt_oss", {"speculate": 4}),
        ("gemma4_experts", {"speculate": 4}),
        ("gpt_oss", {"kv_dtype": "fp8"}),
        ("gemma4_experts", {"kv_dtype": "fp8"}),
        ("qwen3_5", {"state_slots": 16}),
    ],
)
def test_scores_forced_runs_and_guesses_are_as_exact_as_on_a_cpu(tmp_path, kind, options, keen):
    folder = make_with_real_heads(tmp_path, kind)
    driver = load(folder, kv_tokens=2048, **ON_GPU, **options)
    grammar = lark("start: /([ab]{2,5}, the quick brown fox, ){4}/")
    asked = [
        {"prompt_logprobs": 0},
        {"grammar": grammar},
        {"logit_bias": dict.fromkeys([5, 6, 7], 100.0)},  # It repeats itself, so guesses hit.
    ]
    rng = random.Random(0)
    prompts = [random_ids(rng, 2 * WINDOW + 5) for _ in asked]
    jobs = [
        job(i, prompts[i], 60, temperature=1, seed=i, logprobs=0, **each)
        for i, each in enumerate(asked)
    ]
    results = driver.run(*jobs)
    assert results[1].forced
    assert bool(driver.scheduler.stats().accepted_tokens) == ("speculate" in options)

    exact_model = reference(folder, torch.float32, driver.runner.device)
    on_cpu = load(folder, dtype="bfloat16", **options)
    for prompt, result in zip(prompts, results, strict=True):
        ids = prompt + result.tokens
        ours = torch.tensor([each.logprob for each in result.prompt_logprobs + result.logprobs])
        (scored,) = on_cpu.run(job(0, ids, 0, prompt_logprobs=0))
        theirs = torch.tensor([each.logprob for each in scored.prompt_logprobs])
        exact = reference_logprobs(exact_model, ids)
        our_error = (ours - exact[-len(ours) :]).abs().median()
        assert our_error < 3 * (theirs - exact).abs().median()
