"""Constraints and tool calls over HTTP."""

import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest

from radixlm_srt.text import tool_calls
from radixlm_srt.text.tool_calls import ToolCallParser, tool_format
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
    {"type": "function", "function": {"name": "weather", "description": "The weather in a city", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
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
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": CITY}}}, '{"city": ".*"}'),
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
    assert re.fullmatch(pattern, tiny_server.post(CHAT, messages=HELLO, **fields)["choices"][0]["message"]["content"])
    assert re.fullmatch(pattern, tiny_server.post("/v1/completions", prompt="a", **fields)["choices"][0]["text"])


def test_forced_tokens_are_reported_and_logprobs_are_finite(tiny_server):
    reply = tiny_server.post(CHAT, messages=HELLO, regex="12345[yn]", logprobs=True, top_logprobs=20)
    assert (reply["usage"]["completion_tokens"], reply["usage"]["completion_tokens_details"]) == (
        6,
        {"forced_tokens": 5},
    )
    entries = reply["choices"][0]["logprobs"]["content"]
    assert [sum(-9999 <= top["logprob"] <= 0 for top in entry["top_logprobs"]) for entry in entries] == [20] * 6
    native = tiny_server.post("/generate", text="a", sampling_params={"ebnf": 'root ::= "12" [yn]', "regex": None})
    assert (native["text"][:2], native["meta_info"]["forced_tokens"]) == ("12", 2)


def test_openai_parse_and_outlines_clients(tiny_server):
    import outlines

    client = tiny_server.client
    assert isinstance(
        client.chat.completions.parse(model="m", messages=HELLO, response_format=Order).choices[0].message.parsed, Order
    )
    for connect in (outlines.from_openai, outlines.from_sglang, outlines.from_vllm):
        model = connect(client, "m")
        assert Order.model_validate_json(model("the fox", Order)).item in ("lamp", "kettle")
        assert connect is outlines.from_openai or model("the fox", Literal["a.b", "c"]) in ("a.b", "c")


@pytest.mark.parametrize("form", [tool_calls.HERMES, tool_calls.LLAMA, tool_calls.MISTRAL, tool_calls.MISTRAL_TAGGED])
def test_two_calls_split_at_every_offset(form):
    calls, content = (
        [("f", '{"a": "}\\"{", "b": {"name": "g"}}'), ("g.h", "{}")],
        "" if form.only_at_start else "So <to [T",
    )
    text = content + "\n" * bool(content) + form.start + form.before_name
    text += form.between.join(name + form.after_name + arguments for name, arguments in calls) + form.end
    for pieces in [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        parser = ToolCallParser(form, after_text=True)
        results = [parser.push(piece, final=False) for piece in pieces] + [parser.push("", final=True)]
        parts = [part for _, own in results for part in own]
        found = [(part.name, "".join(p.arguments for p in parts if p.call == part.call)) for part in parts if part.name]
        assert ("".join(text for text, _ in results), found) == (content, calls)


@pytest.fixture(scope="module", params=FORMATS)
def family(request, tmp_path_factory):
    marks, tags = FORMATS[request.param]
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(tags)
    folder = write_tokenizer(make_model(tmp_path_factory.mktemp("tools")), tokenizer, marks + TEMPLATE)
    with serving(folder, "--kv-tokens", 8192) as server:
        server.form, server.tag_ids = tool_format(marks), [tokenizer.token_to_id(tag) for tag in tags]
        yield server


def calls_in(choice):
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]
    for name, arguments in calls:
        jsonschema.validate(arguments, {"weather": CITY, "time": {"maxProperties": 0}}[name])
    return calls


def test_required_named_and_parallel_calls(family):
    def ask(**options):
        return family.client.chat.completions.create(
            model="m", messages=HELLO, tools=TOOLS, n=16, seed=0, **options
        ).choices

    choices = ask(tool_choice="required")
    assert {(choice.finish_reason, choice.message.content) for choice in choices} == {("tool_calls", None)}
    assert {name for choice in choices for name, _ in calls_in(choice)} == {"weather", "time"}
    assert max(len(calls_in(choice)) for choice in choices) > 1
    assert {len(calls_in(choice)) for choice in ask(tool_choice="required", parallel_tool_calls=False)} == {1}
    named = ask(tool_choice={"type": "function", "function": {"name": "time"}})
    assert [calls_in(choice) for choice in named] == [[("time", {})]] * 16
    assert not any(choice.message.tool_calls for choice in ask(tool_choice="none", max_tokens=20))

    with family.client.chat.completions.stream(
        model="m", messages=HELLO, tools=TOOLS, n=16, seed=0, tool_choice="required"
    ) as stream:
        streamed = stream.get_final_completion().choices
    assert list(map(calls_in, streamed)) == list(map(calls_in, choices))
    ids = [call.id for choice in streamed for call in choice.message.tool_calls]
    assert len(set(ids)) == len(ids) and (len(ids[0]) == 9) == (family.form.start == "[TOOL_CALLS]")


def test_under_auto_a_call_is_held_to_its_schema_once_begun(family):
    def ask(**options):
        return family.client.chat.completions.create(
            model="m", messages=HELLO, tools=TOOLS, n=8, seed=0, **options
        ).choices

    prose = ask(max_tokens=12, logit_bias=dict.fromkeys(family.tag_ids, -100))
    assert not any(choice.message.tool_calls for choice in prose) and any(choice.message.content for choice in prose)
    if family.tag_ids:
        begun = ask(logit_bias={family.tag_ids[0]: 30}, parallel_tool_calls=False)
        assert all(calls_in(choice) and choice.finish_reason == "tool_calls" for choice in begun)


def test_a_template_that_ignores_tools_gets_them_in_the_system_message(real_server):
    question = [{"role": "user", "content": "What is the weather in Oslo?"}]
    (choice,) = real_server.client.chat.completions.create(
        model="m", messages=question, tools=TOOLS, tool_choice="required", temperature=0, parallel_tool_calls=False
    ).choices
    assert calls_in(choice) == [("weather", {"city": "Oslo"})]
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Snow"}
    ids = real_server.post("/tokenize", messages=[*question, choice.message.to_dict(), result], tools=TOOLS)["tokens"]
    prompt = real_server.post("/detokenize", tokens=ids)["text"]
    assert re.search(
        r'system\n.*The weather in a city.*assistant\n<tool_call>.*"Oslo".*user\n<tool_response>\nSnow', prompt, re.S
    )
    assert "None" not in prompt


@pytest.mark.parametrize("form", [tool_calls.HERMES, tool_calls.LLAMA, tool_calls.MISTRAL])
def test_under_auto_a_call_spelled_as_text_is_held_too(tiny_engine, form):
    from radixlm_srt import SamplingParams

    constraints, tools = tiny_engine._frontend.constraints, tool_calls.Tools(form, {"weather": CITY}, False, True)
    matcher = (
        constraints._compiler.compile(constraints.build(SamplingParams(), tools, "none").grammar, False)
        .result()
        .matcher
    )

    def accepts(text):
        ids, trial = tiny_engine.tokenize(text)[1:], matcher.deep_copy()
        return trial.try_consume_tokens(ids) == len(ids) and trial.is_accepting()

    call = f"{form.start}{form.before_name}%s{form.after_name}%s{form.end}"
    assert accepts(call % ("weather", '{"city": "Oslo"}')) and accepts('{"a": <tool [T') and accepts("")
    assert not accepts(call % ("weather", '{"city": "Rome"}')) and not accepts(call % ("other", "{}"))
    assert not accepts(tool_calls.LLAMA_TAG + call % ("other", "{}"))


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
