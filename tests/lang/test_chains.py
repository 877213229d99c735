"""What a compiled program sends ahead: chains of calls, and text that is known early."""

from typing import Literal

import pytest

import radixlm as rl
from serving import eventually

WORD = "[a-z]{4}"
LONG_TEXT = "the quick brown fox jumps over the lazy dog " * 20


@pytest.fixture
def posts(backend, monkeypatch):
    """The requests for the model that the backend sends: each one's name and fields."""
    sent = []
    post = backend._post

    def record(name, fields, on_event):
        if name != "template":
            sent.append((name, fields))
        return post(name, fields, on_event)

    monkeypatch.setattr(backend, "_post", record)
    return sent


def shapes(posts):
    return [len(fields["links"]) if name == "chain" else name for name, fields in posts]


def outcome(state):
    """Each call's text, and what else of it must not depend on how it was sent."""
    calls = []
    for call in state._run.calls:
        meta = call.result.meta
        calls.append((call.result.text, meta["prompt_tokens"], meta.get("finish_reason")))
    return state.text(), calls, state.ret_value


def run_both(program, backend, posts, *args, **options):
    """Check that the results are equal. Afterwards ``posts`` has only the compiled run's."""
    plain = outcome(program.run(*args, backend=backend, **options))
    posts.clear()
    state = program.compile().run(*args, backend=backend, **options)
    assert outcome(state) == plain
    return state


@rl.function
def form(s, text):
    s += text + "\nName: th" + rl.gen("name", 6, stop="e")
    s += " and " + rl.gen("free", 5) + rl.gen("more", 3, return_logprob=True)
    s += "\nKind: " + rl.select("kind", ["the fox", "a dog", "<|end|>"]) + rl.gen("after", 2)
    s += "\nAge:" + rl.gen("age", 6, dtype=int)
    s += f"\n{s['name']} is {s['kind']}, {s['age']}: " + rl.gen("sure", dtype=bool)
    s += " " + rl.gen("size", dtype=Literal["big", "small"])
    s += rl.select("mean", [" over", " the lazy dog"], choices_method=rl.token_length_normalized)
    s += rl.gen("last", n=1, regex=WORD)


@pytest.mark.parametrize("seed", range(4))
def test_a_form_is_one_request_with_the_same_results(backend, posts, seed):
    state = run_both(form, backend, posts, "the lazy dog", seed=seed)
    assert shapes(posts) == [10]
    assert state.value("size") in ("big", "small")
    assert len(state.get_meta_info("more")["output_token_logprobs"]) > 0
    times = [time for call in state._run.calls for time in (call.began, call.ended)]
    assert times == sorted(times)


def test_a_chain_streams_each_of_its_calls(backend, posts):
    plain = form.run("the", backend=backend, seed=1)
    posts.clear()
    state = form.compile().run("the", backend=backend, seed=1, stream=True)
    assert "".join(state.text_iter()) == plain.text()
    assert "".join(state._contents.variables["last"].chunks) == plain["last"]
    assert shapes(posts) == [10]


@pytest.mark.parametrize(("first", "expected"), [(" [a-z]{4}", [3]), (WORD, [3, 2])])
def test_a_chain_crosses_turns_unless_the_template_changes_a_reply(backend, posts, first, expected):
    @rl.function
    def chat(s, question):
        s += rl.user(question) + rl.assistant(rl.gen("first", regex=first))
        s += rl.user(f"<|end|> Why {s['first']}?") + rl.assistant(rl.select("why", ["fox", "dog"]))
        s += rl.user("And?") + rl.assistant("Then" + rl.gen("last", 3))

    # This template writes a space before a reply that lacks one.
    run_both(chat, backend, posts, "the fox", seed=1)
    assert shapes(posts) == expected


@pytest.mark.parametrize(
    "needs_program",
    [
        rl.gen("x", 4, stop_regex="[aeo]"),
        rl.separate_reasoning(rl.gen("x", 4)),
        rl.select("x", ["a", "b"], temperature=1),
        rl.select("x", ["a", "b"], choices_method=rl.greedy_token_selection),
    ],
)
def test_a_chain_ends_with_a_call_whose_text_the_program_decides(backend, posts, needs_program):
    @rl.function
    def program(s):
        s += "the" + rl.gen("a", 2) + needs_program + rl.gen("b", 2) + rl.gen("c", 2, n=2)

    plain = program.run(backend=backend, seed=1)
    posts.clear()
    state = program.compile().run(backend=backend, seed=1)
    assert (state.text(), state["c"]) == (plain.text(), plain["c"])
    assert shapes(posts) == [2, 2, "gen"]


