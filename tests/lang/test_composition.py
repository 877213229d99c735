"""Programs within programs, messages, lists, and going on from a finished state."""

import asyncio
import itertools
import threading

import pytest
from openai.types.chat import ChatCompletionMessage
from short_programs import WORDS, Scripted, calling, run

import radixlm as rl


@pytest.fixture
def counting():
    """A backend whose replies are 0, 1, 2 and so on."""
    with Scripted(map(str, itertools.count())) as backend:
        yield backend


@rl.function
def ask(s, question, name="answer"):
    s += question + rl.gen(name)
    return s[name]


@rl.function
async def ask_async(s, question, name="answer"):
    s += question + rl.gen(name)
    return await s[name]


@pytest.mark.parametrize("inner", [ask, ask_async])
def test_an_inlined_body_shares_the_text_and_the_variables(counting, inner):
    @rl.function
    def outer(s):
        s += rl.user("<" + inner.inline("a", name="first") + ">")
        forks = s.fork(1)
        forks += inner.bind(name="in_fork").inline("b")
        forks.join()
        return s.call(inner, "c")

    state = outer.run(backend=counting)
    assert state.text() == "user: <a0>\nc2"
    assert (state["first"], state["in_fork"], state.ret_value) == ("0", ["1"], "2")


def test_an_async_body_awaits_the_programs_that_read(counting):
    header = rl.function(lambda s: s.user("Hi"))

    @rl.function
    async def outer(s):
        s += header.inline()
        for inner in (ask, ask_async):
            with pytest.raises(TypeError, match=r"await s\.call"):
                s.fork()[0] += inner.inline("x")
        return [await s.call(ask, "a"), await s.call(ask_async, "b")]

    state = outer.run(backend=counting)
    first, second = state.ret_value
    assert state.text() == f"user: Hi\na{first}b{second}"


