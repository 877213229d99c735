"""Programs, on the in-process engine and on a server."""

import threading

import pytest

import radixlm as rl
from radixlm_srt import SamplingParams
from serving import KEY

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module", params=["engine", "server"])
def backend(request, tiny_model):
    if request.param == "server":
        yield rl.RuntimeEndpoint(request.getfixturevalue("tiny_server").url, api_key=KEY)
    else:
        with rl.Engine(tiny_model, device="cpu", kv_tokens=4096, quiet=True) as engine:
            yield engine


def test_forks_continue_the_trunk_and_join(backend, tiny_engine):
    @rl.function
    def program(s, words):
        s += "the lazy dog " * 20 + rl.gen("trunk", 4, **GREEDY) + "\n"
        forks = s.fork(len(words))
        for i, word in enumerate(words):
            forks[i] += word
        forks += rl.gen("branch", 5, **GREEDY)
        forks.join()
        s += s["branch"][1]

    def complete(text, count):
        return tiny_engine.generate(text, SamplingParams(max_tokens=count, **GREEDY)).text

    state = program.run(words=["fox", "dog", "the"], backend=backend)
    trunk = "the lazy dog " * 20 + complete("the lazy dog " * 20, 4) + "\n"
    assert state["branch"] == [complete(trunk + word, 5) for word in ("fox", "dog", "the")]
    assert state.text() == trunk + state["branch"][1]
    trunk_tokens = state.get_meta_info("trunk")["prompt_tokens"]
    assert all(info["cached_tokens"] >= trunk_tokens - 1 for info in state.get_meta_info("branch"))
    with pytest.raises(RuntimeError, match="has ended"):
        state += rl.gen()


def test_a_fork_before_any_text_and_a_parameter_named_temperature(backend):
    @rl.function
    def program(s, temperature):
        forks = s.fork(2)
        forks += "the" + rl.gen("x", 6, temperature=temperature, seed=5)
        forks.join()

    first, second = program.run(temperature=1.0, backend=backend)["x"]
    assert first == second


def test_an_error_is_raised_wherever_its_value_is_read(backend):
    @rl.function
    def program(s):
        s += "the" + rl.gen("good", 2, **GREEDY) + rl.gen("bad", temperature=-1) + rl.gen("after")

    state = program.run(backend=backend)
    assert state.get_meta_info("good")["completion_tokens"] == 2
    for read in (lambda: state["bad"], lambda: state["after"], state.text):
        with pytest.raises(rl.BackendError, match="temperature"):
            read()


def test_an_error_in_the_body_leaves_no_thread(backend):
    @rl.function
    def program(s):
        s += "the" + rl.gen("x", 4000, ignore_eos=True)
        s += f"{rl.gen()}"

    before = set(threading.enumerate())
    with pytest.raises(TypeError, match="f-string"):
        program.run(backend=backend)
    assert set(threading.enumerate()) <= before