def test_calls_are_chained_after_the_trace_has_ended(backend, posts):
    @rl.function
    async def program(s):
        s += "the" + rl.gen("x", 2)
        for _ in range(2):
            s += (await s["x"]).upper() + rl.gen("y", 2)
            s += " and" + rl.gen("x", 2)

    run_both(program, backend, posts, seed=1)
    assert shapes(posts) == ["gen", 2, 2]


def test_a_refused_call_in_mid_chain_fails_as_it_would_alone(backend, posts):
    @rl.function
    def program(s):
        s += "the" + rl.gen("a", 2) + rl.gen("b", regex="(") + rl.gen("c", 2)

    plain, state = (each.run(backend=backend, seed=1) for each in (program, program.compile()))
    assert state["a"] == plain["a"]
    assert isinstance(state.error(), rl.BackendError)
    assert str(state.error()) == str(plain.error())
    with pytest.raises(rl.BackendError):
        state["c"]


def endless(name):
    return rl.gen(name, 3000, ignore_eos=True)


@pytest.mark.parametrize("ending", ["cancel", "return"])
def test_the_runtime_stops_when_the_program_does(backend, runtime_stats, posts, ending):
    @rl.function
    def program(s):
        s += "the" + rl.gen("a", regex="7")
        if f"{s['a']}" != "7" or ending == "cancel":  # The trace takes this way in either case.
            s += endless("b") + endless("c")

    before = runtime_stats()["output_tokens"]
    state = program.compile().run(backend=backend, stream=True)
    assert state["a"] == "7"
    if ending == "cancel":
        next(state.text_iter("b"))
        state.cancel()
    assert isinstance(state.error(), rl.Cancelled) == (ending == "cancel")
    assert shapes(posts) == [3]
    eventually(lambda: runtime_stats()["running"] == 0)
    rl.function(lambda s: s.__iadd__("the" + rl.gen("x", 1))).run(backend=backend)
    assert runtime_stats()["output_tokens"] - before < 3000


@pytest.mark.parametrize("in_fork", [False, True])
def test_text_is_computed_and_kept_while_a_tool_runs(backend, runtime_stats, in_fork):
    @rl.function
    def program(s):
        state = s.fork()[0] if in_fork else s
        state += LONG_TEXT
        eventually(lambda: runtime_stats()["leased_slots"] > 100)
        state += "Found: a dog." + rl.gen("x", 2)
        return state.get_meta_info("x")

    eventually(lambda: runtime_stats()["leased_slots"] == 0)
    backend.flush_cache()
    meta = program.compile().run(backend=backend).ret_value
    assert meta["prompt_tokens"] - meta["cached_tokens"] < 20
    eventually(lambda: runtime_stats()["leased_slots"] == 0)


def test_the_text_after_a_join_is_computed_while_the_forks_run(backend, posts):
    @rl.function
    def program(s):
        forks = s.fork(1)
        forks += "the" + rl.gen("idea", 60, ignore_eos=True)
        forks.join()
        s += LONG_TEXT + s["idea"][0] + rl.gen("x", 2)

    @rl.function
    def with_preamble(s):
        s += "Note: "
        s.call(program)

    for each, text in ((program, LONG_TEXT), (with_preamble, "Note: " + LONG_TEXT)):
        run_both(each, backend, posts, seed=1)
        sent = [(f["text"], f["sampling_params"]["max_new_tokens"]) for _, f in posts]
        assert sent[1] == (text, 0)
        assert len(sent) == 3


@pytest.mark.parametrize(
    ("links", "problem"),
    [
        ([], "links"),
        ([{"call": "chain", "fields": {}}], "links[0].call"),
        ([{"call": "gen", "fields": {}, "pieces": [{"link": 0}]}], "only an earlier link"),
        ([{"call": "gen", "fields": {}}] * 65, "links"),
    ],
)
def test_a_malformed_chain_is_refused(tiny_server, links, problem):
    response = tiny_server.http.post("/_program/chain", json={"text": "the", "links": links})
    assert response.status_code == 400
    assert problem in response.json()["error"]["message"]
