"""An agent's loop finds its earlier steps in the cache, through every API.

Each loop yields every step's prompt length and cached tokens. Odd steps are streamed.
"""

import json
from itertools import pairwise

import pytest

from agent_apis import ARGUMENTS, CHAT_TOOL, MESSAGES_TOOL, RESPONSES_TOOL, anthropic_client

STEPS = 10
SYSTEM = "Be brief."
QUESTION = {"role": "user", "content": "Is it raining?"}


def chat_loop(server):
    completions = server.client.chat.completions
    messages = [{"role": "system", "content": SYSTEM}, QUESTION]
    request = {"model": "m", "messages": messages, "tools": [CHAT_TOOL]}
    request |= {"tool_choice": "required", "parallel_tool_calls": False}
    for step in range(STEPS):
        if step % 2:
            with completions.stream(**request, stream_options={"include_usage": True}) as stream:
                reply = stream.get_final_completion()
        else:
            reply = completions.create(**request)
        message = reply.choices[0].message
        (call,) = message.tool_calls
        assert json.loads(call.function.arguments) == ARGUMENTS
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": f"{step} mm"}]
        yield reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens


def responses_loop(server, next_input):
    responses = server.client.responses
    request = {"model": "m", "instructions": SYSTEM, "input": [QUESTION], "tools": [RESPONSES_TOOL]}
    request |= {"tool_choice": "required", "parallel_tool_calls": False}
    for step in range(STEPS):
        if step % 2:
            with responses.stream(**request) as stream:
                reply = stream.get_final_response()
        else:
            reply = responses.create(**request)
        _, call = reply.output
        assert json.loads(call.arguments) == ARGUMENTS
        result = {"type": "function_call_output", "call_id": call.call_id, "output": f"{step} mm"}
        request |= next_input(request["input"], reply, result)
        yield reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens


def by_previous_id(server):
    def next_input(items, reply, result):
        return {"previous_response_id": reply.id, "input": [result]}

    return responses_loop(server, next_input)


def by_items(server):
    def next_input(items, reply, result):
        return {"input": [*items, *reply.output, result], "store": False}

    return responses_loop(server, next_input)


def by_references(server):
    def next_input(items, reply, result):
        references = [{"type": "item_reference", "id": item.id} for item in reply.output]
        return {"input": [*items, *references, result]}

    return responses_loop(server, next_input)


def messages_loop(server):
    client = anthropic_client(server)
    messages = [QUESTION]
    request = {"model": "m", "max_tokens": 200, "messages": messages, "tools": [MESSAGES_TOOL]}
    request["tool_choice"] = {"type": "any", "disable_parallel_tool_use": True}
    request["thinking"] = {"type": "adaptive"}
    for step in range(STEPS):
        billing = f"x-anthropic-billing-header: cc_version=2; cch={step};"  # as Claude Code's
        request["system"] = [{"type": "text", "text": text} for text in (billing, SYSTEM)]
        if step % 2:
            with client.messages.stream(**request) as stream:
                reply = stream.get_final_message()
        else:
            reply = client.messages.create(**request)
        _, call = reply.content
        assert call.input == ARGUMENTS
        result = {"type": "tool_result", "tool_use_id": call.id, "content": f"{step} mm"}
        messages.append({"role": "assistant", "content": reply.content})
        messages.append({"role": "user", "content": [result]})
        cached = reply.usage.cache_read_input_tokens
        yield reply.usage.input_tokens + cached, cached


@pytest.mark.parametrize(
    "loop", [chat_loop, by_previous_id, by_items, by_references, messages_loop]
)
def test_every_step_finds_the_previous_prompt_and_its_thought_cached(agent_server, loop):
    agent_server.post("/flush_cache")
    steps = list(loop(agent_server))
    assert len(steps) == STEPS
    thought_tokens = 4  # The call after them was forced to its end, so the model never read it.
    for (earlier_length, _), (length, cached) in pairwise(steps):
        assert earlier_length + thought_tokens <= cached < length
