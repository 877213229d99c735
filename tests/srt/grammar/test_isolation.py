"""No request's grammar fails or holds up another, and moving to a sandbox changes no output."""

import json
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from llguidance import LLParserLimits

from driver import job
from harness import load
from radixlm_srt import RequestError, SamplingParams
from radixlm_srt.grammar import checker, compiler, masks, remote
from radixlm_srt.grammar.compiled import Source
from radixlm_srt.grammar.follower import Follower, Question
from radixlm_srt.grammar.memory import heap_bytes
from radixlm_srt.grammar.pace import Pace
from radixlm_srt.grammar.state import GrammarState
from radixlm_srt.grammar.subgrammars import make_subgrammar
from random_schemas import random_schema
from serving import all_ended, eventually
from tiny import EOS

COMPLETIONS = "/v1/completions"
EXPLOSIVE = ".*a.{30}"  # Its lexer has a state for each way to place the letter.
SLOW_TO_COMPILE = r"\w\w\d" * 80_000


def grammar(field, value):
    return json.dumps({"grammars": [make_subgrammar(field, value, None)]})


def regex_jobs(pattern, count, max_tokens):
    options = {"temperature": 1, "grammar": grammar("regex", pattern), "stop_ids": frozenset([EOS])}
    return [job(i, [5 + i], max_tokens, seed=i, **options) for i in range(count)]


def tokens_of(results):
    return [(result.tokens, result.finish) for result in results]


def step_until(driver, condition):
    eventually(lambda: driver.step() or condition())


def sandboxes_of(sandboxes):
    return psutil.Process(sandboxes._parent.pid).children()


@pytest.fixture(scope="module")
def vocabulary(tiny_engine):
    return tiny_engine._frontend.constraints._compiler.vocabulary


@pytest.fixture(scope="module")
def own_checker(vocabulary):
    own = checker.Checker(vocabulary)
    yield own
    own.close()


@pytest.fixture
def cores(tiny_model, own_checker):
    """Makes drivers, which share one parent of sandboxes, since that takes a second to start."""

    def make(**options):
        driver = load(tiny_model, **{"kv_tokens": 4096} | options)
        driver.core._remotes.sandboxes = own_checker.sandboxes
        return driver

    return make


@pytest.fixture
def moved(monkeypatch):
    """The ids of the jobs that a sandbox has been asked about."""
    job_ids = set()
    ask = remote.Remotes.ask

    def record_and_ask(self, state, question):
        job_ids.add(question.job_id)
        ask(self, state, question)

    monkeypatch.setattr(remote.Remotes, "ask", record_and_ask)
    return job_ids


def random_jobs(rng, vocabulary):
    compiling = compiler.Compiler(vocabulary)
    jobs = []
    while len(jobs) < 24:
        text = grammar("json_schema", random_schema(rng))
        shortest = compiling.compile(text, closable=True).result().shortest
        for _ in range(3 if shortest and len(shortest) < 60 else 0):
            options = {
                "grammar": text,
                "close_within_budget": rng.random() < 0.5,
                "logprobs": rng.choice([None, 0]),
                "stop_ids": frozenset([EOS]),
            }
            prompt = [5 + len(jobs) % 3] * rng.randint(1, 20)
            max_tokens = len(shortest) + rng.choice([0, 4, 20])
            jobs.append(
                job(len(jobs), prompt, max_tokens, temperature=2, seed=len(jobs), **options)
            )
    return jobs


@pytest.mark.parametrize(
    "options",
    [
        {"kv_tokens": 160, "step_tokens": 24, "max_running": 6},
        {"speculate": 4, "jump_forward": False},
        {"overlap": False, "prefix_cache": False},
    ],
    ids=["preempting", "drafting", "plain"],
)
def test_moving_at_any_token_changes_nothing(cores, vocabulary, moved, monkeypatch, keen, options):
    rng = random.Random(len(str(options)))
    jobs = random_jobs(rng, vocabulary)
    wanted = cores().run(*jobs)

    follow = GrammarState.follow

    def follow_or_give_up(self, drawn, room):
        return self._give_up() if rng.random() < 0.2 else follow(self, drawn, room)

    monkeypatch.setattr(GrammarState, "follow", follow_or_give_up)
    driver = cores(**options)
    results = driver.run(*jobs)
    assert len(moved) > len(jobs) / 2
    assert tokens_of(results) == tokens_of(wanted)
    for result, unmoved in zip(results, wanted, strict=True):
        scores = [score.logprob for score in result.logprobs]
        assert scores == pytest.approx([score.logprob for score in unmoved.logprobs], abs=1e-3)
    assert not driver.core._remotes.jobs


def test_a_lexer_that_others_have_filled_fails_nobody(cores, moved, monkeypatch):
    jobs = regex_jobs(EXPLOSIVE, count=12, max_tokens=40)
    wanted = tokens_of(cores().run(*jobs))
    monkeypatch.setattr(compiler, "CORE_LIMITS", LLParserLimits(max_lexer_states=200))
    assert tokens_of(cores().run(*jobs)) == wanted
    assert moved


