"""The pool of windows: what a request holds, where prefixes hit, and what is evicted first."""

import random

import pytest
from fake_runner import VOCAB, expected, fake, prompt_of

from driver import job
from radixlm_srt.scheduler import windows

WINDOW = 16
MARGIN = 4
HELD = WINDOW + MARGIN + 2


@pytest.fixture(autouse=True)
def small_margins(monkeypatch):
    monkeypatch.setattr(windows, "MARGIN", MARGIN)
    monkeypatch.setattr(windows, "SLIDE_EVERY", 2)


def windowed(window_tokens=160, **options):
    sizes = {"kv_tokens": 4000, "step_tokens": 32} | options
    return fake(window=WINDOW, window_tokens=window_tokens, **sizes)


def text(first, length):
    """Random tokens. Texts that differ in ``first`` share nothing."""
    rng = random.Random(first)
    return [first] + [rng.randrange(VOCAB) for _ in range(length - 1)]


def hits(driver, *jobs):
    results = driver.run(*jobs)
    assert [result.tokens for result in results] == [expected(each) for each in jobs]
    return [result.cached for result in results]


def test_requests_far_longer_than_the_pool_run_together():
    driver = windowed(window_tokens=4 * HELD + 40)
    hits(driver, *[job(i, text(10 + i, 300), 60) for i in range(4)])
    assert max(len(step.spans) for step in driver.runner.steps) == 4
    assert driver.scheduler.stats().preemptions == 0


def test_a_next_turn_hits_where_the_last_one_ended():
    driver = windowed()
    turn = job(0, text(10, 200), 50)
    hits(driver, turn, job(1, text(11, 400), 1))
    assert hits(driver, job(2, prompt_of(turn) + expected(turn) + [7, 7], 3)) == [249]


def test_a_turn_without_the_last_reply_hits_where_that_began():
    driver = windowed()
    prompt = text(10, 200)
    hits(driver, job(0, prompt, 200), job(1, text(11, 400), 1))
    assert hits(driver, job(2, [*prompt[:-2], 7, 7, 7], 3)) == [198]


def test_requests_in_the_queue_hit_where_they_branch():
    driver = windowed(window_tokens=120, rows=1)
    document = text(10, 203)
    jobs = [job(i, document + text(20 + i, 300), 2) for i in range(3)]
    assert hits(driver, *jobs) == [0, 203, 203]


def test_a_branch_whose_window_is_gone_misses_once():
    driver = windowed()
    document = text(10, 203)
    jobs = [job(i, document + text(20 + i, 300), 2) for i in range(3)]
    assert [hits(driver, each) for each in jobs] == [[0], [0], [203]]


def test_a_hit_falls_back_to_the_last_whole_window():
    driver = windowed()
    system = text(10, 100)
    document = system + text(11, 100)
    hits(driver, job(0, system, 1))
    hits(driver, job(1, document + text(20, 300), 1))
    assert hits(driver, job(2, document + text(21, 5), 1)) == [100]


@pytest.mark.parametrize(("lease", "cached"), [("program", 200), ("", 0)])
def test_a_programs_windows_are_evicted_last(lease, cached):
    driver = windowed()
    fork_point = text(10, 200)
    hits(driver, job(0, fork_point, 1, lease=lease))
    for i in range(12):
        hits(driver, job(1, text(20 + i, 60), 1))
    assert hits(driver, job(2, [*fork_point, 7], 1, lease=lease)) == [cached]
