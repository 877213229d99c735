"""The loop and the scheduler, over a fake model."""

import random
from array import array
from itertools import groupby, product

import pytest
from fake_runner import (
    BAD_TOKEN,
    IMAGE_TOKEN,
    MOSTLY_LOOPS,
    ONLY_LOOPS,
    VOCAB,
    as_read,
    expected,
    fake,
    prefix_hashes,
    prompt_of,
)
from msgspec.structs import replace

from driver import job
from radixlm_srt.common.errors import RequestError
from radixlm_srt.common.images import PlacedImage
from radixlm_srt.scheduler import loads, states, windows
from radixlm_srt.scheduler.image_spans import check_images_fit


def random_prompt(rng, texts, pool):
    """All or the beginning of an earlier text, and perhaps some more tokens."""
    base = rng.choice(texts)
    kept = rng.choice([len(base), rng.randint(1, len(base))])
    added = [rng.randrange(VOCAB) for _ in range(rng.choice([0, 2, 12]))]
    longest = min(pool - 1, 60)
    prompt = (base[:kept] + added)[:longest]
    if rng.random() < 0.03:
        prompt[-1] = BAD_TOKEN
    return prompt


def random_job(rng, job_id, prompt, pool):
    return job(
        job_id,
        prompt,
        max_tokens=rng.randint(0, min(pool - len(prompt), 25)),
        seed=rng.choice([0, 1, MOSTLY_LOOPS, MOSTLY_LOOPS]),
        stop_ids=frozenset(rng.choice([[], [], [1]])),
        prompt_logprobs=rng.choice([None, None, None, 0]),
        prompt_logprobs_start=rng.randint(1, len(prompt)),
        cache_salt=rng.choice(["", "", "", "other"]),
        priority=rng.choice([0, 0, 0, -1]),
        lease=rng.choice(["", "", "a", "b", "c"]),
    )


def with_images(rng, each, both_ways):
    """Make an image of each whole run of image tokens. There are three of every size."""
    images = []
    start = 0
    for token, run in groupby(prompt_of(each)):
        end = start + len(list(run))
        if token == IMAGE_TOKEN:
            file = bytes([rng.choice([0, 0, 0, 1, 2]), end - start])
            images.append(PlacedImage(file, ((start, end),), both_ways=both_ways, file=file))
        start = end
    return replace(each, images=tuple(images))


def add_image_tokens(rng, prompt, pool):
    if rng.random() < 0.5 and BAD_TOKEN not in prompt:
        return (prompt + [0] + [IMAGE_TOKEN] * rng.choice([1, 4]) + [1, 2])[: min(pool - 1, 60)]
    return prompt


def fits(each, limits):
    try:
        check_images_fit(each.images, limits)
    except RequestError:
        return False
    return True


def check_result(each, result, aborted):
    """A job's result is what the model would give it alone."""
    prompt = prompt_of(each)
    tokens = expected(each)
    if result.finish == "abort":
        assert each.id in aborted
        assert result.tokens == tokens[: len(result.tokens)]
        return
    if BAD_TOKEN in prompt and each.max_tokens:
        assert result.finish == "error"
        return
    assert result.tokens == tokens
    assert result.finish == ("stop" if tokens and tokens[-1] in each.stop_ids else "length")
    scores = list(zip(prompt[1:], prefix_hashes(as_read(each), each.cache_salt), strict=False))
    wanted = [] if each.prompt_logprobs is None else scores[each.prompt_logprobs_start - 1 :]
    assert [(score.token_id, score.logprob) for score in result.prompt_logprobs] == wanted


def random_windows(rng, monkeypatch):
    monkeypatch.setattr(windows, "MARGIN", rng.choice([0, 3]))
    monkeypatch.setattr(windows, "SLIDE_EVERY", rng.choice([1, 4]))
    window = rng.choice([1, 2, 5, 12])
    size = windows.most_held(window) + rng.choice([1, 10, 40, 200])
    return {"window": window, "window_tokens": size}


def random_states(rng, monkeypatch):
    monkeypatch.setattr(states, "SAVE_EVERY", rng.choice([7, 4096]))
    monkeypatch.setattr(states, "SPARES_BACK", (2, 8))
    monkeypatch.setattr(states, "LEAST_GAIN", rng.choice([1, 4]))
    return {"states": rng.choice([2, 3, 8, 60]), "speculate": 0}