def test_nor_does_one_that_has_filled_up_in_a_sandbox(vocabulary, monkeypatch):
    limits = LLParserLimits(max_lexer_states=1000)
    monkeypatch.setattr("radixlm_srt.grammar.follower.SANDBOX_LIMITS", limits)
    monkeypatch.setattr("radixlm_srt.grammar.follower.allow_cpu", lambda seconds: None)
    follower = Follower(Source(grammar("regex", EXPLOSIVE), False), vocabulary, jump_forward=True)
    rng = random.Random(0)
    letters = vocabulary.tokenize(list(b"a")) + vocabulary.tokenize(list(b"z"))
    outputs = [[] for _ in range(12)]
    lexers = []
    for _ in range(30):
        for job_id, output in enumerate(outputs):
            drawn = rng.choice(letters)
            assert follower.answer(Question(job_id, output, drawn, room=99)).tokens == [drawn]
            output.append(drawn)
            lexers.append(follower._compiled)
    assert len(set(map(id, lexers))) > 1


@pytest.mark.parametrize("rows", [3, 20], ids=["inline", "in threads"])
def test_late_masks_are_not_waited_for(cores, moved, monkeypatch, rows):
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    jobs = regex_jobs("[a-z]{9}!", rows, max_tokens=12)
    wanted = tokens_of(cores().run(*jobs))

    # The first thread to take a group keeps it until the test is over.
    first_turn = threading.Semaphore()
    over = threading.Event()
    fill = masks.fill_next_token_bitmask_par

    def stall_or_fill(*arguments):
        if first_turn.acquire(blocking=False):
            over.wait(60)
        fill(*arguments)

    monkeypatch.setattr(masks, "fill_next_token_bitmask_par", stall_or_fill)
    if rows <= masks.INLINE_ROWS:
        monkeypatch.setattr(masks, "LATE_SECONDS", 0)
    driver = cores()
    driver.add(*jobs)
    eventually(lambda: all(entry.grammar.done() for entry in driver.core._compiling.values()))
    driver.run()
    over.set()
    assert tokens_of(driver.results[each.id] for each in jobs) == wanted
    assert moved


def test_a_request_sits_out_steps_while_its_sandbox_is_silent(cores, own_checker):
    driver = cores()
    slow, aborted = regex_jobs("[a-z]{90}", count=2, max_tokens=30)
    wanted = tokens_of(cores().run(slow))
    before = set(sandboxes_of(own_checker.sandboxes)) if own_checker.sandboxes._parent else set()
    for each in (slow, aborted):
        driver.core.add(each, each.grammar, heavy=True)
    step_until(driver, lambda: driver.results[slow.id].tokens)
    (sandbox,) = set(sandboxes_of(own_checker.sandboxes)) - before

    sandbox.suspend()
    driver.add(job(7, [9], 50))
    step_until(driver, lambda: driver.results[7].finish)
    driver.core.abort(aborted.id)
    driver.step()
    assert driver.results[aborted.id].finish == "abort"
    assert driver.results[slow.id].finish is None

    sandbox.kill()  # A new one takes over.
    driver.run()
    assert tokens_of([driver.results[slow.id]]) == wanted
    eventually(lambda: set(sandboxes_of(own_checker.sandboxes)) <= before)


def test_slow_grammars_leave_rows_for_others(cores, own_checker):
    slow = regex_jobs("[a-z]{90}", count=8, max_tokens=20)
    wanted = tokens_of(cores().run(*slow))
    driver = cores(max_running=4)
    for each in slow:
        driver.core.add(each, each.grammar, heavy=True)
    step_until(driver, lambda: driver.results[0].tokens)
    driver.add(job(9, [9], 2))
    step_until(driver, lambda: driver.results[9].finish)
    assert not any(driver.results[each.id].finish for each in slow)
    driver.run()
    assert tokens_of(driver.results[each.id] for each in slow) == wanted


def test_slow_masks_leave_the_core(cores, moved, monkeypatch):
    monkeypatch.setattr(masks, "MASK_SECONDS", -0.02)  # Every mask is then over its allowance.
    (result,) = cores().run(*regex_jobs("[a-z]{90}", count=1, max_tokens=12))
    assert moved == {0}
    assert len(result.tokens) == 12


def test_long_forced_text_leaves_the_core(cores, moved):
    (result,) = cores().run(job(0, [5], 8, grammar=grammar("regex", "[xy](ab){3000}")))
    assert moved == {0}
    assert len(result.tokens) == 8


