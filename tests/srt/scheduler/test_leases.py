"""Leases on a program's prefixes, over a fake model."""

import pytest
from fake_runner import expected, fake

from driver import job


def churn(driver, first_id):
    """Fill the pool several times over, with unrelated requests that preempt one another."""
    driver.run(*(job(first_id + i, [first_id + i] * 20, 30) for i in range(12)))


@pytest.mark.parametrize(("lease", "cached"), [("program", 44), ("", 0)])
def test_a_lease_keeps_a_prefix_through_other_traffic(lease, cached):
    driver = fake(kv_tokens=128)
    prompt = list(range(200, 240))
    prompt += driver.run(job(0, prompt, 5, lease=lease))[0].tokens
    churn(driver, 100)
    assert driver.scheduler.stats().preemptions
    assert driver.run(job(1, [*prompt, 7], 1, lease=lease))[0].cached == cached
    driver.scheduler.end_leases([lease])
    assert driver.scheduler.cache.available == 128


def test_a_lease_expires_unless_it_is_renewed():
    driver = fake()
    now = 0
    driver.scheduler.leases._clock = lambda: now
    driver.run(job(0, [10] * 20, 1, lease="idle"), job(1, [11] * 30, 1, lease="busy"))
    for seconds, leased in ((299, 50), (301, 30), (600, 30)):
        now = seconds
        driver.run(job(2, [11] * 30, 1, lease="busy"))
        assert driver.scheduler.stats().leased_slots == leased
    now = 901
    driver.step()
    assert driver.scheduler.stats().leased_slots == 0


def test_leases_hold_half_the_pool_at_most_and_count_shared_text_once():
    driver = fake(kv_tokens=100)
    for i, leased in enumerate([30, 40, 50, 50]):
        driver.run(job(i, [9] * 20 + [i] * 10, 1, lease=str(i)))
        assert driver.scheduler.stats().leased_slots == leased


@pytest.mark.parametrize(("prompt", "max_tokens"), [(95, 5), (10, 90)])
def test_a_lease_yields_to_a_request_that_needs_the_whole_pool(prompt, max_tokens):
    driver = fake(kv_tokens=100)
    driver.run(job(0, [9] * 40, 1, lease="program"))
    whole = job(1, [8] * prompt, max_tokens)
    assert driver.run(whole)[0].tokens == expected(whole)
    assert driver.scheduler.stats().preemptions == 0


def test_a_request_that_outlives_its_program_takes_no_lease():
    driver = fake()
    driver.add(job(0, [9] * 40, 20, lease="program"))
    driver.step()
    driver.scheduler.end_leases(["program"])
    driver.run()
    assert driver.scheduler.stats().leased_slots == 0


def test_a_programs_old_branches_make_way_for_its_trunk():
    driver = fake(kv_tokens=100)
    driver.run(*(job(i, [9] * 10 + [i] * 10, 1, lease="program") for i in range(5)))
    driver.run(job(5, [9] * 45, 1, lease="program"))
    driver.run(*(job(100 + i, [100 + i] * 20, 10) for i in range(12)))
    assert driver.run(job(6, [9] * 46, 1))[0].cached == 45


def test_a_request_that_arrives_after_its_programs_release_takes_no_lease():
    driver = fake()
    driver.scheduler.end_leases(["program"])
    driver.run(job(0, [4] * 20, 3, lease="program"))
    assert driver.scheduler.stats().leased_slots == 0
