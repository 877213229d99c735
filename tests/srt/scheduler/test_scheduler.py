"""The core over a fake model, whose next token is a hash of the KV slots that it reads."""

import random

import pytest

from driver import Driver, job
from radixlm_srt.common.config import EngineConfig
from radixlm_srt.common.messages import Limits
from radixlm_srt.common.outputs import Logprob
from radixlm_srt.grammar.compiler import Compiler
from radixlm_srt.scheduler.loop import StepLoop
from radixlm_srt.scheduler.step import StepResult
from radixlm_srt.scheduler.waiting import PATIENCE

VOCAB = 5  # Small, so that prompts and outputs often coincide.
BAD_TOKEN = 99  # Its logits are not finite.


def next_token(context, seed):
    """With the seed 2 it mostly loops, so that drafts are right for a while. With 3 it only loops."""
    drawn = hash((*context, seed))
    return len(context) % 3 if seed == 3 or (seed == 2 and drawn % 7) else drawn % VOCAB


class FakeRunner:
    """A slot holds a hash of its whole prefix. As on a GPU, work is only queued until someone waits for it."""

    def __init__(self):
        self.kv, self.tokens, self.slots, self.drafted = {}, {}, {}, {}
        self.queue, self.steps = [], []

    def poison(self, slots):
        for slot in slots:
            self.kv.pop(slot, None)

    def forward(self, step):
        self.steps.append(step)
        self.queue.append(lambda: self._write(step))

    def _write(self, step):
        for new in step.new_rows:
            self.tokens[new.row], self.slots[new.row] = list(new.tokens), list(new.cached_slots)
        for span in step.spans:
            assert len(self.slots[span.row]) - span.start in range(self.drafted.pop(span.row, 0) + 1)
            self.slots[span.row][span.start :], self.drafted[span.row] = span.slots, span.drafted
            if span.forced:
                self.tokens[span.row][span.forced[0] :] = span.forced[1]
            for position, slot in enumerate(span.slots, span.start):
                assert slot not in self.kv, "a live slot was overwritten"
                self.kv[slot] = hash(
                    (span.job.cache_salt, *self.tokens[span.row][:position], self.tokens[span.row][position])
                )

    def sample(self, step, forward, masks):
        result = StepResult({}, {}, {}, {})
        self.queue.append(lambda: self._read(step, result))
        return result, self.queue[-1]

    def _read(self, step, result):
        spans = {span.row: span for span in step.spans}
        for end, _, rows in step.groups:
            prefixes = {tuple(self.kv[slot] for slot in self.slots[row][:end]) for row in rows if row in spans}
            assert len(prefixes) <= 1 and all(len(prefix) == end for prefix in prefixes)
        for span in step.spans:
            tokens, read = self.tokens[span.row], [self.kv[slot] for slot in self.slots[span.row]]
            if span.scored:
                result.scores[span.job.id] = [Logprob(tokens[p + 1], read[p], []) for p in span.scored]
            if span.samples:
                draws = []
                for end in range(span.end - span.drafted, span.end + 1):
                    tokens[end : end + 1] = [next_token(read[:end], span.job.seed)]
                    draws.append(-1 if BAD_TOKEN in tokens[:end] else tokens[end])
                result.tokens[span.job.id] = draws[0]
                result.after_drafts[span.job.id] = [(token, None) for token in draws[1:]]

    def is_idle(self):
        return not self.queue

    def wait(self, sampled):
        result, last = sampled
        while last in self.queue:
            self.queue.pop(0)()
        return result

    @property
    def computed(self):
        return sum(span.end - span.start for step in self.steps for span in step.spans)


def prefix_hashes(tokens, salt):
    return [hash((salt, *tokens[: i + 1])) for i in range(len(tokens))]


def expected(each):
    tokens = list(memoryview(each.prompt).cast("i"))
    for _ in range(each.max_tokens):
        tokens.append(next_token(prefix_hashes(tokens, each.cache_salt), each.seed))
        if tokens[-1] in each.stop_ids:
            break
    return tokens[each.prompt_length :]


def fake(kv_tokens=256, rows=8, step_tokens=64, overlap=True, prefix_cache=True, speculate=0):
    runner = FakeRunner()
    config = EngineConfig(model="", overlap=overlap, prefix_cache=prefix_cache, speculate=speculate)
    driver = Driver(
        StepLoop(runner, Limits(kv_tokens, kv_tokens, rows, step_tokens, 64), config, Compiler("none")), runner.poison
    )
    driver.runner = runner
    return driver


