"""The pool of recurrent states: where checkpoints are saved, and what then hits."""

import random

import pytest
from fake_runner import LINE_BREAK, VOCAB, expected, fake, prompt_of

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


@pytest.mark.parametrize(
    ("document", "question", "second"),
    [(50, 9, 0), (333, 9, 278), (333, 60, 329), (333, 200, 277), (1500, 700, 1176)],
)
def test_questions_that_arrive_one_by_one_hit_from_the_third_on(document, question, second):
    driver = hybrid()
    jobs = [job(i, text(10, document) + text(100 + i, question), 2) for i in range(4)]
    assert [hits(driver, each) for each in jobs] == [[0], [second], [document], [document]]


def test_with_no_line_break_a_question_that_opens_otherwise_still_hits_nearly_all():
    driver = hybrid()
    one_line = [token + 1 if token == LINE_BREAK else token for token in text(10, 333)]
    openings = [[8, 8, 8], [8, 8, 9], [9], [7]]
    jobs = [job(0, one_line + opening + text(100, 9), 2) for opening in openings]
    assert [hits(driver, each) for each in jobs] == [[0], [281], [281], [333]]


@pytest.mark.parametrize("length", [50, 333])
def test_the_third_question_hits_the_document_though_the_first_two_open_alike(length):
    driver = hybrid()
    document = [*text(10, length - 1), LINE_BREAK]
    openings = [[8, 8, 8], [8, 8, 9], [9], [7]]
    jobs = [job(0, document + opening + text(100, 9), 2) for opening in openings]
    assert [hits(driver, each) for each in jobs][2:] == [[length], [length]]


def test_a_document_that_is_sent_alone_hits_from_the_first_question():
    driver = hybrid()
    hits(driver, job(0, text(10, 333), 0))
    assert hits(driver, job(1, text(10, 333) + text(100, 9), 2)) == [333]


def test_a_fork_that_arrives_late_hits_in_a_pool_full_of_old_checkpoints():
    driver = hybrid(states=40)
    hits(driver, *[job(i, text(20 + i, 9), 2) for i in range(40)])
    hits(driver, job(0, text(10, 333) + text(100, 9), 2, lease="program"))
    hits(driver, job(1, text(11, 9), 2))
    assert hits(driver, job(2, text(10, 333) + text(101, 9), 2, lease="program")) == [278]


def test_spare_checkpoints_leave_a_small_pool_to_those_that_are_needed():
    jobs = [job(i, text(10, 600) + text(100 + i, 9), 2) for i in range(2)]
    assert hits(hybrid(states=3, step_tokens=1024), *jobs) == [0, 600]


def test_questions_behind_requests_that_hold_every_state_compute_their_document_once():
    others = [job(i, text(20 + i, 9), 3 + 4 * i) for i in range(6)]
    questions = [job(10 + i, text(10, 100) + text(100 + i, 9), 30) for i in range(6)]
    assert hits(hybrid(states=6), *others, *questions)[6:] == [0] + [100] * 5


def test_the_host_is_not_sent_spare_checkpoints():
    driver = hybrid(host_tokens=2000, host_extras=20)
    hits(driver, job(0, text(10, 600), 2))
    assert len(driver.scheduler.host.cache.extras.free) == 20 - 2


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


def test_a_select_leaves_one_checkpoint_for_each_choice_and_one_for_its_text():
    driver = hybrid()
    scored = {"prompt_logprobs": 0, "prompt_logprobs_start": 60, "lease": "program"}
    hits(driver, *[job(i, text(10, 60) + text(20 + i, 5), 0, **scored) for i in range(30)])
    assert len(driver.scheduler.cache.states.main_of) == 30 + 1


@pytest.mark.parametrize(
    ("limits", "prompts_at_once"), [({}, 6), ({"rows": 12}, 3), ({"states": 15}, 3)]
)
def test_prompts_start_together_as_far_as_their_other_choices_can_follow(limits, prompts_at_once):
    driver = hybrid(**limits)
    jobs = [job(i, text(10 + i // 4, 20), 5, seed=i) for i in range(24)]
    assert hits(driver, *jobs) == [0, 19, 19, 19] * 6
    first, second, *_ = driver.runner.steps
    assert len(first.spans) == prompts_at_once
    assert {span.job.id for span in second.spans} >= set(range(4 * prompts_at_once))


def test_a_long_prompt_does_not_pass_choices_that_wait_for_their_checkpoint():
    driver = hybrid()
    choices = [job(i, text(10, 20), 5, seed=i) for i in range(2)]
    hits(driver, *choices, job(2, text(11, 500), 1))
    assert [span.job.id for span in driver.runner.steps[1].spans] == [0, 1, 2]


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
    ("tail", "count"),
    [([], 0), ([8, 1], 2), ([8, 2, 9, 2], 4), ([8, 1, 1, 9, 1, 1], 6), ([8, *[1] * 6], 0)],
)
def test_only_a_thought_that_the_prompt_has_just_opened_is_fleeting(tail, count):
    assert fleeting_tokens([3, 3, 3, *tail], thought_token=8) == count
