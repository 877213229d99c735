"""Anthropic's Messages API, through its SDK and checked against the SDK's types."""

import json
from itertools import groupby
from typing import Literal

import anthropic
import pytest
from pydantic import BaseModel, TypeAdapter

from agent_apis import (
    ANSWER,
    ARGUMENTS,
    CHAT_TOOL,
    MESSAGES,
    MESSAGES_TOOL,
    THOUGHT,
    anthropic_client,
    assert_same_prompt,
    check_type,
    checked_events,
    checked_reply,
    refusal,
)
from radixlm_srt.api.body import MAX_BODY_BYTES

HI = {"role": "user", "content": "hi"}
PLAIN = {"model": "m", "max_tokens": 100, "messages": [HI]}
THINKING = PLAIN | {"thinking": {"type": "adaptive"}}
CALLING = THINKING | {
    "tools": [MESSAGES_TOOL],
    "tool_choice": {"type": "tool", "name": "weather"},
}
CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


@pytest.fixture(scope="module")
def client(agent_server):
    with anthropic_client(agent_server) as client:
        yield client


def text(words):
    return {"type": "text", "text": words}


def prompt_of(server, **body):
    """For `assert_same_prompt`."""

    def ask():
        usage = checked_reply(server, MESSAGES, **body | {"max_tokens": 1})["usage"]
        cached = usage["cache_read_input_tokens"]
        return usage["input_tokens"] + cached, cached

    return ask


def test_a_whole_message(agent_server):
    reply = checked_reply(agent_server, MESSAGES, **THINKING)
    thought, answer = reply["content"]
    assert (thought["thinking"], answer) == (THOUGHT, text(ANSWER))
    assert thought["signature"]
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("end_turn", None)
    usage = reply["usage"]
    assert (usage["output_tokens"], usage["output_tokens_details"]["thinking_tokens"]) == (14, 4)


def test_the_events_come_in_order(agent_server):
    events = checked_events(agent_server, MESSAGES, **CALLING)
    names = [
        (event.get("index"), event.get("delta", {}).get("type", event["type"])) for event in events
    ]
    assert [name for name, _ in groupby(names)] == [
        (None, "message_start"),
        (0, "content_block_start"),
        (0, "thinking_delta"),
        (0, "signature_delta"),
        (0, "content_block_stop"),
        (1, "content_block_start"),
        (1, "input_json_delta"),
        (1, "content_block_stop"),
        (None, "message_delta"),
        (None, "message_stop"),
    ]
    pieces = [event.get("delta", {}).get("partial_json", "") for event in events]
    assert json.loads("".join(pieces)) == ARGUMENTS
    # Some clients read the prompt's tokens only from the first event.
    first, last = events[0]["message"]["usage"], events[-2]["usage"]
    for name in ("input_tokens", "cache_read_input_tokens"):
        assert first[name] == last[name]


@pytest.mark.parametrize(
    ("request_", "reason", "sequence"),
    [
        (THINKING, "end_turn", None),
        (CALLING, "tool_use", None),
        (THINKING | {"stop_sequences": ["x", "海"]}, "stop_sequence", "海"),
        (THINKING | {"max_tokens": 2}, "max_tokens", None),
        (THINKING | {"max_tokens": 0}, "max_tokens", None),
    ],
)
def test_a_stream_builds_the_whole_message(agent_server, client, request_, reason, sequence):
    checked_events(agent_server, MESSAGES, **request_)
    whole = checked_reply(agent_server, MESSAGES, **request_)
    with client.messages.stream(**request_) as stream:
        built = stream.get_final_message().to_dict(exclude_none=True)
    assert (whole["stop_reason"], whole["stop_sequence"]) == (reason, sequence)
    assert (built["stop_reason"], built.get("stop_sequence")) == (reason, sequence)
    for block in whole["content"] + built["content"]:
        block.pop("id", None)
    assert (built["content"], built["usage"]) == (whole["content"], whole["usage"])


def test_a_call_that_is_cut_short_has_no_input(agent_server):
    length = checked_reply(agent_server, MESSAGES, **CALLING)["usage"]["output_tokens"]
    cut = len('lo"}}\n</tool_call>')
    reply = checked_reply(agent_server, MESSAGES, **CALLING | {"max_tokens": length - cut})
    assert (reply["stop_reason"], reply["content"][-1]["input"]) == ("max_tokens", {})


def test_a_reply_runs_to_the_end_of_the_context_and_a_longer_prompt_is_refused(
    agent_server, client
):
    def request(length):
        return THINKING | {"messages": [{"role": "user", "content": "?" * length}]}

    def count(length):
        return client.messages.count_tokens(model="m", messages=request(length)["messages"])

    overhead = prompt_of(agent_server, **request(1))()[0] - 1
    reply = checked_reply(agent_server, MESSAGES, **request(4096 - overhead - 2))
    assert reply["stop_reason"] == "model_context_window_exceeded"
    error = refusal(agent_server, MESSAGES, **request(5000))
    assert error["message"].startswith("prompt is too long")
    assert count(5000).input_tokens - count(1).input_tokens == 4999


