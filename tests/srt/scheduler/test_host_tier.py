"""The tier in host memory: what hits there, and that nobody waits for a store."""

import random

import pytest
from fake_runner import BAD_TOKEN, VOCAB, expected, fake

from driver import job

POOLS = {
    "main": {},
    "windows": {"window": 16, "window_tokens": 300, "host_extras": 1500},
    "states": {"states": 4, "host_extras": 30},
}


def tiered(pool="main", **options):
    sizes = {"kv_tokens": 300, "host_tokens": 1500, "step_tokens": 300}
    return fake(**sizes | POOLS[pool] | options)


def text(first, length=200):
    """Random tokens. Texts that differ in ``first`` share nothing."""
    rng = random.Random(first)
    return [first] + [rng.randrange(VOCAB) for _ in range(length - 1)]


def hits(driver, *jobs):
    results = driver.run(*jobs)
    assert [result.tokens for result in results] == [expected(each) for each in jobs]
    return [result.cached for result in results]


def crowd_out(driver, first=50):
    """Fill all but one slot of the device with other text."""
    hits(driver, job(90, text(first, 299), 1))


@pytest.mark.parametrize("pool", POOLS)
def test_agents_that_take_turns_never_compute_their_history_again(pool):
    driver = tiered(pool)
    histories = [text(10 + agent) for agent in range(4)]
    for turn in range(3):
        for agent, history in enumerate(histories):
            each = job(agent, [*history, 1, 2], 5)
            assert hits(driver, each) == [len(history) - 1 if turn else 0]
            history += [1, 2, *expected(each)]
    stats = driver.scheduler.stats()
    assert stats.host_cached_tokens == stats.cached_tokens


@pytest.mark.parametrize("pool", POOLS)
def test_questions_on_an_evicted_document_load_it_once(pool):
    driver = tiered(pool, states=8) if pool == "states" else tiered(pool)
    questions = [job(i, text(10) + text(20 + i, 5), 2) for i in range(6)]
    hits(driver, *questions[:3])
    crowd_out(driver)
    crowd_out(driver, first=51)
    driver.runner.copy_speed = 0.1
    assert hits(driver, *questions[3:]) == [200] * 3
    assert driver.scheduler.stats().host_cached_tokens == 200


def test_salts_and_a_flush_hold_in_the_tier():
    driver = tiered()
    hits(driver, job(0, text(10), 1, cache_salt="a"))
    crowd_out(driver)
    assert hits(driver, job(0, text(10), 1, cache_salt="b")) == [0]
    crowd_out(driver)
    assert hits(driver, job(0, text(10), 1, cache_salt="a")) == [199]

    driver.scheduler.flush()
    assert driver.scheduler.stats().host_slots == 0
    assert hits(driver, job(0, text(10), 1, cache_salt="b")) == [0]


@pytest.mark.parametrize("direction", ["store", "load"])
def test_a_flush_also_voids_the_copies_under_way(direction):
    driver = tiered()
    if direction == "load":
        hits(driver, job(0, text(10), 1))
        crowd_out(driver)
    driver.runner.copy_speed = 0
    driver.add(job(1, text(10), 1))
    for _ in range(3):
        driver.step()
    driver.scheduler.abort(1)
    assert driver.scheduler.host.busy
    driver.scheduler.flush()

    driver.runner.copy_speed = 1
    driver.run()
    assert hits(driver, job(2, text(10), 1)) == [0]


def test_requests_run_on_while_a_store_lasts_and_what_they_overwrite_is_not_kept():
    driver = tiered()
    driver.runner.copy_speed = 0
    jobs = [job(0, text(10), 2), job(1, text(11), 2)]
    driver.add(*jobs)
    for _ in range(8):
        driver.step()
    assert [driver.results[each.id].tokens for each in jobs] == list(map(expected, jobs))

    driver.runner.copy_speed = 1
    crowd_out(driver)
    assert hits(driver, job(0, text(10), 2)) == [99]  # The second took the rest.
    crowd_out(driver)
    assert hits(driver, job(0, text(10), 2)) == [199]


def test_a_preempted_request_comes_back_from_the_host():
    driver = tiered()
    jobs = [job(0, text(10, 100), 190), job(1, text(11, 100), 100)]
    hits(driver, *jobs)
    assert driver.scheduler.stats().preemptions
    assert driver.runner.computed < 289 + 199 + 5


def test_an_idle_programs_lease_gives_way_and_outlasts_other_text_on_the_host():
    driver = tiered(host_tokens=600)
    hits(driver, job(0, text(10, 140), 1, lease="program"))
    driver.add(job(1, [60], 50))
    driver.add(job(2, text(11, 160), 1))
    driver.step()
    assert len(driver.runner.steps[-1].spans) == 2

    for first in range(50, 55):
        crowd_out(driver, first)
    assert hits(driver, job(0, text(10, 140), 1)) == [139]
    driver.scheduler.end_leases(["program"])
    assert not driver.scheduler.host.leases.tokens


def test_text_that_gave_a_nan_is_hidden_on_the_host_too():
    driver = tiered()
    (result,) = driver.run(job(0, [*text(10), BAD_TOKEN], 1))
    assert result.finish == "error"
    assert hits(driver, job(1, text(10), 1)) == [0]
