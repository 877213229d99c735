"""KV ownership and overlap races on a tiny model, with NaN in every free slot."""

import random

import pytest
import torch

from driver import job, lark
from harness import load
from radixlm_srt.worker.logprobs import ROWS_AT_ONCE
from tiny import random_ids, reference_logprobs, reference_model

NAN_TOKEN = 299


def solo(model, *jobs):
    """The tokens that each job gets when it runs alone, with no cache and no overlap."""
    driver = load(model, overlap=False, prefix_cache=False)
    return [driver.run(each)[0].tokens for each in jobs]


def tokens_of(results):
    return [result.tokens for result in results]


def load_with_a_nan_token(model):
    driver = load(model)
    driver.runner.model.embedding[NAN_TOKEN] = torch.nan
    return driver


def record_logit_rows(model):
    """Returns a list that gains the number of rows in each call for logits."""
    counts = []
    logits = model.logits

    def recording(hidden):
        counts.append(len(hidden))
        return logits(hidden)

    model.logits = recording
    return counts


@pytest.mark.parametrize("length", [1, 16, 17, 256])
def test_a_wholly_cached_prompt(tiny_model, length):
    driver = load(tiny_model)
    repeated = job(0, random_ids(random.Random(0), length), 6)
    (cold,) = driver.run(repeated)
    (cached,) = driver.run(repeated)
    (alone,) = solo(tiny_model, repeated)
    assert cold.cached == 0
    assert cached.cached == length - 1
    assert cold.tokens == alone
    assert cached.tokens == alone


def test_identical_prompts_while_others_churn_the_pool(tiny_model):
    rng = random.Random(0)
    twin = random_ids(rng, 30)
    jobs = []
    for i in range(24):
        prompt = twin if i % 4 < 2 else random_ids(rng, 40)
        jobs.append(job(i, prompt, rng.randint(1, 30)))
    driver = load(tiny_model, kv_tokens=160, step_tokens=50)
    results = driver.run(*jobs)
    assert tokens_of(results) == solo(tiny_model, *jobs)


def test_a_prompt_one_short_of_the_context(tiny_model):
    longest = job(0, random_ids(random.Random(0), 63), 1)
    results = load(tiny_model, kv_tokens=64).run(longest)
    assert tokens_of(results) == solo(tiny_model, longest)


def test_a_penalised_request_joins_a_running_batch(tiny_model):
    driver = load(tiny_model)
    driver.add(*(job(i, [10 + i], 40) for i in range(3)))
    for _ in range(5):
        driver.step()
    penalised = job(9, [5, 6, 7], 60, frequency_penalty=2)
    unpenalised = job(9, [5, 6, 7], 60)
    joined = tokens_of(driver.run(penalised))
    assert joined == solo(tiny_model, penalised)
    assert joined != solo(tiny_model, unpenalised)


def test_eight_streams_in_a_pool_that_preempts(tiny_model):
    options = {"temperature": 1, "top_p": 0.9, "presence_penalty": 1, "logprobs": 1}
    grammar = lark("start: /([0-9]{3}the lazy dog){99}/")
    grammars = {1: grammar, 6: grammar}
    jobs = [job(i, [10 + i] * 5, 200, seed=i, grammar=grammars.get(i), **options) for i in range(8)]
    driver = load(tiny_model, kv_tokens=512)
    results = driver.run(*jobs)
    assert driver.scheduler.stats().preemptions
    assert tokens_of(results) == solo(tiny_model, *jobs)
    for result in results:
        assert [score.token_id for score in result.logprobs] == result.tokens


def test_nan_logits_fail_only_their_request(tiny_model):
    driver = load_with_a_nan_token(tiny_model)
    prefix = random_ids(random.Random(0), 50)
    driver.run(job(0, [*prefix, 3], 1))
    good = [job(i, [*prefix, i], 5, temperature=1) for i in (4, 5)]
    bad = job(0, [*prefix, NAN_TOKEN, 7], 5, top_p=0.5, temperature=1)
    first, failed, second = driver.run(good[0], bad, good[1])
    assert failed.finish == "error"
    assert failed.tokens == []
    assert [first.tokens, second.tokens] == solo(tiny_model, *good)


@pytest.mark.parametrize("together", [True, False])
def test_a_nan_that_reached_the_cache_fails_nobody_else(tiny_model, together):
    driver = load_with_a_nan_token(tiny_model)
    prefix = random_ids(random.Random(0), 50)
    bad = job(0, [*prefix, NAN_TOKEN, 3], 0)
    good = job(1, [*prefix, 4, 5], 5, prompt_logprobs=0, prompt_logprobs_start=40)
    if not together:
        driver.run(bad)
    jobs = [bad, good] if together else [good]
    for _ in range(3):
        result = driver.run(*jobs)[-1]
        assert [result.tokens] == solo(tiny_model, good)
        assert len(result.prompt_logprobs) == 12
    if not together:
        assert result.cached == 39


def test_prompts_are_scored_in_chunks_cold_and_cached(tiny_model):
    driver = load(tiny_model, kv_tokens=4096)
    reference = reference_model(tiny_model)
    rng = random.Random(0)
    prompts = [random_ids(rng, 700) for _ in range(3)]
    row_counts = record_logit_rows(driver.runner.model)
    for start in (1, 1, 600):
        options = {"prompt_logprobs": 2, "prompt_logprobs_start": start}
        jobs = [job(i, prompt, 0, **options) for i, prompt in enumerate(prompts)]
        results = driver.run(*jobs)
        for prompt, result in zip(prompts, results, strict=True):
            scores = torch.tensor([score.logprob for score in result.prompt_logprobs])
            wanted = reference_logprobs(reference, prompt)[start - 1 :]
            torch.testing.assert_close(scores, wanted, atol=1e-3, rtol=0)
            assert result.cached == start - 1
            assert result.tokens == []
    assert max(row_counts) == ROWS_AT_ONCE
