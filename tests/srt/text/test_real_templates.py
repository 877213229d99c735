"""Each format against real templates: what they write is allowed, read, and written again."""

import json
from functools import cache

import pytest

from radixlm_srt.text.formats import Tools
from reply_formats import QUESTION, Family, as_objects, real_template

FORMAT_OF = {
    "hermes": ["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507", "smollm2"],
    "qwen-xml": [
        *("qwen3_coder", "qwen3_coder_next", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6"),
        *("qwen3_8", "nemotron_3_nano", "nemotron_3_ultra"),
    ],
    "llama3": ["llama3_1", "llama3_2"],
    "mistral": ["mistral_large_4", "mistral_medium_3_5", "mistral_medium_3_5_v2"],
    "harmony": ["gptoss"],
    "gemma4": ["gemma4", "gemma4_v5", "gemma4_v9", "gemma4_v10"],
    "phi4-mini": ["phi4_mini"],
    "deepseek-v3": ["deepseekv3_v2", "deepseekv3_v4"],
    "deepseek-v3.1": ["deepseekv3_v5", "deepseekv3_v6"],
    "deepseek-v4.1": ["deepseekv4_1_flash", "deepseekv4_1_flash_1017"],
    "glm-4.5": ["glm4moe"],
    "glm": ["glm4_7", "glm5_1", "glm5_2", "glm5_3"],
}
NAMES = [name for names in FORMAT_OF.values() for name in names]
# These drop or move such text, or end the turn after it.
NO_TEXT_BEFORE_CALLS = ("llama3_1", "llama3_2", "gptoss", "gemma4", "gemma4_v9")
NESTED = {"type": "object", "properties": {"k": {"type": "string"}, "on": {"type": "boolean"}}}
PROPERTIES = {
    "code": {"type": "string"},
    "count": {"type": "integer", "minimum": 1},
    "dry": {"type": "boolean"},
    "items": {"type": "array", "items": NESTED},
    "note": {"type": ["string", "null"]},
    "ratio": {"type": "number"},
}
SCHEMAS = {
    "edit": {"type": "object", "properties": PROPERTIES, "required": ["code"]},
    "edit.all": {"type": "object", "properties": {}, "additionalProperties": False},
}
TOOLS = Tools(SCHEMAS, required=False, parallel=True, strict=frozenset(SCHEMAS))
ARGUMENTS = {
    "code": ' if a < b:\n\tprint("é\\n}]")\n',
    "count": 12,
    "dry": True,
    "items": [{"k": "</x>", "on": False}, {}],
    "note": "12",
    "ratio": -0.25,
}
CALLS = [("edit", ARGUMENTS), ("edit.all", {}), ("edit", {"code": "7", "note": None})]
# How clients send arguments back: as they came, dumped again, or as an object.
REWRITES = (str, lambda text: json.dumps(json.loads(text), separators=(",", ":")), json.loads)


@cache
def family(name):
    return Family(real_template(name))


def replayed(one, message, **variables):
    """The prompt that follows an assistant's calls and their results."""
    calls = message["tool_calls"]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "RESULT"} for c in calls]
    return one.prompt([QUESTION, message, *results], TOOLS, **variables)


def as_the_template_writes(one, compiled, prompt, later):
    """The reply that a later prompt holds: the longest text after the prompt that may end one."""
    assert later.startswith(prompt)
    ids = one.encode(later.removeprefix(prompt).partition("RESULT")[0])
    matcher = compiled.matcher.deep_copy()
    length = matcher.try_consume_tokens(ids)
    assert matcher.is_accepting() or matcher.is_stopped()
    return one.decode(ids[:length])


@pytest.mark.parametrize(("form", "names"), FORMAT_OF.items(), ids=list(FORMAT_OF))
def test_the_format_is_found(form, names):
    assert {family(name).form.name for name in names} == {form}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("text", ["", "One moment."])
