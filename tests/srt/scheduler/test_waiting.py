"""The order in which waiting requests are admitted, over a fake model."""

import pytest
from fake_runner import fake

from driver import job
from radixlm_srt.scheduler.waiting import PATIENCE


def admission_order(driver):
    """The job of each step, where each job takes one step and has it to itself."""
    return [step.spans[0].job.id for step in driver.runner.steps]


def test_the_longest_cached_prefix_goes_first_but_nothing_starves():
    driver = fake(1000, rows=1)
    driver.run(job(0, [7] * 20, 1))
    driver.run(job(1, [8] * 20, 1), *(job(i, [7] * 20 + [i], 1) for i in range(2, 100)))
    order = admission_order(driver)[1:]
    assert order.index(1) == PATIENCE


def waits_in_a_full_queue(queue, make_job, before=lambda driver: None):
    """The admissions that each request waits for, by its id, if one arrives for each admitted.

    ``before`` is called once the queue has first reached its length.
    """
    driver = fake(1000, rows=1, overlap=False)
    driver.run(job(-1, [7] * 20, 1))
    for i in range(1000):
        driver.add(make_job(i))
        if i == queue - 1:
            before(driver)
        if i >= queue - 1:
            driver.step()
    order = admission_order(driver)[1:]
    return {i: place - max(i - queue + 1, 0) for place, i in enumerate(order)}


def one_uncached_in(count):
    """A maker of jobs with one prompt, of which every so many has a salt of its own."""
    return lambda i: job(i, [7] * 20, 1, cache_salt="" if i % count else str(i))


@pytest.mark.parametrize("queue", [20, 100])
def test_a_stream_of_cached_requests_delays_the_others_by_about_twice_the_queue(queue):
    waits = waits_in_a_full_queue(queue, one_uncached_in(4))
    # The first uncached ones fall overdue together.
    assert max(waits.values()) <= 2 * queue + queue // 4
    cached_waits = [wait for i, wait in waits.items() if i % 4 and i > 500]
    assert max(cached_waits) < queue  # These still gain.


@pytest.mark.parametrize("priority", [1, 0], ids=["less urgent backlog", "aborted burst"])
def test_other_crowds_do_not_lengthen_that_delay(priority):
    def crowd(driver):
        ids = range(-200, -1)
        driver.add(*(job(i, [7] * 20, 1, priority=priority) for i in ids))
        if priority == 0:
            for i in ids:
                driver.core.abort(i)

    waits = waits_in_a_full_queue(20, one_uncached_in(4), crowd)
    # The backlog is let in once in PATIENCE admissions, which lengthens the queue. The burst is
    # forgotten in time.
    watched = range(200) if priority else range(600, 900)
    assert max(waits.get(i, 1000) for i in watched) <= 70


def test_preemptions_leave_a_batch_in_its_best_order(monkeypatch):
    def computed():
        driver = fake(150, rows=16, overlap=False)
        driver.run(*(job(i, [10 + i % 4] * 40 + [20 + i], 40) for i in range(24)))
        assert driver.scheduler.stats().preemptions > 24
        return driver.runner.computed

    bounded = computed()
    monkeypatch.setattr("radixlm_srt.scheduler.waiting.OVERDUE", 10**9)
    assert bounded == computed()


def test_long_waits_do_not_undo_priority():
    waits = waits_in_a_full_queue(20, lambda i: job(i, [7] * 20, 1, priority=1 if i < 19 else 0))
    assert [waits[i] for i in range(3)] == [PATIENCE, 2 * PATIENCE + 1, 3 * PATIENCE + 2]


def test_a_lower_priority_value_goes_first():
    driver = fake(rows=1)
    driver.run(*(job(i, [i], 1, priority=priority) for i, priority in enumerate([5, 0, -3])))
    assert admission_order(driver) == [2, 1, 0]
