"""Speculation over a model. The scheduler's tests cover its races."""

import random
from array import array
from collections import Counter
from itertools import product

import pytest
import torch

from driver import job, lark
from harness import load
from radixlm_srt import Engine, SamplingParams, StartupError
from radixlm_srt.scheduler.speculation import Drafter
from tiny import REAL_MODEL, random_ids, reference_logits, reference_model

# With so few likely tokens, drafts are often right and often wrong.
FEW = dict.fromkeys((5, 6, 7), 12.0)


def propose(tokens, most, match):
    drafter = Drafter()
    drafter.match = match
    return drafter.propose(array("i", tokens), most).tolist()


def test_what_is_proposed():
    assert propose([1, 2, 3, 4, 5, 9, 1, 2], 3, match=2) == [3, 4, 5]
    assert propose([1, 2, 3, 4, 5, 9, 8, 2], 3, match=2) == propose([1], 3, match=2) == []
    assert propose([7, 1, 2, 1, 2], 5, match=2) == [1, 2, 1, 2, 1]
    assert propose([4, 3, 2, 1, 50, 9, 1, 60, 4, 3, 2, 1], 1, match=1) == [50]
    # The bytes of 1 are there, across two tokens.
    assert propose([1 << 8, 0, 9, 1], 1, match=1) == []


def grammar(pattern):
    return lark(f"start: /{pattern}/")


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": FEW},
        {"logit_bias": FEW, "temperature": 1, "logprobs": 2},
        {
            "logit_bias": FEW,
            "temperature": 0.7,
            "top_k": 3,
            "frequency_penalty": 0.3,
            "repetition_penalty": 1.1,
        },
        {"logit_bias": FEW, "temperature": 1, "min_tokens": 20, "stop_ids": frozenset({7})},
        {
            "logit_bias": {67: 6.0, 68: 6.0},
            "temperature": 1,
            "logprobs": 0,
            "grammar": grammar("([ab]{2,9}, the )+"),
        },
        {
            "logit_bias": {67: 9.0, 68: 9.0},
            "grammar": grammar("([ab]{2,9}[0-9])+x"),
            "close_within_budget": True,
        },
    ],
)
def test_the_output_is_that_without_speculation(tiny_model, options, overlap, keen):
    rng = random.Random(0)
    jobs = [job(i, random_ids(rng, 5 + i), 40, seed=i, **options) for i in range(6)]
    driver = load(tiny_model, speculate=4, overlap=overlap, kv_tokens=200)
    for ours, plain in zip(driver.run(*jobs), load(tiny_model).run(*jobs), strict=True):
        assert (ours.tokens, ours.finish, ours.forced) == (plain.tokens, plain.finish, plain.forced)
        wanted = pytest.approx([score.logprob for score in plain.logprobs], abs=1e-4)
        assert [score.logprob for score in ours.logprobs] == wanted
    stats = driver.scheduler.stats()
    assert 5 < stats.accepted_tokens < stats.drafted_tokens


def test_sampled_output_keeps_the_models_distribution(keen):
    """A chi-square test of three-token endings of a repeating text. Each has one token drafted."""
    driver = load(REAL_MODEL, dtype="float32", speculate=2)
    reference = reference_model(REAL_MODEL)
    choices = [32, 33]  # "0" and "1"
    prompt = random.Random(1).choices(choices, k=12)
    bias = dict.fromkeys(choices, 100.0)
    count = 160
    seen = Counter()
    for first in range(0, count, 16):
        seeds = range(first, first + 16)
        jobs = [job(i, prompt, 3, temperature=1, seed=i, logit_bias=bias) for i in seeds]
        seen.update(tuple(result.tokens) for result in driver.run(*jobs))
    statistic = 0
    for a, b in product((0, 1), repeat=2):
        logits = reference_logits(reference, [*prompt, choices[a], choices[b]])
        shares = torch.softmax(logits[-3:, choices], dim=1)
        for c in (0, 1):
            wanted = count * float(shares[0, a] * shares[1, b] * shares[2, c])
            statistic += (seen[choices[a], choices[b], choices[c]] - wanted) ** 2 / wanted
    stats = driver.scheduler.stats()
    assert stats.drafted_tokens == count
    assert count / 5 < stats.accepted_tokens < count * 4 / 5
    assert statistic < 24.3  # seven degrees of freedom, p = 0.001


def test_a_passage_is_copied_in_a_few_steps(real_engine):
    passage = (
        "The lighthouse on Skerry Point was built in 1871, "
        "after three ships were lost in a single winter there."
    )
    prompt = f"{passage}\n{passage}\n{passage[:30]}"
    params = SamplingParams(max_tokens=18, temperature=0)
    options = {"device": "cpu", "dtype": "float32", "kv_tokens": 512, "quiet": True}
    with Engine(REAL_MODEL, speculate=8, **options) as engine:
        assert engine.generate(prompt, params).text == real_engine.generate(prompt, params).text
        assert engine._frontend.core.stats.accepted_tokens >= 14


@pytest.mark.parametrize("value", [-1, 65, True, "4"])
def test_a_bad_draft_length_is_refused(tiny_model, value):
    with pytest.raises(StartupError, match="speculate must be an integer from 0 to 64"):
        Engine(tiny_model, speculate=value)


def test_processed_logprobs_are_those_without_speculation(tiny_model, keen):
    options = {"temperature": 0.7, "logprobs": 0, "processed_logprobs": True}
    jobs = [
        job(0, [5, 6], 30, logit_bias=FEW, **options),
        job(1, [5, 6], 30, grammar=grammar("([ab]{2,9}, the )+"), **options),
    ]
    driver = load(tiny_model, speculate=4)
    for ours, plain in zip(driver.run(*jobs), load(tiny_model).run(*jobs), strict=True):
        wanted = pytest.approx([score.logprob for score in plain.logprobs], abs=1e-4)
        assert [score.logprob for score in ours.logprobs] == wanted
    assert driver.scheduler.stats().accepted_tokens