@pytest.mark.parametrize("seed", range(280))
def test_no_mechanism_changes_the_output(seed, monkeypatch):
    monkeypatch.setattr("radixlm_srt.scheduler.speculation.FIRST_MATCH", 2)
    monkeypatch.setattr("radixlm_srt.scheduler.scheduler.SEARCH_EVERY", 2)
    rng, speculate = random.Random(seed), (0, 0, 1, 5)[seed % 4]
    pool = rng.choice([24, 40, 100, 400])
    limits = pool, rng.choice([1, 3, 16]), rng.choice([1, 5, 16, 200])
    driver = fake(*limits, overlap=rng.random() < 0.7, prefix_cache=rng.random() < 0.8, speculate=speculate)
    texts, jobs, aborted = [[0]], [], set()
    while len(jobs) < 30:
        for _ in range(rng.choice([0, 0, 0, 1, 6])):
            base = rng.choice(texts)
            prompt = base[: rng.choice([len(base), rng.randint(1, len(base))])]
            prompt = (prompt + [rng.randrange(VOCAB) for _ in range(rng.choice([0, 2, 12]))])[: min(pool - 1, 60)]
            prompt[-1] = BAD_TOKEN if rng.random() < 0.03 else prompt[-1]
            each = job(
                len(jobs),
                prompt,
                rng.randint(0, min(pool - len(prompt), 25)),
                seed=rng.choice([0, 1, 2, 2]),
                stop_ids=frozenset(rng.choice([[], [], [1]])),
                prompt_logprobs=rng.choice([None, None, None, 0]),
                prompt_logprobs_start=rng.randint(1, len(prompt)),
                cache_salt=rng.choice(["", "", "", "other"]),
                priority=rng.choice([0, 0, 0, -1]),
                lease=rng.choice(["", "", "a", "b", "c"]),
            )
            jobs.append((each, prompt))
            texts += [prompt + expected(each)] * (BAD_TOKEN not in prompt)
            driver.add(each)
        if jobs and rng.random() < 0.1:
            aborted.add(victim := rng.choice(jobs[-8:])[0].id)
            driver.scheduler.abort(victim)
        if rng.random() < 0.05:
            driver.scheduler.end_leases([rng.choice("abc")])
        if rng.random() < 0.02:
            driver.scheduler.flush()
        driver.step()
    driver.run()

    for each, prompt in jobs:
        result, tokens = driver.results[each.id], expected(each)
        if result.finish == "abort":
            assert each.id in aborted
            assert result.tokens == tokens[: len(result.tokens)]
        elif BAD_TOKEN in prompt and each.max_tokens:
            assert result.finish == "error"
        else:
            assert result.tokens == tokens
            assert result.finish == ("stop" if tokens and tokens[-1] in each.stop_ids else "length")
            scores = list(zip(prompt[1:], prefix_hashes(prompt, each.cache_salt), strict=False))
            wanted = [] if each.prompt_logprobs is None else scores[each.prompt_logprobs_start - 1 :]
            assert [score[:2] for score in result.prompt_logprobs] == wanted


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
    old, new = [6] * 40, [7] * 40
    for prompt in (old, new, old, [8] * 30):
        driver.run(job(0, prompt, 1))
    match = driver.scheduler.cache.tree.match_length
    assert [match(memoryview(job(0, prompt, 1).prompt).cast("i"), "") for prompt in (old, new)] == [40, 30]


def test_prefill_is_chunked_and_mixed_with_decode():
    driver = fake(step_tokens=16)
    driver.add(job(0, [1], 20))
    driver.step()
    driver.run(job(1, [2] * 40, 1))
    assert [[s.end - s.start for s in step.spans] for step in driver.runner.steps[1:4]] == [[1, 15], [1, 15], [1, 10]]


def test_the_longest_cached_prefix_goes_first_but_nothing_starves():
    driver = fake(1000, rows=1)
    driver.run(job(0, [7] * 20, 1))
    driver.run(job(1, [8] * 20, 1), *(job(i, [7] * 20 + [i], 1) for i in range(2, 100)))
    order = [step.spans[0].job.id for step in driver.runner.steps[1:]]
    assert order.index(1) == PATIENCE


def waits_in_a_full_queue(queue, make_job, before=lambda driver: None):
    """One request arrives for each that is admitted. Gives the admissions that each waited for, by its id."""
    driver = fake(1000, rows=1, overlap=False)
    driver.run(job(-1, [7] * 20, 1))
    for i in range(1000):
        driver.add(make_job(i))
        if i == queue - 1:
            before(driver)
        if i >= queue - 1:
            driver.step()
    order = [step.spans[0].job.id for step in driver.runner.steps[1:]]
    return {i: place - max(i - queue + 1, 0) for place, i in enumerate(order)}


def one_uncached_in(count):
    return lambda i: job(i, [7] * 20, 1, cache_salt="" if i % count else str(i))


@pytest.mark.parametrize("queue", [20, 100])
def test_a_stream_of_cached_requests_delays_the_others_by_about_twice_the_queue(queue):
    waits = waits_in_a_full_queue(queue, one_uncached_in(4))
    assert max(waits.values()) <= 2 * queue + queue // 4  # The first uncached ones fall overdue together.
    assert max(wait for i, wait in waits.items() if i % 4 and i > 500) < queue  # These still gain.


