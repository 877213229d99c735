"""What chat clients send unasked is served. These tests run the route without HTTP."""

import json
import threading

import pytest
from fastapi.testclient import TestClient
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from radixlm_srt import Engine, RequestError
from radixlm_srt.api.json_pieces import encode
from radixlm_srt.api.openai.bodies import ChatBody
from radixlm_srt.api.openai.chat import chat_call
from radixlm_srt.api.service import Service
from radixlm_srt.api.tokenizing import tokenize
from radixlm_srt.grammar.checker import Checker
from radixlm_srt.server.app import create_app
from radixlm_srt.server.config import ServerConfig
from tiny import make_scripted_model

CONTEXT = 1024
HELLO = [{"role": "user", "content": "the fox"}]
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("clock", "lamp", "door")]
# It shows what it is given: the thoughts sent back, and the settings for thinking.
TEMPLATE = (
    "{% if reasoning_effort == 'medium' %}{{ raise_exception('Not a level') }}{% endif %}"
    "[{{ enable_thinking }}|{{ reasoning_effort }}]"
    "{% for m in messages %}{{ m.role }}({{ m.reasoning_content }}): {{ m.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    make_scripted_model(folder, "<think>AB</think>\nCD", TEMPLATE)
    with Engine(folder, device="cpu", kv_tokens=2048, context_length=CONTEXT, quiet=True) as engine:
        yield Service(engine._frontend, "m")


def prepared(service, **fields):
    return chat_call(service, {"messages": HELLO, "temperature": 0} | fields)


def answer(service, **fields):
    call = prepared(service, **fields)
    outputs = service.frontend.core.submit(call.choices).get(whole=True)
    return json.loads(b"".join(encode(call.writer.whole(outputs))))


def message(service, **fields):
    return answer(service, **fields)["choices"][0]["message"]


def prompt(service, **fields):
    (choice,) = prepared(service, **fields).choices
    return service.frontend.tokenizer.decode(memoryview(choice.job.prompt).cast("i").tolist())


def test_every_field_of_openai_s_package_is_known():
    known = {*ChatBody.__struct_fields__, *ChatBody.INERT, *ChatBody.REFUSED}
    assert set(CompletionCreateParamsStreaming.__annotations__) <= known


@pytest.mark.parametrize(
    "fields",
    [
        {"store": True, "metadata": {"session": "1"}, "session_id": "1"},
        {"verbosity": "low"},
        {"prediction": {"type": "content", "content": "CD"}},
        {"reasoning_effort": "xhigh"},
        {"reasoning": {"effort": "high", "summary": "auto"}},
        {"thinking": {"type": "adaptive"}},
        {"stream_options": {"include_usage": True, "include_obfuscation": False}},
        {"max_tokens": -1, "thinking_token_budget": -1},
        {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False, "stop": []},
    ],
    ids=str,
)
def test_a_field_that_the_answer_can_do_without(service, fields):
    assert message(service, **fields)["content"] == "CD"


@pytest.mark.parametrize(
    "fields",
    [
        {"functions": [{"name": "clock"}]},
        {"web_search_options": {}},
        {"modalities": ["text", "audio"]},
        {"tool_choice": {"type": "custom", "custom": {"name": "clock"}}},
        {"thinking": "hard"},
    ],
    ids=str,
)
def test_a_field_that_it_cannot_is_refused(service, fields):
    with pytest.raises(RequestError) as refusal:
        prepared(service, **fields)
    assert [refusal.value.param] == list(fields)


@pytest.mark.parametrize("limit", [{"max_tokens": CONTEXT}, {"max_completion_tokens": 32_000}])
def test_a_reply_runs_to_the_context_s_end_at_most(service, limit):
    long = [{"role": "user", "content": "7" * (CONTEXT - 50)}]
    reply = answer(service, messages=long, ignore_eos=True, **limit)
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["usage"]["total_tokens"] == CONTEXT

    with pytest.raises(RequestError) as refusal:
        prepared(service, messages=long * 2, **limit)
    assert (refusal.value.param, refusal.value.code) == ("messages", "context_length_exceeded")


def test_a_thought_has_both_names_and_its_tokens_are_counted(service):
    reply = answer(service, n=2)
    said = reply["choices"][1]["message"]
    assert said["reasoning"] == said["reasoning_content"] == "AB"
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 2 * 4

    call = prepared(service, stream=True, stream_options={"include_usage": True})
    mailbox = service.frontend.core.submit(call.choices)
    chunks = []
    while parts := mailbox.get(whole=False):
        chunks += call.writer.events(parts[0])
    assert "".join(chunk["choices"][0]["delta"].get("reasoning", "") for chunk in chunks) == "AB"
    (last,) = call.writer.last_events()
    assert last["usage"]["completion_tokens_details"]["reasoning_tokens"] == 4


every_budget = pytest.mark.parametrize(
    "field",
    ["thinking_budget", "thinking_token_budget", "reasoning.max_tokens", "thinking.budget_tokens"],
)


def budget(field, tokens):
    outer, _, inner = field.partition(".")
    return {outer: {inner: tokens} if inner else tokens}


@every_budget
def test_a_thought_ends_at_its_budget(service, field):
    assert message(service, **budget(field, 1), max_tokens=20)["reasoning"] == "A"
    with pytest.raises(RequestError) as refusal:
        prepared(service, **budget(field, -2))
    assert refusal.value.param == field


@every_budget
def test_a_server_waits_for_no_budgets_grammar_on_its_loop(service, field, monkeypatch):
    threads = []
    check = Checker.check

    def check_and_note(checker, source):
        threads.append(threading.current_thread().name)
        return check(checker, source)

    monkeypatch.setattr(Checker, "check", check_and_note)
    client = TestClient(create_app(service.frontend, ServerConfig()), "http://127.0.0.1")
    fields = {"messages": HELLO, "max_tokens": 1} | budget(field, 1)
    assert client.post("/v1/chat/completions", json=fields).status_code == 200
    (thread,) = threads
    assert thread.startswith("radixlm-intake")


@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}])
def test_a_thought_can_be_left_out(service, fields):
    assert message(service, **fields) == {"role": "assistant", "content": "CD", "refusal": None}


