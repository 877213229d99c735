"""OpenAI's Responses API, through its SDK and checked against the SDK's types."""

import json
from itertools import groupby
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from agent_apis import (
    ANSWER,
    ARGUMENTS,
    CHAT_TOOL,
    RESPONSES,
    RESPONSES_TOOL,
    THOUGHT,
    assert_same_prompt,
    checked_events,
    checked_reply,
    refusal,
)

CALLING = {"input": "hi", "tools": [RESPONSES_TOOL], "parallel_tool_calls": False}
PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'},
}
NAMESPACE = {
    "type": "namespace",
    "name": "mcp__sky__",
    "description": "",
    "tools": [RESPONSES_TOOL],
}


def order(events):
    """The events' types, with a run of deltas as one."""
    return [
        name for name, _ in groupby(event["type"].removeprefix("response.") for event in events)
    ]


def deltas(events, name):
    return "".join(event["delta"] for event in events if event["type"] == f"response.{name}.delta")


def part_events(name):
    inside = ["content_part.added", f"{name}.delta", f"{name}.done", "content_part.done"]
    return ["output_item.added", *inside, "output_item.done"]


def prompt_of(server, **body):
    """For `assert_same_prompt`."""

    def ask():
        usage = checked_reply(server, RESPONSES, max_output_tokens=1, **body)["usage"]
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]

    return ask


def test_a_whole_response(agent_server):
    reply = checked_reply(agent_server, RESPONSES, input="hi", metadata={"a": "b"})
    thought, message = reply["output"]
    assert thought["content"] == [{"type": "reasoning_text", "text": THOUGHT}]
    assert message["content"][0]["text"] == ANSWER
    assert (reply["status"], reply["metadata"]) == ("completed", {"a": "b"})
    usage = reply["usage"]
    assert (usage["output_tokens"], usage["output_tokens_details"]["reasoning_tokens"]) == (14, 4)
    assert usage["total_tokens"] == usage["input_tokens"] + 14


def test_the_events_come_in_order_and_build_the_stored_response(agent_server):
    events = checked_events(agent_server, RESPONSES, input="hi")
    items = [*part_events("reasoning_text"), *part_events("output_text")]
    assert order(events) == ["created", "in_progress", *items, "completed"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (deltas(events, "reasoning_text"), deltas(events, "output_text")) == (THOUGHT, ANSWER)

    response = events[-1]["response"]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert response["output"] == done
    for event in events:
        if "item_id" in event:
            assert event["item_id"] == done[event["output_index"]]["id"]
    assert agent_server.http.get(f"{RESPONSES}/{response['id']}").json() == response


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [RESPONSES_TOOL]},
    ],
)
def test_a_call(agent_server, choice):
    events = checked_events(agent_server, RESPONSES, **CALLING, tool_choice=choice)
    arguments = ["function_call_arguments.delta", "function_call_arguments.done"]
    assert order(events)[-5:] == ["output_item.added", *arguments, "output_item.done", "completed"]
    call = events[-1]["response"]["output"][-1]
    assert call["arguments"] == deltas(events, "function_call_arguments")
    assert (call["name"], json.loads(call["arguments"])) == ("weather", ARGUMENTS)


def test_a_call_names_its_namespace_and_can_be_sent_back(agent_server):
    request = CALLING | {"tools": [NAMESPACE], "tool_choice": "required"}
    first = checked_reply(agent_server, RESPONSES, **request)
    call = first["output"][-1]
    assert (call["namespace"], call["name"]) == ("mcp__sky__", "weather")

    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "rain"}
    name = "mcp__sky__weather"
    flat_call = {"function": {"name": name, "arguments": ARGUMENTS}}
    messages = [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "reasoning_content": THOUGHT, "tool_calls": [flat_call]},
        {"role": "tool", "tool_call_id": call["call_id"], "content": "rain"},
    ]
    flat_tool = CHAT_TOOL | {"function": CHAT_TOOL["function"] | {"name": name}}
    ask = prompt_of(
        agent_server, previous_response_id=first["id"], input=[result], tools=[NAMESPACE]
    )
    assert_same_prompt(agent_server, ask, messages=messages, tools=[flat_tool])


def test_a_custom_tool_is_called_with_text(agent_server):
    request = CALLING | {"tools": [PATCH], "tool_choice": {"type": "custom", "name": "apply_patch"}}
    events = checked_events(
        agent_server, RESPONSES, **request, max_output_tokens=120, close_within_budget=True
    )
    call = events[-1]["response"]["output"][-1]
    assert (call["type"], call["name"]) == ("custom_tool_call", "apply_patch")
    assert call["input"] == deltas(events, "custom_tool_call_input") != ""


def test_the_sdk_parses_text_of_a_format(agent_server):
    class Place(BaseModel):
        city: Literal["Oslo"]

    request = {"model": "m", "input": "hi", "text_format": Place}
    assert agent_server.client.responses.parse(**request).output_parsed == Place(city="Oslo")
    with agent_server.client.responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == Place(city="Oslo")
    form = {"format": {"type": "json_schema", "schema": Place.model_json_schema()}}
    checked_reply(agent_server, RESPONSES, input="hi", text=form)


@pytest.mark.parametrize(("most", "kind"), [(0, "message"), (2, "reasoning"), (6, "message")])
def test_a_response_that_is_cut_short_is_incomplete(agent_server, most, kind):
    last = checked_events(agent_server, RESPONSES, input="hi", max_output_tokens=most)[-1]
    response = last["response"]
    assert (last["type"], response["status"]) == ("response.incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert (response["output"][-1]["type"], response["output"][-1]["status"]) == (
        kind,
        "incomplete",
    )