def test_cached_forced_output_counts_against_a_step(cores):
    driver = cores(step_tokens=256)
    text = grammar("regex", "(ab){100}")
    driver.run(job(99, [5], 200, grammar=text))
    driver.add(*[job(i, [5], 200, grammar=text) for i in range(20)])
    while driver.core.busy:
        assert len(driver.core.step()) <= 2 * 256


def test_one_delay_does_not_make_a_grammar_slow():
    pace = Pace()
    for _ in range(10):
        pace.charge(5)
        pace.charge(-0.05)
    assert not pace.slow
    pace.charge(5)
    pace.charge(5)
    assert pace.slow
    assert not pace.lapsed


def test_the_cache_is_bounded_in_bytes_and_in_entries(vocabulary, monkeypatch):
    monkeypatch.setattr(compiler, "CACHE_BYTES", 2**22)
    cache = compiler.Compiler(vocabulary)
    before = heap_bytes()
    for i in range(10):
        cache.compile(grammar("regex", r"\w\w\d" * (2000 + i)), closable=False).result()
    assert 0 < len(cache._cache) < 10
    assert heap_bytes() - before < 2 * 2**22

    monkeypatch.setattr(compiler, "CACHED_GRAMMARS", 3)
    for digit in "01234":
        cache.compile(grammar("regex", digit), closable=False).result()
    assert len(cache._cache) == 3


def test_a_slow_compile_is_stopped_and_a_quick_one_passes_it(own_checker, monkeypatch):
    monkeypatch.setattr(checker, "FIRST_TRY_SECONDS", 0.05)
    monkeypatch.setattr(checker, "COMPILE_SECONDS", 0.2)
    slow = [Source(grammar("regex", f"{i}{SLOW_TO_COMPILE}"), False) for i in range(6)]
    own_checker.sandboxes.start()
    with ThreadPoolExecutor(len(slow)) as threads:
        verdicts = [threads.submit(own_checker.check, source) for source in slow]
        time.sleep(0.05)
        assert own_checker.check(Source(grammar("regex", "quick"), False)).problem is None
        assert not all(verdict.done() for verdict in verdicts)
    assert all("did not compile" in verdict.result().problem for verdict in verdicts)
    eventually(lambda: len(sandboxes_of(own_checker.sandboxes)) == len(own_checker._idle))


@pytest.mark.parametrize(
    ("pattern", "heavy"),
    [("[a-z]+", False), ("(ab){3000}", True), (r"\w\w\d" * 6000, True)],
    ids=["small", "long opening", "much memory"],
)
def test_a_heavy_grammar_is_kept_out_of_the_core(vocabulary, monkeypatch, pattern, heavy):
    monkeypatch.setattr(checker, "HEAVY_BYTES", 2**21)
    verdict = checker._compile_and_weigh(Source(grammar("regex", pattern), False), vocabulary)
    assert verdict == checker.Verdict(heavy=heavy)


def test_the_sandboxes_parent_is_replaced_and_ends_with_its_owner(vocabulary):
    own = checker.Checker(vocabulary)
    own.sandboxes.start()
    own.sandboxes._parent.kill()
    own.sandboxes._parent.wait()
    assert own.check(Source(grammar("regex", "a"), False)).problem is None
    family = [psutil.Process(own.sandboxes._parent.pid), *sandboxes_of(own.sandboxes)]
    assert family[0].num_threads() == 1  # or it could not safely fork
    own.close()
    eventually(lambda: all_ended(family))


def test_many_choices_of_a_long_forced_text(tiny_engine):
    outputs = tiny_engine.generate("a", SamplingParams(regex="(ab){20000}", n=64, max_tokens=6))
    assert {output.text for output in outputs} == {"ababab"}
    with pytest.raises(RequestError, match="regex"):
        tiny_engine.generate("a", SamplingParams(regex="(ab){100000000}"))


def test_a_regex_that_needs_more_work_than_the_core_allows(real_engine):
    params = SamplingParams(regex=r"(\w+\s?){1,150}", max_tokens=24, temperature=0)
    output = real_engine.generate("Once upon a time there was ", params)
    assert len(output.token_ids) == 24
    assert re.fullmatch(r"[\w\s]+", output.text)


def test_a_grammar_that_proves_too_hard_is_the_requests_fault(tiny_server):
    request = {"prompt": "a", "regex": "[xy](ab){200000}", "max_tokens": 4}
    response = tiny_server.http.post(COMPLETIONS, json=request)
    assert response.status_code == 400
    assert "grammar could not go on" in response.json()["error"]["message"]


@pytest.mark.parametrize("pattern", ["[0-9]{3}", "[0-9]{3}[0-9]*"])
def test_under_ignore_eos_the_output_ends_where_the_constraint_does(tiny_engine, pattern):
    params = SamplingParams(regex=pattern, ignore_eos=True, logit_bias={EOS: 100}, max_tokens=9)
    output = tiny_engine.generate("a", params)
    assert re.fullmatch("[0-9]{3}", output.parsed)
    assert output.finish_reason == "stop"