@pytest.mark.parametrize(
    "turn",
    [
        {"content": "CD", "reasoning_content": "AB"},
        {"content": "CD", "reasoning": "AB"},
        {"content": "CD", "reasoning": "AB", "reasoning_content": ""},
        {"content": [{"type": "thinking", "thinking": "AB"}, {"type": "text", "text": "CD"}]},
        {"content": [{"type": "reasoning", "text": "AB"}, {"type": "text", "text": "CD"}]},
    ],
    ids=str,
)
def test_a_thought_is_taken_back(service, turn):
    messages = [*HELLO, {"role": "assistant", **turn}, *HELLO]
    assert "assistant(AB): CD<|end|>" in prompt(service, messages=messages)
    counted = tokenize(service, {"messages": messages})["count"]
    assert counted == prepared(service, messages=messages).choices[0].job.prompt_length


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({}, "[|]"),
        ({"reasoning_effort": "low"}, "[True|low]"),
        ({"reasoning_effort": "medium"}, "[True|high]"),
        ({"reasoning_effort": "none"}, "[False|none]"),
        ({"reasoning": {"effort": "high", "enabled": True}}, "[True|high]"),
        ({"thinking": {"type": "disabled"}}, "[False|]"),
        ({"enable_thinking": False}, "[False|]"),
        ({"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True}}, "[True|]"),
    ],
    ids=str,
)
def test_the_template_is_told_how_to_think(service, fields, shown):
    assert prompt(service, **fields).startswith(shown)


def test_allowed_tools_narrows_the_calls_and_keeps_the_prompt(service):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:2]}}
    request = {"tools": TOOLS, "parallel_tool_calls": False}
    (call,) = message(service, **request, tool_choice=choice)["tool_calls"]
    assert call["function"] == {"name": "lamp", "arguments": "{}"}
    assert prompt(service, **request, tool_choice=choice) == prompt(service, **request)

    with pytest.raises(RequestError, match="not in tools"):
        prepared(service, tools=TOOLS[:1], tool_choice=choice)


def test_a_reply_that_may_call_nothing_still_sees_earlier_calls(service):
    calls = [{"id": name, "function": {"name": name, "arguments": ""}} for name in ("lamp", "door")]
    messages = [
        *HELLO,
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "lamp", "content": "It is lit"},
        {"role": "tool", "tool_call_id": "door", "content": None},
    ]
    text = prompt(service, messages=messages, tools=TOOLS, tool_choice="none")
    assert '"lamp"' in text
    assert "It is lit" in text
    assert "clock" not in text
