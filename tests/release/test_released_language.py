"""The names, arguments and attributes that `radixlm` was released with."""

import asyncio
import re
from operator import attrgetter
from pathlib import Path

import pytest
from released import assert_holds, assert_takes

import radixlm as rl

NAMES = """
    function Program State
    gen gen_int gen_string select separate_reasoning
    system system_begin system_end
    user user_begin user_end
    assistant assistant_begin assistant_end
    total_probability distinct_prefix_probability token_length_normalized
    greedy_token_selection unconditional_likelihood_normalized
    Engine Runtime RuntimeEndpoint OpenAI set_default_backend flush_cache
    BackendError Cancelled CompileError
"""
ERROR_BASES = {"BackendError": RuntimeError, "Cancelled": RuntimeError, "CompileError": TypeError}


def gen(
    name=None,
    max_tokens=None,
    min_tokens=None,
    n=None,
    stop=None,
    stop_token_ids=None,
    stop_regex=None,
    temperature=None,
    top_p=None,
    top_k=None,
    min_p=None,
    frequency_penalty=None,
    presence_penalty=None,
    ignore_eos=None,
    return_logprob=None,
    logprob_start_len=None,
    top_logprobs_num=None,
    return_text_in_logprobs=None,
    dtype=None,
    choices=None,
    choices_method=None,
    regex=None,
    json_schema=None,
    *,
    grammar=None,
    close_within_budget=None,
    repetition_penalty=None,
    logit_bias=None,
    seed=None,
    heal=None,
): ...


def select(name=None, choices=None, temperature=0, choices_method=rl.total_probability): ...


def run_batch(
    self, batch_kwargs, *, num_threads="auto", progress_bar=False, generator_style=False
): ...


SIGNATURES = {
    "function": lambda func=None, num_api_spec_tokens=None: ...,
    "gen": gen,
    "gen_int": lambda name=None, max_tokens=None: ...,
    "gen_string": lambda name=None, max_tokens=None: ...,
    "image": lambda source: ...,
    "select": select,
    "separate_reasoning": lambda expr, model_type=None: ...,
    "system": lambda expr=None: ...,
    "system_begin": lambda: ...,
    "system_end": lambda: ...,
    "user": lambda expr=None: ...,
    "user_begin": lambda: ...,
    "user_end": lambda: ...,
    "assistant": lambda expr=None: ...,
    "assistant_begin": lambda: ...,
    "assistant_end": lambda: ...,
    "set_default_backend": lambda backend: ...,
    "flush_cache": lambda backend=None: ...,
    "Engine": lambda model=None, *, model_path=None: ...,
    "Runtime": lambda model=None, *, model_path=None: ...,
    "RuntimeEndpoint": lambda base_url, api_key=None, verify=None, *, timeout=600: ...,
    "OpenAI": lambda model_name, *, base_url=None, api_key=None, extra_body=None, timeout=600: ...,
    "Program.run": lambda self, /: ...,
    "Program.__call__": lambda self, /: ...,
    "Program.run_async": lambda self, /: ...,
    "Program.run_batch": run_batch,
    "Program.bind": lambda self: ...,
    "Program.compile": lambda self: ...,
    "State.get_var": lambda self, name: ...,
    "State.set_var": lambda self, name, value: ...,
    "State.value": lambda self, name: ...,
    "State.get_meta_info": lambda self, name: ...,
    "State.text": lambda self: ...,
    "State.messages": lambda self: ...,
    "State.var_scope": lambda self, name: ...,
    "State.fork": lambda self, size=1: ...,
    "State.copy": lambda self: ...,
    "State.sync": lambda self: ...,
    "State.error": lambda self: ...,
    "State.cancel": lambda self: ...,
    "State.system": lambda self, expr=None: ...,
    "State.user": lambda self, expr=None: ...,
    "State.assistant": lambda self, expr=None: ...,
    "State.text_iter": lambda self, var_name=None: ...,
    "State.text_async_iter": lambda self, var_name=None, return_meta_data=False: ...,
    "State.html": lambda self: ...,
    "State._repr_html_": lambda self: ...,
}

# This list is closed: a new option would take a keyword from a body.
RUN_OPTIONS = """
    backend stream seed timeout use_thread
    chat_template_kwargs cache_salt priority
    max_tokens max_new_tokens min_tokens n heal
    stop stop_token_ids stop_regex ignore_eos
    temperature top_p top_k min_p
    frequency_penalty presence_penalty repetition_penalty
    return_logprob logprob_start_len top_logprobs_num return_text_in_logprobs
"""


@pytest.fixture(scope="module")
def local(tiny_engine):
    with rl.Engine(tiny_engine) as backend:
        yield backend


@rl.function
def write(s, expression):
    s += "the fox," + expression