def random_host(rng, monkeypatch, second_pool):
    monkeypatch.setattr(loads, "LEAST_GAIN", rng.choice([1, 1, 4]))
    extras = rng.choice([1, 8, 300, 300]) if second_pool else 0
    return {"host_tokens": rng.choice([10, 80, 300]), "host_extras": extras, "prefix_cache": True}


SECOND_POOLS = [random_windows, random_states]


@pytest.mark.parametrize(
    ("seed", "second_pool", "has_host", "has_images"),
    [
        *product(range(200), [None], [False], [False]),
        *product(range(70), SECOND_POOLS, [False], [False]),
        *product(range(60), [None, *SECOND_POOLS], [True], [False]),
        *product(range(6), [None, *SECOND_POOLS], [False, True], [True]),
    ],
)
def test_no_mechanism_changes_the_output(seed, second_pool, has_host, has_images, monkeypatch):
    monkeypatch.setattr("radixlm_srt.scheduler.speculation.FIRST_MATCH", 2)
    monkeypatch.setattr("radixlm_srt.scheduler.drafts.SEARCH_EVERY", 2)
    rng = random.Random(seed)
    pool = rng.choice([24, 40, 60] if has_host else [24, 40, 100, 400])
    options = {
        "rows": rng.choice([1, 3, 16]),
        "step_tokens": rng.choice([1, 5, 16, 200]),
        "overlap": rng.random() < 0.7,
        "prefix_cache": rng.random() < 0.8,
        "speculate": (0, 0, 1, 5)[seed % 4],
    }
    if second_pool:
        options |= second_pool(rng, monkeypatch)
    if has_host:
        options |= random_host(rng, monkeypatch, second_pool)
    if has_images:
        options["image_tokens"] = rng.choice([5, 12, 100])
        both_ways = rng.random() < 0.5
    driver = fake(kv_tokens=pool, **options)
    if has_host:
        driver.runner.copy_speed = rng.choice([0.1, 0.5, 1])
    texts = [[0]]
    jobs = []
    aborted = set()
    while len(jobs) < 30:
        for _ in range(rng.choice([0] * (12 if has_host else 3) + [1, 6])):
            prompt = random_prompt(rng, texts, pool)
            if has_images:
                prompt = add_image_tokens(rng, prompt, pool)
            each = random_job(rng, len(jobs), prompt, pool)
            if has_images:
                each = with_images(rng, each, both_ways)
                if not fits(each, driver.scheduler.limits):
                    continue
            jobs.append(each)
            if BAD_TOKEN not in prompt:
                texts.append(prompt + expected(each))
            driver.add(each)
        if jobs and rng.random() < 0.1:
            victim = rng.choice(jobs[-8:])
            aborted.add(victim.id)
            driver.scheduler.abort(victim.id)
        if (
            has_host and (under_way := driver.scheduler.host.loads.under_way) and rng.random() < 0.2
        ):  # in mid-copy
            victim = rng.choice(under_way).waiters[0].job
            aborted.add(victim.id)
            driver.scheduler.abort(victim.id)
        if rng.random() < 0.05:
            driver.scheduler.end_leases([rng.choice("abc")])
        if rng.random() < 0.02:
            driver.scheduler.flush()
        driver.runner.end_decodes(chance=0.3)
        driver.step()
    driver.run()

    for each in jobs:
        check_result(each, driver.results[each.id], aborted)


@pytest.mark.parametrize("step_tokens", [7, 100, 1000])
@pytest.mark.parametrize("tail", [0, 3])
def test_requests_that_arrive_together_compute_their_prefix_once(step_tokens, tail):
    driver = fake(1000, step_tokens=step_tokens)
    results = driver.run(*(job(i, [*range(100, 200), *[i] * tail], 1) for i in range(8)))
    assert driver.runner.computed == (100 + 8 * tail if tail else 100 + 7)
    assert [result.cached for result in results] == [0] + [100 if tail else 99] * 7


def test_outputs_are_cached_and_salts_part_them():
    driver = fake()
    (first,) = driver.run(job(0, [1, 2, 3], 10))
    follow_up = [1, 2, 3, *first.tokens, 4]
    same, other = driver.run(job(1, follow_up, 1), job(2, follow_up, 1, cache_salt="other"))
    assert (same.cached, other.cached) == (12, 0)


