"""A model that thinks and calls tools, and strict readers of the Responses and Messages APIs."""

import anthropic
import orjson
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from serving import KEY

THOUGHT = "AB"
ANSWER = "C海🦉"
SCRIPT = f"<think>{THOUGHT}</think>\n{ANSWER}"
# It shows everything that a message can hold, and writes a reply as the model does.
TEMPLATE = """\
{{ bos_token }}{% if tools %}tools: {{ tools | tojson }}<|end|>{% endif %}
{% for m in messages %}{{ m.role }}:
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{{ "\\n\\n" }}{% endif %}
{%- if m.tool_call_id %}[{{ m.tool_call_id }}]{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|end|>{% endfor %}
{% if add_generation_prompt %}assistant:
{%- if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""

ARGUMENTS = {"city": "Oslo"}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "Looks outside"}
CHAT_TOOL = {"type": "function", "function": WEATHER | {"parameters": SCHEMA}}
RESPONSES_TOOL = {"type": "function", **WEATHER, "parameters": SCHEMA}
MESSAGES_TOOL = WEATHER | {"input_schema": SCHEMA}

RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
REPLY_TYPES = {RESPONSES: TypeAdapter(Response), MESSAGES: TypeAdapter(anthropic.types.Message)}
EVENT_TYPES = {
    RESPONSES: TypeAdapter(ResponseStreamEvent),
    MESSAGES: TypeAdapter(anthropic.types.RawMessageStreamEvent),
}


def anthropic_client(server, key=KEY):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def check_type(adapter, value):
    """Check a value against an SDK's type: nothing is converted, and no field is unknown."""
    _check_no_extras(adapter.validate_python(value, strict=True))


def _check_no_extras(value):
    if isinstance(value, list):
        for item in value:
            _check_no_extras(item)
    elif isinstance(value, BaseModel):
        assert not value.model_extra, value
        _check_no_extras([field for _, field in value])


def named_events(text):
    """The data of a stream's events, each of which must be named for its type."""
    *blocks, rest = text.split("\n\n")
    assert rest == ""
    events = []
    for block in blocks:
        name, data = block.split("\n")
        events.append(orjson.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def checked_reply(server, path, **body):
    reply = server.post(path, **body)
    check_type(REPLY_TYPES[path], reply)
    return reply


def checked_events(server, path, **body):
    response = server.http.post(path, json=body | {"stream": True})
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    events = named_events(response.text)
    for event in events:
        check_type(EVENT_TYPES[path], event)
    return events


def refusal(server, path, **body):
    """The error of a request that must get a 400."""
    response = server.http.post(path, json=body)
    assert response.status_code == 400, response.text
    return response.json()["error"]


def assert_same_prompt(server, ask, **chat):
    """Check that a request's prompt is a chat's, token for token.

    ``ask`` makes the request, and returns its prompt's length and how much of it was cached.
    """
    server.post("/flush_cache")
    usage = server.post("/v1/chat/completions", max_tokens=1, **chat)["usage"]
    length = usage["prompt_tokens"]
    assert ask() == (length, length - 1)  # The last token is always computed.
