"""Forks, variables and the ways to run a program, on the in-process engine and on a server."""

import asyncio
import threading
import time

import pytest
from short_programs import GREEDY, WORDS, run

import radixlm as rl
from radixlm_srt import SamplingParams


def test_forks_continue_the_trunk_and_join(backend, tiny_engine):
    head = "the lazy dog " * 100 + "\n"
    words = ["fox", "dog", "the"]

    @rl.function
    def program(s, words):
        s += head + rl.gen("trunk", regex=WORDS, temperature=0) + "\n"
        s["branch"] = "the parent's"
        forks = s.fork(len(words))
        forks += [f"{word}:" for word in words]
        forks += rl.gen("branch", regex=WORDS, temperature=0)
        forks.join()
        s += s["branch"][1]
        return len(forks)

    def complete(ids):
        return tiny_engine.generate(ids, SamplingParams(regex=WORDS, temperature=0))

    state = program.run(words=words, backend=backend)

    head_ids = tiny_engine.tokenize(head)
    trunk = complete(head_ids)
    branches = []
    for word in words:
        _bos, *word_ids = tiny_engine.tokenize(f"\n{word}:")
        branches.append(complete([*head_ids, *trunk.token_ids, *word_ids]).text)
    assert state["branch"] == branches
    assert state.ret_value == 3
    assert state.error() is None
    assert state.text() == f"{head}{trunk.text}\n{branches[1]}"
    with pytest.raises(RuntimeError, match="has ended"):
        state += rl.gen()


def test_a_fork_before_any_text_and_a_parameter_named_temperature(backend):
    @rl.function
    def program(s, temperature):
        def branch(index):
            greedy = rl.gen("x", 6, temperature=temperature, seed=5)
            return "the" + greedy + rl.gen("y", 6, ignore_eos=True)

        forks = s.fork(2)
        forks += branch
        forks.join()

    state = program.run(temperature=0, backend=backend)
    assert state["x"][0] == state["x"][1]
    assert state["y"][0] != state["y"][1]


def test_a_seed_repeats_forks_choices_and_batches(backend):
    @rl.function
    def program(s):
        s += "the:"
        forks = s.fork(3)
        forks += rl.gen("x", n=2, regex=WORDS) + rl.select("y", list("abcdefgh"), temperature=100)
        forks.join()

    def draw(seed):
        """All the texts of a batch of two, and each program's selections."""
        texts = []
        selections = []
        for state in program.run_batch([{}, {}], backend=backend, seed=seed):
            for pair in state["x"]:
                texts += pair
            selections.append(state["y"])
        return texts, selections

    texts, selections = draw(seed=3)
    assert (texts, selections) == draw(seed=3) != draw(seed=4)
    assert len(set(texts)) == 12
    assert selections[0] != selections[1]


def test_a_nested_program_inherits_the_seed_and_the_salt(backend):
    @rl.function
    def outer(s):
        return [run(None, "nested:" + rl.gen("x", regex=WORDS)) for _ in range(2)]

    ours = outer.run(backend=backend, seed=1, cache_salt="ours").ret_value
    theirs = outer.run(backend=backend, seed=1, cache_salt="theirs").ret_value
    assert ours[0]["x"] == theirs[0]["x"] != theirs[1]["x"]
    assert theirs[0].get_meta_info("x")["cached_tokens"] == 0


def test_scopes_copies_bind_and_the_default_backend(backend):
    @rl.function
    def inner(s, text):
        s += text + rl.gen("x", regex="[0-9]")

    @rl.function()
    def program(s, first, second, third="!"):
        s += first
        with s.var_scope("scope"):
            s += second + rl.gen(regex="fox") + third
        with s.copy() as aside:
            aside += "?" + rl.gen("aside", regex="dog")
        forks = s.fork(2)
        forks += ["1" + rl.gen(regex="a"), "2"]
        forks.join("concate_and_append")
        return inner(s["scope"])["x"]

    rl.set_default_backend(backend)
    try:
        state = program.bind(first="the")(":")
    finally:
        rl.set_default_backend(None)
    assert state["scope"] == ":fox!"
    assert state["aside"] == ["dog"]
    assert state.text() == "the:fox!1a2"
    assert state.ret_value.isdigit()
    assert program.run("a", "b", backend=backend).ret_value.isdigit()
    with pytest.raises(rl.BackendError, match="no backend"):
        program.run("a", "b")
    with pytest.raises(TypeError, match="second"):
        program.run("a", backend=backend)