def test_messages_are_appended_as_clients_write_them(counting):
    calls = calling(("f", {"x": 1}))
    parts = [{"type": "text", "text": "Look"}, {"type": "text", "text": "here"}]
    messages = [
        {"role": "user", "content": parts, "name": "Ada"},
        ChatCompletionMessage(role="assistant", content=None, tool_calls=calls),
        {"role": "tool", "tool_call_id": "call0", "content": "1"},
    ]

    @rl.function
    def program(s):
        s += {"role": "system", "content": "Be brief."}
        s += []
        forks = s.fork(3)
        forks += messages
        s += messages
        assert [fork.messages() for fork in forks] == [s.messages()] * 3

    assert program.run(backend=counting).messages() == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Look\nhere", "name": "Ada"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "1", "tool_call_id": "call0"},
    ]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (["Hello"], "Message 0 must be a dict"),
        ([{"role": "human", "content": "a"}], "has the role 'human'"),
        ([{"role": "user", "content": ""}, {"role": "user"}], "Message 1 has no content"),
        ([{"role": "user", "content": 5}], "may hold only text"),
        ([{"role": "user", "content": [{"type": "text"}]}], "may hold only text"),
        ([{"role": "assistant", "tool_calls": [{"name": "f"}]}], "must list function calls"),
    ],
)
def test_a_bad_message_is_named(counting, messages, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        run(counting, messages)


def test_list_append_gathers_and_leaves_forks_their_own_lists(counting):
    @rl.function
    def program(s):
        s["n"] = ["given"]
        s += "a" + rl.gen("n", dtype=int, list_append=True)
        aside = s.fork()[0]
        s += "b" + rl.gen("n", dtype=int, list_append=True)
        s += rl.gen("one")
        with pytest.raises(ValueError, match="'one', which holds no list"):
            s += rl.gen("one", list_append=True)
        return aside["n"]

    state = program.run(backend=counting)
    assert state.value("n") == ["given", 0, 1]
    assert state.ret_value == ["given", "0"]
    assert len(counting.requests) == 3


@rl.function
def turn(s, question):
    s += rl.user(question) + rl.assistant(rl.gen("answer", regex=WORDS, list_append=True))


def test_a_chat_goes_on_from_a_state_as_if_it_were_one_program(backend):
    @rl.function
    def whole(s):
        s += turn.inline("One") + turn.inline("Two")

    expected = whole.run(backend=backend, temperature=0)
    first = turn.run("One", backend=backend, temperature=0)
    reopened = rl.State.from_json(first.to_json())
    for state in (
        turn.run_from(first, "Two", temperature=0),
        turn.run_from(reopened, "Two", backend=backend, temperature=0),
        asyncio.run(turn.run_from_async(first, "Two", temperature=0)),
    ):
        assert state.messages()[:3] == expected.messages()[:3]
        assert state.text() == expected.text().replace(expected["answer"][1], state["answer"][1])
        assert state["answer"][0] == expected["answer"][0]
        assert "Two" in state.html()
    assert len(first["answer"]) == 1


def test_a_continued_run_keeps_its_salt_and_draws_afresh(counting):
    first = ask.run("a", backend=counting, cache_salt="tenant", seed=1)
    ask.run_from(first, "b", seed=1)
    (_, first_options), (source, options) = counting.requests
    assert source.text == "a0b"
    assert options["cache_salt"] == "tenant"
    assert options["seed"] != first_options["seed"]


def test_only_a_whole_finished_state_can_be_continued(backend):
    failed = run(backend, "a" + rl.gen("x", regex="("))
    for state in (failed, rl.State.from_json(failed.to_json())):
        with pytest.raises(rl.BackendError, match="regex"):
            ask.run_from(state, "b", backend=backend)
    with pytest.raises(TypeError, match="the state to go on from"):
        ask.run_from("b", backend=backend)
    with pytest.raises(RuntimeError, match="only from outside its body"):
        rl.function(lambda s: ask.run_from(s, "b")).run(backend=backend)


def test_plain_programs_that_async_ones_call_do_not_wait_for_one_another():
    count = 40  # more than a default pool has threads
    barrier = threading.Barrier(count, timeout=30)

    @rl.function
    def meet(s):
        return barrier.wait()

    @rl.function
    async def outer(s):
        return await s.call(meet)

    with Scripted([]) as backend:
        states = outer.run_batch([{}] * count, backend=backend)
    assert sorted(state.ret_value for state in states) == list(range(count))


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda state: "".join(state.text_iter("reply")), "new"),
        (lambda state: state["reply"], "new"),
        (lambda state: list(state.value_iter("reply")), ["new"]),
        (lambda state: state["notes"], ["1", "2", "3", "4"]),
        (lambda state: state["first"], "kept"),
    ],
)
def test_a_streamed_read_waits_for_what_the_body_has_yet_to_set(read, expected, monkeypatch):
    reader_waits = threading.Event()

    @rl.function
    def turn(s, pause):
        if "first" not in s:
            s["first"] = "kept"
        s += rl.gen("notes", list_append=True)
        pause()
        s += rl.gen("notes", list_append=True) + rl.gen("reply")

    with Scripted(["1", "2", "old", "3", "4", "new"]) as backend:
        state = turn.run(lambda: None, backend=backend)
        state = turn.run_from(state, lambda: reader_waits.wait(30), stream=True)
        wait = state._run.wait
        monkeypatch.setattr(state._run, "wait", lambda needed: (reader_waits.set(), wait(needed)))
        assert read(state) == expected


def test_a_turn_that_fails_does_not_give_the_reply_of_the_one_before():
    @rl.function
    def turn(s, divisor):
        s += f"{1 / divisor}" + rl.gen("reply")

    with Scripted(["old"]) as backend:
        state = turn.run_from(turn.run(1, backend=backend), 0, stream=True)
        with pytest.raises(ZeroDivisionError):
            state["reply"]


def test_going_on_from_a_state_leaves_its_collections_as_they_were():
    lock = threading.Lock()

    @rl.function
    def remember(s, fact):
        if "memory" not in s:
            s["memory"] = {"facts": [], "lock": lock}
            s["facts"] = s["memory"]["facts"]
        s["facts"].append(fact)

    with Scripted([]) as backend:
        first = remember.run("a", backend=backend)
        second = remember.run_from(first, "b")
    assert first["memory"] == {"facts": ["a"], "lock": lock}
    assert second["memory"] == {"facts": ["a", "b"], "lock": lock}