@pytest.mark.parametrize("name", NAMES.split())
def test_a_name_is_exported(name):
    assert hasattr(rl, name)
    assert name in rl.__all__


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_holds(name):
    assert_takes(attrgetter(name)(rl), SIGNATURES[name])


@pytest.mark.parametrize("name", ERROR_BASES)
def test_an_error_keeps_its_base(name):
    assert issubclass(getattr(rl, name), ERROR_BASES[name])


@pytest.mark.parametrize("backend_name", ["Engine", "Runtime", "RuntimeEndpoint", "OpenAI"])
def test_a_backend_keeps_its_methods(backend_name):
    kind = getattr(rl, backend_name)
    for name in ("close", "shutdown", "flush_cache", "__enter__"):
        assert_takes(getattr(kind, name), lambda self: ...)
    assert callable(kind.__exit__)


def test_a_batch_takes_a_checkpoint():
    assert_takes(rl.Program.run_batch, lambda self, batch_kwargs, *, checkpoint=None: ...)
    assert_takes(rl.Program.run_batch, lambda self, batch_kwargs, *, allow_changes=False: ...)


def test_a_run_takes_the_released_options_and_no_others(local):
    @rl.function
    def echo(s, /, **keywords):
        return set(keywords)

    # No call lists the options, but the name of a new one would be a word of the source.
    options = set(RUN_OPTIONS.split())
    words = set(options)
    for path in Path(rl.__file__).parent.rglob("*.py"):
        words.update(re.findall(r"\b[a-z_]\w*", path.read_text()))
    state = echo.run(**dict.fromkeys(words) | {"backend": local})
    assert words - state.ret_value == options


def test_a_body_s_parameter_wins_over_an_option(local):
    @rl.function
    def echo(s, temperature):
        return temperature

    assert echo.run(temperature="warm", backend=local).ret_value == "warm"


def test_the_meta_info_of_a_gen(backend):
    scored = rl.gen(
        "x",
        ignore_eos=True,
        return_logprob=True,
        logprob_start_len=0,
        top_logprobs_num=1,
        return_text_in_logprobs=True,
    )
    released = {
        "prompt_tokens": int,
        "cached_tokens": int,
        "completion_tokens": 128,
        "forced_tokens": 0,
        "finish_reason": {"type": "length", "length": 128},
        "input_token_logprobs": list,
        "input_top_logprobs": list,
        "output_token_logprobs": [[float, int, str]] * 128,
        "output_top_logprobs": [[[float, int, str]]] * 128,
    }
    assert_holds(write.run(scored, backend=backend).get_meta_info("x"), released)


def test_the_meta_info_of_a_select(backend):
    state = write.run(rl.select("x", [" dog", " fox"]), backend=backend)
    released = {
        "scores": [float, float],
        "probabilities": [float, float],
        "input_token_logprobs": [list, list],
    }
    assert_holds(state.get_meta_info("x"), released)


@pytest.mark.parametrize(("name", "kind"), [("gen_int", int), ("gen_string", str)])
def test_a_typed_gen_takes_n_third_and_gen_s_keywords(local, name, kind):
    expression = getattr(rl, name)("x", 8, 2, close_within_budget=True, temperature=0)
    assert_holds(write.run(expression, backend=local).value("x"), [kind, kind])


def test_variables_and_forks(local):
    @rl.function
    def program(s):
        s["set"] = "value"
        s += "the fox," + rl.separate_reasoning(rl.gen("x", 1))

    @rl.function
    def forking(s):
        forks = s.fork(2)
        assert_takes(forks.join, lambda mode="gather_variable": ...)
        assert list(forks) == [forks[0], forks[1]]
        forks += "a"
        forks += ["b", "c"]
        forks += lambda index: str(index)
        forks[0] += "!"
        forks.join(mode="concate_and_append")

    state = program.run(backend=local)
    assert state["set"] == "value"
    assert "x_reasoning_content" in state
    assert forking.run(backend=local).text() == "ab0!ac1"


def test_the_ways_to_run(local):
    @rl.function
    def join(s, first, second):
        s += "Say " + first + second + rl.gen("x", 1)
        return first + second

    compiled = join.compile(first="a")
    states = [
        join("a", "b", backend=local),
        join.bind(first="a").run(second="b", backend=local),
        asyncio.run(join.run_async("a", second="b", backend=local)),
        *join.run_batch([["a", "b"], {"first": "a", "second": "b"}], backend=local),
        compiled.run(second="b", backend=local),
    ]
    assert isinstance(join, rl.Program)
    assert_holds(states, [rl.State] * 6)
    assert {state.ret_value for state in states} == {"ab"}
    assert compiled.prefix == "Say a"
    assert isinstance(compiled.mermaid(), str)