def test_streams_equal_the_whole_text_and_can_be_read_again(backend):
    @rl.function
    def program(s, go_on):
        s += rl.user("the")
        s += rl.assistant(rl.gen("x", regex="[a-z🦉]{30}") + rl.select("y", ["a", "b"]))
        go_on.wait()
        s += "done" + rl.gen("z", 30, ignore_eos=True) + "."

    async def collect(state):
        return [pair async for pair in state.text_async_iter("z", return_meta_data=True)]

    go_on = threading.Event()
    state = program.run(go_on, backend=backend, stream=True)
    early = "".join(state.text_iter("x"))  # The body has not ended.
    go_on.set()
    texts, metas = zip(*asyncio.run(collect(state)), strict=True)
    assert "".join(texts) == state["z"]
    assert metas[-1]["completion_tokens"] > 0
    assert early == state["x"] == "".join(state.text_iter("x"))
    assert list(state.text_iter("y")) == [state["y"]]
    assert "".join(state.text_iter()).replace("assistant:", "assistant: ") == state.text()

    not_streamed = run(backend, "the" + rl.gen(regex="fox") + "!")
    assert "".join(not_streamed.text_iter()) == "thefox!"


def test_async_bodies(backend):
    @rl.function
    async def program(s, word):
        s += word + rl.gen("x", regex="[0-9]{3}")
        forks = s.fork(2)
        forks += await s["x"] + rl.gen("y", regex="fox")
        await forks.join()
        with pytest.raises(TypeError, match="await"):
            f"{s['x']}"
        await asyncio.sleep(0)
        return {"y": await s["y"], "text": await s.text(), "loop": asyncio.get_running_loop()}

    @rl.function
    def plain(s):
        s += "the" + rl.gen("x", regex="fox")
        return s["x"]

    async def main():
        state, plain_state = await asyncio.gather(
            program.run_async("a", backend=backend), plain.run_async(backend=backend)
        )
        assert state.ret_value["loop"] is asyncio.get_running_loop()
        assert plain_state.ret_value == "fox"
        return state

    for state in (
        asyncio.run(main()),
        program.run("a", backend=backend),
        *program.run_batch([["a"]], backend=backend),
    ):
        assert state.ret_value["y"] == ["fox", "fox"]
        assert state.ret_value["text"] == "a" + state["x"]


def test_exit_in_an_async_body_spares_the_backend(backend):
    @rl.function
    async def program(s):
        raise SystemExit(3)

    with pytest.raises(SystemExit):
        program.run(backend=backend)
    assert run(backend, "a" + rl.gen("x", regex="b"))["x"] == "b"


def test_flushing_from_the_backends_own_loop_is_an_error_and_no_deadlock(backend):
    @rl.function
    async def flushing(s):
        rl.flush_cache(backend)

    with pytest.raises(RuntimeError, match="would block"):
        flushing.run(backend=backend)


def test_an_error_is_raised_wherever_its_value_is_read(backend):
    gens = rl.gen("good", 2, **GREEDY) + rl.gen("bad", temperature=-1) + rl.gen("after")
    state = run(backend, "the" + gens)
    assert state.get_meta_info("good")["completion_tokens"] == 2
    for read in (
        lambda: state["bad"],
        lambda: state["after"],
        state.text,
        lambda: list(state.text_iter()),
    ):
        with pytest.raises(rl.BackendError, match="temperature") as caught:
            read()
        assert caught.value is state.error()
    with pytest.raises(KeyError, match="good"):
        state["missing"]


def test_a_batch_is_ordered_and_a_failure_costs_no_other_item(backend, capsys, caplog):
    @rl.function
    def program(s, number):
        """Number 0 is slow, 2 fails in the body, and 3 fails in the backend."""
        if number == 0:
            time.sleep(0.05)
        regex = "[" if number == 3 else str(number)
        s += f"{1 / (number - 2)}" + rl.gen("x", regex=regex)
        return s["x"]

    batch = [{"number": number} for number in range(5)]
    states = program.run_batch(batch, backend=backend, progress_bar=True)
    assert type(states[2].error()) is ZeroDivisionError
    assert type(states[3].error()) is rl.BackendError
    assert [states[number].ret_value for number in (0, 1, 4)] == ["0", "1", "4"]
    for read in (lambda: states[2]["x"], lambda: states[2].ret_value, states[2].text):
        with pytest.raises(ZeroDivisionError):
            read()
    assert "5/5" in capsys.readouterr().err
    assert "2 of 5 programs failed" in caplog.text

    one_by_one = program.run_batch([[0], [1]], backend=backend, generator_style=True)
    assert [state["x"] for state in one_by_one] == ["0", "1"]