def test_eviction_trims_the_least_recently_used():
    driver = fake(100)
    old = [6] * 40
    new = [7] * 40
    for prompt in (old, new, old, [8] * 30):
        driver.run(job(0, prompt, 1))
    tree = driver.scheduler.cache.tree
    assert tree.match_length(array("i", old), salt="") == 40
    assert tree.match_length(array("i", new), salt="") == 30


def test_prefill_is_chunked_and_mixed_with_decode():
    driver = fake(step_tokens=16)
    driver.add(job(0, [1], 20))
    driver.step()
    driver.run(job(1, [2] * 40, 1))
    lengths = [[span.end - span.start for span in step.spans] for step in driver.runner.steps]
    assert lengths[1:4] == [[1, 15], [1, 15], [1, 10]]


def test_max_tokens_is_not_reserved():
    driver = fake(512)
    jobs = [job(i, [i + 10] * 4, 200) for i in range(8)]
    assert [result.tokens for result in driver.run(*jobs)] == [expected(each) for each in jobs]
    assert len(driver.runner.steps[0].spans) == 8
    assert 0 < driver.scheduler.stats().preemptions < 20


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_each_token_takes_one_forward_pass(count, overlap):
    driver = fake(overlap=overlap)
    (result,) = driver.run(job(0, [1, 2, 3], count))
    assert len(result.tokens) == len(driver.runner.steps) == count


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("steps", range(6))
def test_an_abort_at_each_step_with_a_newcomer_behind_it(steps, overlap):
    driver = fake(8, rows=1, overlap=overlap)
    driver.add(job(0, [1, 2, 3], 3))
    for _ in range(steps):
        driver.step()
    driver.scheduler.abort(0)
    driver.scheduler.abort(0)
    newcomer = job(1, [4, 3, 2, 1], 4)
    assert driver.run(newcomer)[0].tokens == expected(newcomer)
    steps_to_finish = 4 if overlap else 3
    assert driver.results[0].finish == ("abort" if steps < steps_to_finish else "length")


def test_the_next_forward_pass_is_queued_before_the_last_token_is_read():
    driver = fake()
    driver.add(job(0, [1], 5))
    driver.step()
    driver.step()
    assert len(driver.runner.steps) == 2
    assert len(driver.results[0].tokens) == 1


def test_a_request_completes_or_is_refused_and_blocks_nobody():
    driver = fake(256)
    for count in range(240, 261):
        big, small = driver.run(job(0, [3] * 10, count), job(1, [4], 2))
        wanted = ("length", count) if count <= 246 else ("error", 0)
        assert (big.finish, len(big.tokens)) == wanted
        assert len(small.tokens) == 2


def test_drafts_save_steps_and_back_off(monkeypatch):
    def run(count, seed, prompt, step_tokens=1024):
        driver = fake(kv_tokens=2500, rows=32, step_tokens=step_tokens, speculate=8)
        jobs = [job(i, [3] * i + prompt, 60, seed=seed) for i in range(count)]
        assert [result.tokens for result in driver.run(*jobs)] == list(map(expected, jobs))
        return len(driver.runner.steps), driver.scheduler.stats()

    looping = [0, 1, 2] * 10
    steps, stats = run(count=1, seed=ONLY_LOOPS, prompt=looping)
    assert steps == 60 - stats.accepted_tokens < 10

    steps, _ = run(count=1, seed=ONLY_LOOPS, prompt=looping, step_tokens=6)
    assert steps < 20  # A draft is cut to fit.

    _, stats = run(count=17, seed=ONLY_LOOPS, prompt=looping)
    assert stats.drafted_tokens == 0

    # Every pair of tokens is in this prompt, and the model does not follow it.
    monkeypatch.setattr("radixlm_srt.scheduler.speculation.FIRST_MATCH", 2)
    _, stats = run(count=1, seed=0, prompt=random.Random(0).choices(range(VOCAB), k=300))
    assert 0 < stats.drafted_tokens < 12 * 8


def test_healing_needs_no_vocabulary_for_grammars():
    assert fake().run(job(0, [4, 5], 3, first_mask=bytes(8)))[0].finish == "length"