def test_a_call_that_a_stop_string_cuts_is_incomplete(agent_server):
    fields = {"input": "hi", "tools": [RESPONSES_TOOL], "tool_choice": "required", "stop": "slo"}
    response = checked_events(agent_server, RESPONSES, **fields)[-1]["response"]
    call = response["output"][-1]
    assert (call["type"], call["status"]) == ("function_call", "incomplete")
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": None})


def test_items_give_the_prompt_of_the_same_chat(agent_server):
    packed = checked_reply(
        agent_server, RESPONSES, input="hi", include=["reasoning.encrypted_content"]
    )["output"][0]["encrypted_content"]
    arguments = json.dumps(ARGUMENTS)
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [RESPONSES_TOOL]},
        {"role": "user", "content": [{"type": "input_text", "text": text} for text in "ab"]},
        {"role": "user", "content": "c"},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": packed},
        {"type": "reasoning", "summary": [], "encrypted_content": "another server's"},
        {"role": "assistant", "id": "msg_1", "content": [{"type": "output_text", "text": "d"}]},
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": arguments},
        {"type": "custom_tool_call", "call_id": "2", "name": "apply_patch", "input": "e"},
        {"type": "function_call_output", "call_id": "1", "output": "f"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "g"},
    ]
    calls = [
        {"id": "1", "function": {"name": "weather", "arguments": arguments}},
        {"id": "2", "function": {"name": "apply_patch", "arguments": '{"input": "e"}'}},
    ]
    messages = [
        {"role": "system", "content": "s"},
        {"role": "user", "content": "a\nb\nc"},
        {"role": "assistant", "reasoning_content": THOUGHT, "content": "d", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "f"},
        {"role": "tool", "tool_call_id": "2", "content": "g"},
    ]
    ask = prompt_of(agent_server, instructions="s", input=items)
    assert_same_prompt(agent_server, ask, messages=messages, tools=[CHAT_TOOL])


def test_a_conversation_goes_on_without_its_instructions_or_its_deleted_responses(agent_server):
    responses = agent_server.client.responses
    first = responses.create(model="m", instructions="s", input="a")
    second = responses.create(model="m", input="b", previous_response_id=first.id)
    responses.delete(first.id)
    reply = {"role": "assistant", "reasoning_content": THOUGHT, "content": ANSWER}
    a, b, c = ({"role": "user", "content": text} for text in "abc")
    ask = prompt_of(agent_server, input="c", previous_response_id=second.id)
    assert_same_prompt(agent_server, ask, messages=[a, reply, b, reply, c])


def test_an_id_that_is_gone_is_a_clear_error(agent_server):
    responses = agent_server.client.responses
    deleted = responses.create(model="m", input="a")
    assert responses.retrieve(deleted.id) == deleted
    responses.delete(deleted.id)
    unstored = responses.create(model="m", input="a", store=False)
    for gone in (deleted, unstored):
        for method in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError, match=gone.id):
                method(gone.id)
        error = refusal(agent_server, RESPONSES, input="b", previous_response_id=gone.id)
        assert error["code"] == "previous_response_not_found"
        error = refusal(agent_server, RESPONSES, input=[{"id": gone.output[0].id}])
        assert error["param"] == "input[0].id"


def test_effort_none_turns_thinking_off(agent_server):
    ask = prompt_of(agent_server, input="hi", reasoning={"effort": "none"})
    messages = [{"role": "user", "content": "hi"}]
    off = {"enable_thinking": False}
    assert_same_prompt(agent_server, ask, messages=messages, chat_template_kwargs=off)


def test_a_spelled_token_stays_text(agent_server):
    def length(text):
        return prompt_of(agent_server, instructions=text, input=text)()[0]

    assert length("<|end|>") == length("<|enf|>")


def test_what_a_coding_agent_sends_unasked_is_served(agent_server):
    events = checked_events(
        agent_server,
        RESPONSES,
        instructions="s",
        input=[{"type": "message", "role": role, "content": "a"} for role in ("developer", "user")],
        tools=[RESPONSES_TOOL | {"strict": False}, PATCH, NAMESPACE],
        tool_choice="auto",
        max_output_tokens=100_000,
        reasoning={"effort": "xhigh", "summary": "auto"},
        text={"verbosity": "low"},
        include=["reasoning.encrypted_content", "web_search_call.action.sources"],
        store=False,
        prompt_cache_key="k",
        client_metadata={"a": "b"},
        truncation="auto",
        stream_options={"include_obfuscation": False},
        previous_response_id=None,
    )
    assert deltas(events, "output_text") == ANSWER


@pytest.mark.parametrize(
    ("fields", "param", "word"),
    [
        ({"tools": [RESPONSES_TOOL, {"type": "web_search"}]}, "tools[1].type", "web_search"),
        ({"tools": [RESPONSES_TOOL] * 2}, "tools", "weather"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "file_search"),
        ({"tool_choice": {"type": "function", "name": "absent"}}, "tool_choice", "not in tools"),
        ({"input": [{"type": "compaction"}]}, "input[0].type", "compaction"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0].type",
            "input_file",
        ),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0]", "call_id"),
        ({"input": None}, "input", "required"),
        ({"input": "海" * 2000}, "input", "context"),
        ({"max_output_tokens": -1}, "max_output_tokens", "max_output_tokens"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}},
            "text.format",
            "text.format",
        ),
        ({"background": True}, "background", "background"),
        ({"conversation": "c"}, "conversation", "conversation"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
    ],
)
def test_a_refusal_names_its_field(agent_server, fields, param, word):
    error = refusal(agent_server, RESPONSES, **{"input": "hi", "stream": True} | fields)
    assert error["param"] == param
    assert word in error["message"]
