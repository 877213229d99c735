"""Constraints and tool calls over HTTP."""

import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest

from radixlm_srt.text.formats import find_format
from serving import serving
from tiny import TEMPLATE, byte_level_tokenizer, make_model, write_tokenizer

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "the fox"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", 'a"}b']}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "The weather in a city", "parameters": CITY},
    },
    {"type": "function", "function": {"name": "time"}},
]
ARGUMENTS = {"weather": CITY, "time": {"maxProperties": 0}}
# For each format of calls: what marks it in a chat template, and its special tokens.
FORMATS = {
    "hermes": ("{# tools <tool_call> #}", ["<tool_call>", "</tool_call>"]),
    "llama": ("{# tools ipython #}", ["<|python_tag|>"]),
    "mistral": ("{# tools [TOOL_CALLS] [ #}", ["[TOOL_CALLS]"]),
    "mistral-tagged": ("{# tools [TOOL_CALLS] [ARGS] #}", ["[TOOL_CALLS]", "[ARGS]"]),
    "ignorant": ("", []),
}


class Order(pydantic.BaseModel):
    item: Literal["lamp", "kettle"]
    gift: bool


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "x", "schema": CITY},
                }
            },
            '{"city": ".*"}',
        ),
        ({"response_format": {"type": "json_object"}}, r"(?s)\{.*\}"),
        ({"structured_outputs": {"json_object": True}}, r"(?s)\{.*\}"),
        ({"structured_outputs": {"json": CITY, "whitespace_pattern": ""}}, '{"city":".*"}'),
        *(({name: json.dumps(CITY)}, '{"city": ".*"}') for name in ("json_schema", "guided_json")),
        *(({name: "[0-9]{3}"}, r"\d{3}") for name in ("regex", "guided_regex")),
        *(({name: 'root ::= "a" [0-9]'}, r"a\d") for name in ("ebnf", "guided_grammar")),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        *(({name: ["yes", "no"]}, "yes|no") for name in ("guided_choice", "choices")),
        ({"grammar": '?start: "a" /[0-9]/'}, r"a\d"),
        ({"response_format": {"type": "json_object", "schema": CITY}}, '{"city": ".*"}'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_each_spelling_of_a_constraint(tiny_server, fields, pattern):
    fields = fields | {"max_tokens": 30, "close_within_budget": True}
    chat = tiny_server.post(CHAT, messages=HELLO, **fields)
    assert re.fullmatch(pattern, chat["choices"][0]["message"]["content"])
    completion = tiny_server.post("/v1/completions", prompt="a", **fields)
    assert re.fullmatch(pattern, completion["choices"][0]["text"])


def test_forced_tokens_are_reported_and_logprobs_are_finite(tiny_server):
    reply = tiny_server.post(
        CHAT, messages=HELLO, regex="12345[yn]", logprobs=True, top_logprobs=20
    )
    assert reply["usage"]["completion_tokens"] == 6
    assert reply["usage"]["completion_tokens_details"]["forced_tokens"] == 5
    entries = reply["choices"][0]["logprobs"]["content"]
    assert len(entries) == 6
    for entry in entries:
        finite = [top for top in entry["top_logprobs"] if -9999 <= top["logprob"] <= 0]
        assert len(finite) == 20

    params = {"ebnf": 'root ::= "12" [yn]', "regex": None}
    native = tiny_server.post("/generate", text="a", sampling_params=params)
    assert native["text"].startswith("12")
    assert native["meta_info"]["forced_tokens"] == 2


def test_openai_parse_and_outlines_clients(tiny_server):
    import outlines

    client = tiny_server.client
    reply = client.chat.completions.parse(model="m", messages=HELLO, response_format=Order)
    assert isinstance(reply.choices[0].message.parsed, Order)
    for connect in (outlines.from_openai, outlines.from_sglang, outlines.from_vllm):
        model = connect(client, "m")
        assert Order.model_validate_json(model("the fox", Order)).item in ("lamp", "kettle")
        if connect is not outlines.from_openai:
            assert model("the fox", Literal["a.b", "c"]) in ("a.b", "c")


@pytest.fixture(scope="module", params=FORMATS)
def family(request, tmp_path_factory):
    """A server whose model writes calls in one of the formats."""
    marks, tags = FORMATS[request.param]
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(tags)
    model = make_model(tmp_path_factory.mktemp("tools"))
    folder = write_tokenizer(model, tokenizer, marks + TEMPLATE)
    with serving(folder, "--kv-tokens", 8192) as server:
        server.form = find_format(marks)
        server.tag_ids = [tokenizer.token_to_id(tag) for tag in tags]
        yield server


def calls_in(choice):
    """The name and arguments of each call, checked against its tool's schema."""
    calls = []
    for call in choice.message.tool_calls or []:
        arguments = json.loads(call.function.arguments)
        jsonschema.validate(arguments, ARGUMENTS[call.function.name])
        calls.append((call.function.name, arguments))
    return calls


def test_required_named_and_parallel_calls(family):
    chat = family.client.chat.completions
    request = {"model": "m", "messages": HELLO, "tools": TOOLS, "n": 16, "seed": 0}

    required = chat.create(**request, tool_choice="required").choices
    assert {choice.finish_reason for choice in required} == {"tool_calls"}
    assert {choice.message.content for choice in required} == {None}
    assert {name for choice in required for name, _ in calls_in(choice)} == {"weather", "time"}
    most_calls = max(len(calls_in(choice)) for choice in required)
    assert (most_calls == 1) == (family.form.name == "llama3")

    single = chat.create(**request, tool_choice="required", parallel_tool_calls=False).choices
    assert {len(calls_in(choice)) for choice in single} == {1}

    only_time = {"type": "function", "function": {"name": "time"}}
    named = chat.create(**request, tool_choice=only_time).choices
    assert [calls_in(choice) for choice in named] == [[("time", {})]] * 16

    forbidden = chat.create(**request, tool_choice="none", max_tokens=20).choices
    assert not any(choice.message.tool_calls for choice in forbidden)

    with chat.stream(**request, tool_choice="required") as stream:
        streamed = stream.get_final_completion().choices
    assert list(map(calls_in, streamed)) == list(map(calls_in, required))
    ids = [call.id for choice in streamed for call in choice.message.tool_calls]
    assert len(set(ids)) == len(ids)
    is_mistral = family.form.start == "[TOOL_CALLS]"
    assert (len(ids[0]) == 9) == is_mistral


def test_under_auto_a_call_is_held_to_its_schema_once_begun(family):
    chat = family.client.chat.completions
    request = {"model": "m", "messages": HELLO, "tools": TOOLS, "n": 8, "seed": 0}

    no_tags = dict.fromkeys(family.tag_ids, -100)
    prose = chat.create(**request, max_tokens=12, logit_bias=no_tags).choices
    assert not any(choice.message.tool_calls for choice in prose)
    assert any(choice.message.content for choice in prose)

    if family.tag_ids:
        opening_tag = {family.tag_ids[0]: 30}
        begun = chat.create(**request, logit_bias=opening_tag, parallel_tool_calls=False).choices
        for choice in begun:
            assert calls_in(choice)
            assert choice.finish_reason == "tool_calls"


def test_a_template_that_ignores_tools_gets_them_in_the_system_message(real_server):
    question = [{"role": "user", "content": "What is the weather in Oslo?"}]
    (choice,) = real_server.client.chat.completions.create(
        model="m",
        messages=question,
        tools=TOOLS,
        tool_choice="required",
        temperature=0,
        parallel_tool_calls=False,
    ).choices
    assert calls_in(choice) == [("weather", {"city": "Oslo"})]

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Snow"}
    messages = [*question, choice.message.to_dict(), result]
    ids = real_server.post("/tokenize", messages=messages, tools=TOOLS)["tokens"]
    prompt = real_server.post("/detokenize", tokens=ids)["text"]
    turns = (
        r"system\n.*The weather in a city.*"
        r'assistant\n<tool_call>.*"Oslo".*'
        r"user\n<tool_response>\nSnow"
    )
    assert re.search(turns, prompt, re.S)
    assert "None" not in prompt


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/generate", {"text": "a", "regex": "a"}),
        ("/generate", {"text": "a", "sampling_params": {"grammar": 'start: "a"'}}),
        ("/v1/completions", {"prompt": "a", "tools": TOOLS}),
        ("/v1/completions", {"prompt": "a", "structured_outputs": {"json": False}}),
    ],
)
def test_a_constraint_in_the_wrong_place_is_refused(tiny_server, path, fields):
    assert tiny_server.http.post(path, json=fields).status_code == 400