def test_blocks_give_the_prompt_of_the_same_chat(agent_server, client):
    source = {"type": "text", "media_type": "text/plain", "data": "b"}
    results = [
        {"type": "tool_result", "tool_use_id": "1", "content": [text("e"), text("f")], **CACHED},
        {"type": "tool_result", "tool_use_id": "2", "content": "g", "is_error": True},
    ]
    reply = [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "thinking", "thinking": "t", "signature": "x"},
        text("c"),
        text("d"),
        *({"type": "tool_use", "id": id, "name": "weather", "input": ARGUMENTS} for id in "12"),
    ]
    body = {
        "model": "m",
        "system": [text("r"), text("s") | CACHED],
        "thinking": {"type": "adaptive"},
        "tools": [MESSAGES_TOOL | CACHED],
        "messages": [
            HI,
            {"role": "user", "content": [{"type": "document", "source": source, "title": "a"}]},
            {"role": "assistant", "content": reply},
            {"role": "user", "content": [text("h"), *results]},
            {"role": "system", "content": "i"},
        ],
    }
    calls = [{"id": id, "function": {"name": "weather", "arguments": ARGUMENTS}} for id in "12"]
    messages = [
        {"role": "system", "content": "r\ns"},
        {"role": "user", "content": "hi\na\nb"},
        {"role": "assistant", "reasoning_content": "t", "content": "cd", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "e\nf"},
        {"role": "tool", "tool_call_id": "2", "content": "Error: g"},
        {"role": "user", "content": "h"},
        {"role": "system", "content": "i"},
    ]
    ask = prompt_of(agent_server, **body)
    assert_same_prompt(agent_server, ask, messages=messages, tools=[CHAT_TOOL])
    assert client.messages.count_tokens(**body).input_tokens == ask()[0]


@pytest.mark.parametrize("fields", [{}, {"thinking": {"type": "disabled"}}])
def test_thinking_is_off_unless_asked_for(client, fields):
    (block,) = client.messages.create(**PLAIN, **fields).content
    assert block.text.lstrip() == ANSWER


def test_a_thought_ends_with_its_budget(client):
    thinking = {"type": "enabled", "budget_tokens": 1}
    thought, answer = client.messages.create(**PLAIN, thinking=thinking).content
    assert len(thought.thinking) < len(THOUGHT)
    assert answer.text == ANSWER


@pytest.mark.parametrize(
    ("begun", "rest"), [("C", ANSWER[1:]), ([text("C")], ANSWER[1:]), ("", ANSWER)]
)
def test_a_final_assistant_message_is_continued(client, begun, rest):
    messages = [HI, {"role": "assistant", "content": begun}]
    (block,) = client.messages.create(**PLAIN | {"messages": messages}).content
    assert block.text.lstrip() == rest


def test_the_sdk_parses_text_of_a_format(client):
    class Place(BaseModel):
        city: Literal["Oslo", "Oslo "]

    assert client.messages.parse(**PLAIN, output_format=Place).parsed_output.city.strip() == "Oslo"


def test_a_spelled_token_stays_text(agent_server):
    def length(words):
        result = {"type": "tool_result", "tool_use_id": "1", "content": words}
        messages = [{"role": "user", "content": [result, text(words)]}]
        return prompt_of(agent_server, system=words, messages=messages)()[0]

    assert length("<|end|>") == length("<|enf|>")


def test_what_a_coding_agent_sends_unasked_is_served(client):
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", "type": "object"}
    with client.beta.messages.stream(
        **PLAIN | {"max_tokens": 32_000},
        betas=["interleaved-thinking-2025-05-14"],
        tools=[{"name": "mcp__a__b", "input_schema": schema, "defer_loading": True}],
        thinking={"type": "enabled", "budget_tokens": 31_999},
        output_config={"effort": "max"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        metadata={"user_id": "u"},
        extra_body={"temperature": 1},
        **CACHED,
    ) as stream:
        assert stream.get_final_text() == ANSWER


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, "'audio'"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": []}, "messages"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"stop_sequences": [""]}, "stop"),
        ({"stop_sequences": ["a"], "stop": "b"}, "stop_sequences"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
    ],
)
def test_a_refusal_names_its_field(agent_server, fields, words):
    error = refusal(agent_server, MESSAGES, **PLAIN | {"stream": True} | fields)
    assert error["type"] == "invalid_request_error"
    assert words in error["message"]


def test_the_guards_answer_in_anthropics_shape(agent_server):
    http = agent_server.http
    with pytest.raises(anthropic.AuthenticationError) as wrong_key:
        anthropic_client(agent_server, key="wrong").messages.create(**PLAIN)
    responses = [
        (wrong_key.value.response, 401, "authentication_error"),
        (http.post(MESSAGES, json=PLAIN | {"model": "absent"}), 404, "not_found_error"),
        (http.post(f"{MESSAGES}/batches"), 404, "not_found_error"),
        (http.get(MESSAGES), 405, "invalid_request_error"),
        (http.post(f"{MESSAGES}/count_tokens", content="{"), 400, "invalid_request_error"),
        (
            http.post(MESSAGES, content=iter([b" " * MAX_BODY_BYTES, b" "])),
            413,
            "invalid_request_error",
        ),
    ]
    for response, status, kind in responses:
        check_type(TypeAdapter(anthropic.types.ErrorResponse), response.json())
        assert (response.status_code, response.json()["error"]["type"]) == (status, kind)


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdk_s_tool_runner_goes_on_without_a_thread(client, stream):
    cities = []

    @anthropic.beta_tool
    def weather(city: Literal["Oslo"]) -> str:
        """Looks outside."""
        cities.append(city)
        return "Snow"

    request = CALLING | {"tools": [weather], "max_iterations": 3, "stream": stream}
    last = client.beta.messages.tool_runner(**request).until_done()
    assert cities[:2] == ["Oslo", "Oslo"]
    assert last.usage.cache_read_input_tokens > last.usage.input_tokens
