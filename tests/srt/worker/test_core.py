"""KV ownership and overlap races on a tiny model, with NaN in every free slot."""

import json
import random

import pytest
import torch

from driver import job
from harness import load
from radixlm_srt.worker.logprobs import ROWS_AT_ONCE
from tiny import random_ids, reference_logprobs, reference_model


def solo(model, *jobs):
    driver = load(model, overlap=False, prefix_cache=False)
    return [driver.run(each)[0].tokens for each in jobs]


@pytest.mark.parametrize("length", [1, 16, 17, 256])
def test_a_wholly_cached_prompt(tiny_model, length):
    driver, each = load(tiny_model), job(0, random_ids(random.Random(0), length), 6)
    (cold,), (cached,) = driver.run(each), driver.run(each)
    assert (cold.cached, cached.cached) == (0, length - 1)
    assert [cold.tokens] == [cached.tokens] == solo(tiny_model, each)


def test_identical_prompts_while_others_churn_the_pool(tiny_model):
    rng = random.Random(0)
    twin = random_ids(rng, 30)
    jobs = [
        job(i, twin if i % 4 < 2 else random_ids(rng, 40), rng.randint(1, 30)) for i in range(24)
    ]
    results = load(tiny_model, kv_tokens=160, step_tokens=50).run(*jobs)
    assert [result.tokens for result in results] == solo(tiny_model, *jobs)


def test_a_prompt_one_short_of_the_context(tiny_model):
    each = job(0, random_ids(random.Random(0), 63), 1)
    assert [load(tiny_model, kv_tokens=64).run(each)[0].tokens] == solo(tiny_model, each)


def test_a_penalised_request_joins_a_running_batch(tiny_model):
    driver, joiner = load(tiny_model), job(9, [5, 6, 7], 60, frequency_penalty=2)
    driver.add(*(job(i, [10 + i], 40) for i in range(3)))
    for _ in range(5):
        driver.step()
    assert (
        [driver.run(joiner)[0].tokens]
        == solo(tiny_model, joiner)
        != solo(tiny_model, job(9, [5, 6, 7], 60))
    )


def test_eight_streams_in_a_pool_that_preempts(tiny_model):
    options = {"temperature": 1, "top_p": 0.9, "presence_penalty": 1, "logprobs": 1}
    grammar = json.dumps({"grammars": [{"lark_grammar": "start: /([0-9]{3}the lazy dog){99}/"}]})
    jobs = [
        job(i, [10 + i] * 5, 200, seed=i, grammar=grammar if i in (1, 6) else None, **options)
        for i in range(8)
    ]
    driver = load(tiny_model, kv_tokens=512)
    results = driver.run(*jobs)
    assert driver.scheduler.stats().preemptions
    assert [result.tokens for result in results] == solo(tiny_model, *jobs)
    assert all(
        [logprob.token_id for logprob in result.logprobs] == result.tokens for result in results
    )


def test_nan_logits_fail_only_their_request(tiny_model):
    driver, prefix = load(tiny_model), random_ids(random.Random(0), 50)
    driver.runner.model.embedding[299] = torch.nan
    driver.run(job(0, [*prefix, 3], 1))
    good = [job(i, [*prefix, i], 5, temperature=1) for i in (4, 5)]
    first, bad, second = driver.run(
        good[0], job(0, [*prefix, 299, 7], 5, top_p=0.5, temperature=1), good[1]
    )
    assert (bad.finish, bad.tokens) == ("error", [])
    assert [first.tokens, second.tokens] == solo(tiny_model, *good)


@pytest.mark.parametrize("together", [True, False])
def test_a_nan_that_reached_the_cache_fails_nobody_else(tiny_model, together):
    driver, prefix = load(tiny_model), random_ids(random.Random(0), 50)
    driver.runner.model.embedding[299] = torch.nan
    bad, good = (
        job(0, [*prefix, 299, 3], 0),
        job(1, [*prefix, 4, 5], 5, prompt_logprobs=0, prompt_logprobs_start=40),
    )
    if not together:
        driver.run(bad)
    for _ in range(3):
        result = driver.run(*[bad] * together, good)[-1]
        assert ([result.tokens], len(result.prompt_logprobs)) == (solo(tiny_model, good), 12)
    assert together or result.cached == 39


def test_prompts_are_scored_in_chunks_cold_and_cached(tiny_model):
    driver, reference, rng = (
        load(tiny_model, kv_tokens=4096),
        reference_model(tiny_model),
        random.Random(0),
    )
    prompts, widths, logits = (
        [random_ids(rng, 700) for _ in range(3)],
        [],
        driver.runner.model.logits,
    )
    driver.runner.model.logits = lambda hidden: widths.append(len(hidden)) or logits(hidden)
    for start in (1, 1, 600):
        jobs = [
            job(i, prompt, 0, prompt_logprobs=2, prompt_logprobs_start=start)
            for i, prompt in enumerate(prompts)
        ]
        for prompt, result in zip(prompts, driver.run(*jobs), strict=True):
            scores = torch.tensor([score.logprob for score in result.prompt_logprobs])
            torch.testing.assert_close(
                scores, reference_logprobs(reference, prompt)[start - 1 :], atol=1e-3, rtol=0
            )
            assert (result.cached, result.tokens) == (start - 1, [])
    assert max(widths) == ROWS_AT_ONCE
