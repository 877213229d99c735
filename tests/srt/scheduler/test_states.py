"""The pool of recurrent states: where checkpoints are saved, and what then hits."""

import random

import pytest
from fake_runner import VOCAB, expected, fake, prompt_of

from driver import job
from radixlm_srt.frontend.jobs import fleeting_tokens


def hybrid(states=300, **options):
    return fake(states=states, **{"kv_tokens": 6000, "step_tokens": 128, "rows": 100} | options)


def text(first, length):
    """Random tokens. Texts that differ in ``first`` share nothing."""
    rng = random.Random(first)
    return [first] + [rng.randrange(VOCAB) for _ in range(length - 1)]


def hits(driver, *jobs):
    results = driver.run(*jobs)
    assert [result.tokens for result in results] == [expected(each) for each in jobs]
    return [result.cached for result in results]


@pytest.mark.parametrize("length", [50, 333])
def test_questions_that_arrive_together_compute_their_document_once(length):
    driver = hybrid()
    jobs = [job(i, text(10, length) + text(100 + i, 9), 2) for i in range(90)]
    assert hits(driver, *jobs) == [0] + [length] * 89
    assert driver.runner.computed == length + 90 * (9 + 1)


def test_questions_that_arrive_one_by_one_hit_from_the_third_on():
    driver = hybrid()
    jobs = [job(i, text(10, 333) + text(100 + i, 9), 2) for i in range(4)]
    assert [hits(driver, each) for each in jobs] == [[0], [0], [333], [333]]


def test_a_long_prompt_keeps_checkpoints_along_its_way(monkeypatch):
    monkeypatch.setattr("radixlm_srt.scheduler.states.SAVE_EVERY", 100)
    driver = hybrid()
    hits(driver, job(0, text(10, 333), 2))
    assert hits(driver, job(1, [*text(10, 333)[:250], 7, 7], 2)) == [200]


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("stop_ids", [frozenset(), frozenset([1])], ids=["length", "stop"])
def test_a_next_turn_goes_on_from_the_last_reply(overlap, stop_ids):
    driver = hybrid(overlap=overlap)
    turn = job(0, text(10, 60), 40, stop_ids=stop_ids)
    hits(driver, turn)
    history = prompt_of(turn) + expected(turn)
    (cached,) = hits(driver, job(1, [*history, 7, 7], 3))
    assert cached >= len(history) - 1


def test_a_turn_that_drops_the_thought_goes_on_from_where_that_opened():
    driver = hybrid()
    hits(driver, job(0, [*text(10, 60), 8, 9], 40, fleeting=2))
    assert hits(driver, job(1, [*text(10, 60), 7, 7, 7], 3)) == [60]


def test_choices_share_their_prompt():
    jobs = [job(i, text(10, 60), 5, seed=i) for i in range(4)]
    assert hits(hybrid(), *jobs) == [0, 59, 59, 59]


def test_a_select_shares_all_but_the_token_whose_logits_it_needs():
    scored = {"prompt_logprobs": 0, "prompt_logprobs_start": 60}
    jobs = [job(i, text(10, 60) + text(20 + i, 3), 0, **scored) for i in range(3)]
    assert hits(hybrid(), *jobs) == [0, 59, 59]


def test_a_running_request_needs_one_state():
    driver = hybrid(states=8)
    hits(driver, *[job(i, text(10 + i, 30), 20) for i in range(8)])
    assert max(len(step.spans) for step in driver.runner.steps) == 8


@pytest.mark.parametrize(("lease", "cached"), [("program", 60), ("", 0)])
def test_a_programs_checkpoint_is_evicted_last(lease, cached):
    driver = hybrid(states=6)
    hits(driver, job(0, text(10, 60), 0, lease=lease))
    for i in range(8):
        hits(driver, job(1, text(20 + i, 30), 2))
    assert hits(driver, job(2, [*text(10, 60), 7], 1, lease=lease)) == [cached]


@pytest.mark.parametrize(
    ("tail", "count"), [([], 0), ([8, 1], 2), ([8, 2, 9, 2], 4), ([8, 1, 1, 1, 1], 0)]
)
def test_only_a_thought_that_the_prompt_has_just_opened_is_fleeting(tail, count):
    assert fleeting_tokens([3, 3, 3, *tail], thought_token=8) == count