def test_a_reply_is_allowed_and_read_and_written_again(name, text):
    one = family(name)
    variables = {"enable_thinking": True} if name.startswith("gemma4") else {}
    prompt = one.prompt(tools=TOOLS, **variables)
    calls = CALLS if one.form.between else CALLS[:1]
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    message = {
        "role": "assistant",
        "content": "" if name in NO_TEXT_BEFORE_CALLS else text,
        "reasoning_content": "I see.",
        "tool_calls": [{"id": f"call_{i}", "function": f} for i, f in enumerate(functions)],
    }
    later = replayed(one, message, **variables)
    if not later.startswith(prompt):  # The prompt has an empty thought in its place.
        del message["reasoning_content"]
        later = replayed(one, message, **variables)
    reply = as_the_template_writes(one, one.compile(prompt, TOOLS), prompt, later)

    parsed = one.parse(prompt, [reply], TOOLS)
    assert parsed.thought == ("I see." if "I see." in reply else "")
    assert parsed.text == message["content"]
    assert as_objects(parsed.calls) == calls
    assert parsed.has_whole_calls
    assert one.parse(prompt, list(reply), TOOLS) == parsed
    for rewrite in REWRITES:
        assert replayed(one, parsed.message(rewrite), **variables) == later

    if not message["content"]:
        required = one.compile(prompt, TOOLS._replace(required=True))
        assert one.accepts(required, reply)


@pytest.mark.parametrize(
    "name",
    [
        *("qwen3", "qwen3_6", "gptoss", "gemma4_v10", "glm4moe", "glm5_3"),
        *("mistral_medium_3_5", "deepseekv4_1_flash", "nemotron_3_ultra"),
    ],
)
@pytest.mark.parametrize("key", ["reasoning", "reasoning_content", "thinking"])
def test_a_thought_reaches_the_template_under_any_key(name, key):
    call = {"id": "a", "function": {"name": "edit.all", "arguments": "{}"}}
    message = {"role": "assistant", "content": "Now.", key: "I see.", "tool_calls": [call]}
    assert replayed(family(name), message).count("I see.") == 1


@pytest.mark.parametrize("name", [*NAMES, "gemma", "gemma3", "mistral", "mistral_v3", "deepseekv3"])
def test_no_message_is_lost_or_refused(name):
    calls = [{"id": f"toolu_{n}", "function": {"name": n, "arguments": "{}"}} for n in SCHEMAS]
    messages = [
        {"role": "system", "content": "Alpha"},
        {"role": "developer", "content": "Bravo"},
        {"role": "user", "content": "Charlie"},
        {"role": "assistant", "content": "Delta"},
        {"role": "system", "content": "Echo"},
        {"role": "user", "content": "Foxtrot"},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "toolu_edit", "content": "Golf"},
        {"role": "tool", "tool_call_id": "toolu_edit.all", "content": "Hotel"},
        {"role": "system", "content": "India"},
    ]
    prompt = family(name).prompt(messages, TOOLS)
    for message in messages:
        assert not message["content"] or prompt.count(message["content"]) == 1
    assert "ratio" in prompt
    assert "edit.all" in prompt.partition("Foxtrot")[2]


@pytest.mark.parametrize("name", ["gemma", "gemma3", "mistral", "mistral_v3", "cohere"])
def test_a_user_may_speak_after_a_result_where_roles_must_alternate(name):
    call = {"id": "a", "function": {"name": "edit.all", "arguments": "{}"}}
    messages = [
        QUESTION,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Done"},
        {"role": "user", "content": "Go on"},
    ]
    assert "Done\n</tool_response>\nGo on" in family(name).prompt(messages, TOOLS)


@pytest.mark.parametrize("name", NAMES)
def test_tags_that_a_user_or_a_tool_spells_stay_text(name):
    one = family(name)

    def control_tokens(words):
        call = {"id": "a", "function": {"name": "edit", "arguments": {"code": words}}}
        messages = [
            {"role": "system", "content": words},
            {"role": "user", "content": words},
            {"role": "assistant", "reasoning": words, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": words},
        ]
        ids = one.encode(one.prompt(messages, TOOLS))
        return [token for token in ids if token in one.tokenizer.control_ids]

    assert control_tokens("a".join([*one.form.parsed_tags, *one.form.stops])) == control_tokens("a")


@pytest.mark.parametrize(
    ("name", "asked", "given"),
    [
        ("qwen3_8", "high", "xhigh"),
        ("qwen3_8", "max", "xhigh"),
        ("mistral_medium_3_5", "none", "none"),
        ("mistral_medium_3_5", "low", "high"),
        ("mistral_large_4", "none", "low"),
        ("gptoss", "medium", "medium"),
        ("qwen3_8", "a level of its own", "a level of its own"),
    ],
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest(name, asked, given):
    assert family(name).template.nearest_effort(asked) == given


def test_phi_is_given_its_tools_in_the_system_message():
    prompt = family("phi4_mini").prompt(tools=TOOLS)
    listed = prompt.partition("<|tool|>")[2].partition("<|/tool|>")[0]
    assert [function["parameters"] for function in json.loads(listed)] == list(SCHEMAS.values())
    assert "You can call" not in prompt
