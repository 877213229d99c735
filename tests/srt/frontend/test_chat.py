"""`Engine.chat` and its kin take a reply apart: its thought, its content and its tool calls."""

import asyncio
import pickle

import pytest

from radixlm_srt import Engine, RequestError, SamplingParams
from tiny import make_scripted_model

HELLO = [{"role": "user", "content": "the fox"}]
CITY = {"properties": {"city": {"enum": ["Oslo", "Åre"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "parameters": CITY | {"additionalProperties": False}}
TOOLS = [{"type": "function", "function": WEATHER}]
MUST_CALL = {"tools": TOOLS, "tool_choice": "required"}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = make_scripted_model(tmp_path_factory.mktemp("thinker"), "<think>AB</think>\nCD")
    with Engine(folder, device="cpu", kv_tokens=512, quiet=True) as engine:
        yield engine


def test_the_text_stays_whole_beside_its_thought_and_content(thinker):
    params = [SamplingParams(temperature=0, n=2), SamplingParams(temperature=0, max_tokens=2)]
    first, second, short = thinker.chat([HELLO, HELLO], params)
    assert first.text == second.text == "<think>AB</think>\nCD"
    assert (second.reasoning, second.content, second.tool_calls) == ("AB", "CD", [])
    assert (short.reasoning, short.content) == ("A", "")
    assert first.message == {"role": "assistant", "content": "CD", "reasoning_content": "AB"}
    assert pickle.loads(pickle.dumps(first)) == first


def test_only_a_chat_has_a_message(thinker):
    output = thinker.generate("the", SamplingParams(max_tokens=1))
    assert (output.reasoning, output.content, output.tool_calls) == (None, None, None)
    with pytest.raises(ValueError, match="Only a chat"):
        _ = output.message


def test_a_constrained_chat_is_still_parsed(thinker):
    assert thinker.chat(HELLO, SamplingParams(choices=["CD"], max_tokens=20)).parsed == "CD"


def test_calls_are_the_same_whole_awaited_and_streamed(tiny_engine):
    params = SamplingParams(n=8, seed=0, temperature=100)
    whole = tiny_engine.chat(HELLO, params, **MUST_CALL)
    awaited = asyncio.run(tiny_engine.chat_async(HELLO, params, **MUST_CALL))
    streamed = [[] for _ in whole]
    for part in tiny_engine.chat_stream(HELLO, params, **MUST_CALL):
        streamed[part.index] += part.tool_calls

    def without_ids(replies):
        return [[(call.name, call.arguments) for call in calls] for calls in replies]

    expected = without_ids(output.tool_calls for output in whole)
    assert without_ids(output.tool_calls for output in awaited) == expected
    assert without_ids(streamed) == expected
    assert [len(calls) for calls in expected] == [out.text.count("weather") for out in whole]
    assert max(map(len, expected)) > 1
    assert {arguments["city"] for calls in expected for _, arguments in calls} == {"Oslo", "Åre"}


def test_a_call_that_was_cut_short_is_left_out(tiny_engine):
    options = MUST_CALL | {"parallel_tool_calls": False}
    whole = tiny_engine.chat(HELLO, SamplingParams(temperature=0), **options)
    length = len(whole.token_ids) - len('"}}\n</tool_call>')
    output = tiny_engine.chat(HELLO, SamplingParams(temperature=0, max_tokens=length), **options)
    assert "city" in output.text
    assert (output.finish_reason, output.tool_calls) == ("length", [])


def test_a_tool_loop_finds_its_earlier_prompt_cached(tiny_engine):
    options = MUST_CALL | {"parallel_tool_calls": False}
    messages = list(HELLO)
    earlier = 0
    for _ in range(3):
        output = tiny_engine.chat(messages, SamplingParams(seed=0), **options)
        assert output.prompt_tokens == len(tiny_engine.chat_prompt(messages, **options))
        assert output.cached_tokens >= earlier
        earlier = output.prompt_tokens
        (call,) = output.tool_calls
        messages += [output.message, {"role": "tool", "tool_call_id": call.id, "content": "Snow"}]


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"tools": TOOLS[0]}, "tools"),
        ({"tools": [len]}, "tools[0]"),
        ({"tools": TOOLS, "tool_choice": "weather"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"thinking": "no"}, "thinking"),
        ({"reasoning_effort": 3}, "reasoning_effort"),
        ({"parallel_tool_calls": None}, "parallel_tool_calls"),
        ({"thinking": False, "chat_template_kwargs": "x"}, "chat_template_kwargs"),
    ],
)
def test_a_bad_option_is_named(tiny_engine, options, param):
    with pytest.raises(RequestError) as refusal:
        tiny_engine.chat(HELLO, **options)
    assert refusal.value.param == param


def test_an_unknown_option_is_a_type_error(tiny_engine):
    with pytest.raises(TypeError, match="tool'"):
        tiny_engine.chat(HELLO, tool=TOOLS)