@pytest.mark.parametrize("priority", [1, 0], ids=["less urgent backlog", "aborted burst"])
def test_other_crowds_do_not_lengthen_that_delay(priority):
    def crowd(driver):
        ids = range(-200, -1)
        driver.add(*(job(i, [7] * 20, 1, priority=priority) for i in ids))
        for i in () if priority else ids:
            driver.core.abort(i)

    waits = waits_in_a_full_queue(20, one_uncached_in(4), crowd)
    # The backlog is let in once in PATIENCE admissions, which lengthens the queue. The burst is forgotten in time.
    assert max(waits.get(i, 1000) for i in (range(200) if priority else range(600, 900))) <= 70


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
    waits = waits_in_a_full_queue(20, lambda i: job(i, [7] * 20, 1, priority=int(i < 19)))
    assert [waits[i] for i in range(3)] == [PATIENCE, 2 * PATIENCE + 1, 3 * PATIENCE + 2]


def test_a_lower_priority_value_goes_first():
    driver = fake(rows=1)
    driver.run(*(job(i, [i], 1, priority=priority) for i, priority in enumerate([5, 0, -3])))
    assert [step.spans[0].job.id for step in driver.runner.steps] == [2, 1, 0]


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
    assert driver.results[0].finish == ("abort" if steps < 3 + overlap else "length")


def test_the_next_forward_pass_is_queued_before_the_last_token_is_read():
    driver = fake()
    driver.add(job(0, [1], 5))
    driver.step()
    driver.step()
    assert (len(driver.runner.steps), len(driver.results[0].tokens)) == (2, 1)


def test_a_request_completes_or_is_refused_and_blocks_nobody():
    driver = fake(256)
    for count in range(240, 261):
        big, small = driver.run(job(0, [3] * 10, count), job(1, [4], 2))
        assert (big.finish, len(big.tokens)) == (("length", count) if count <= 246 else ("error", 0))
        assert len(small.tokens) == 2


def churn(driver, first_id):
    """Unrelated requests, together and each long enough to preempt, that fill the pool several times over."""
    driver.run(*(job(first_id + i, [first_id + i] * 20, 30) for i in range(12)))


@pytest.mark.parametrize(("lease", "cached"), [("program", 44), ("", 0)])
def test_a_lease_keeps_a_prefix_through_other_traffic(lease, cached):
    driver, prompt = fake(kv_tokens=128), list(range(200, 240))
    prompt += driver.run(job(0, prompt, 5, lease=lease))[0].tokens
    churn(driver, 100)
    assert driver.scheduler.stats().preemptions
    assert driver.run(job(1, [*prompt, 7], 1, lease=lease))[0].cached == cached
    driver.scheduler.end_leases([lease])
    assert driver.scheduler.cache.available == 128


def test_a_lease_expires_unless_it_is_renewed():
    driver, now = fake(), [0]
    driver.scheduler.leases._clock = lambda: now[0]
    driver.run(job(0, [10] * 20, 1, lease="idle"), job(1, [11] * 30, 1, lease="busy"))
    for now[0], leased in ((299, 50), (301, 30), (600, 30)):
        driver.run(job(2, [11] * 30, 1, lease="busy"))
        assert driver.scheduler.stats().leased_slots == leased
    now[0] = 901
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


def test_drafts_save_steps_and_back_off(monkeypatch):
    def run(count, seed, prompt, step_tokens=1024):
        driver = fake(kv_tokens=2500, rows=32, step_tokens=step_tokens, speculate=8)
        jobs = [job(i, [3] * i + prompt, 60, seed=seed) for i in range(count)]
        assert [result.tokens for result in driver.run(*jobs)] == list(map(expected, jobs))
        return len(driver.runner.steps), driver.scheduler.stats()

    steps, stats = run(1, 3, [0, 1, 2] * 10)
    assert steps == 60 - stats.accepted_tokens < 10
    assert run(1, 3, [0, 1, 2] * 10, step_tokens=6)[0] < 20  # A draft is cut to fit.
    assert run(17, 3, [0, 1, 2] * 10)[1].drafted_tokens == 0
    # Every pair of tokens is in this prompt, and the model does not follow it.
    monkeypatch.setattr("radixlm_srt.scheduler.speculation.FIRST_MATCH", 2)
    assert 0 < run(1, 0, random.Random(0).choices(range(VOCAB), k=300))[1].drafted_tokens < 12 * 8


def test_healing_needs_no_vocabulary_for_grammars():
    assert fake().run(job(0, [4, 5], 3, first_mask=bytes(8)))[0].finish == "length"


def test_a_request_that_arrives_after_its_programs_release_takes_no_lease():
    driver = fake()
    driver.scheduler.end_leases(["program"])
    driver.run(job(0, [4] * 20, 3, lease="program"))
    assert driver.scheduler.stats().leased_slots == 0
