"""A conversation is fitted to what its template takes."""

import json

import pytest

from radixlm_srt import RequestError, StartupError
from radixlm_srt.text.chat_template import ChatTemplate
from radixlm_srt.text.formats import find_format
from radixlm_srt.text.template_files import load_template
from radixlm_srt.text.tokenizer import Tokenizer
from reply_formats import tool_entries
from tiny import byte_level_tokenizer, write_tokenizer

TOOLS = tool_entries({"f": {"type": "object"}})


def template(each="", check="", name=None):
    """It writes role:content| for each message, unless ``check`` is true of one."""
    refusal = f"{{% if {check} %}}{{{{ raise_exception('no') }}}}{{% endif %}}" if check else ""
    body = refusal + "{{ m.role }}:{{ m.content }}" + each
    source = "{% for m in messages %}" + body + "|{% endfor %}"
    return ChatTemplate(source, {}, form=find_format(source, name))


def turns(text):
    return [dict(zip(("role", "content"), one.split(":"), strict=True)) for one in text.split("|")]


ONLY_FIRST = "m.role == 'system' and not loop.first"
NEVER = "m.role == 'system'"


@pytest.mark.parametrize(
    ("check", "given", "wanted"),
    [
        ("", "system:a|system:b|user:c|system:d", "system:a|system:b|user:c|system:d"),
        (ONLY_FIRST, "system:a|developer:b|user:c", "system:a\n\nb|user:c"),
        (ONLY_FIRST, "user:a|system:b|assistant:c", "user:a\n\nb|assistant:c"),
        (ONLY_FIRST, "user:a|assistant:b|system:c|user:d", "user:a|assistant:b|user:c\n\nd"),
        (ONLY_FIRST, "user:a|assistant:b|system:c", "user:a|assistant:b|user:c"),
        (NEVER, "system:a|system:b|user:c", "user:a\n\nb\n\nc"),
        (NEVER, "system:a", "user:a"),
    ],
)
def test_system_messages(check, given, wanted):
    assert template(check=check).render(turns(given)) == f"{wanted}|"


def test_a_template_that_refuses_every_sample_is_given_the_conversation_as_it_is():
    rendered = template(check="not ready").render(turns("system:a|user:b"), variables={"ready": 1})
    assert rendered == "system:a|user:b|"


def test_tools_are_described_to_a_template_that_takes_no_system_message():
    prompt = template(check=NEVER, name="qwen-xml").render(turns("user:a"), tools=TOOLS)
    assert prompt.startswith('user:You can call these functions:\n{"name": "f"')
    assert prompt.endswith("</function>\n</tool_call>\n\na|")


def test_results_in_a_row_share_one_turn_with_the_user_s_next_words():
    wrapped = "<tool_response>\n{}\n</tool_response>".format
    wanted = f"user:{wrapped(0)}\n{wrapped(1)}\n2|assistant:3|user:{wrapped(4)}|"
    assert template().render(turns("tool:0|tool:1|user:2|assistant:3|tool:4")) == wanted


def two_calls_and_their_results_reversed():
    calls = [{"id": f"id_{n}", "function": {"arguments": "{}", "name": n}} for n in "fg"]
    results = [{"role": "tool", "tool_call_id": f"id_{n}", "content": n.upper()} for n in "gf"]
    return [*turns("user:a"), {"role": "assistant", "tool_calls": calls}, *results]


def test_a_format_of_one_call_a_turn_gets_each_call_with_its_result():
    each = "{{ tools }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}"
    prompt = template(each, name="llama3").render(two_calls_and_their_results_reversed())
    assert prompt.replace("None", "") == "user:a|assistant:f|tool:F|assistant:g|tool:G|"


def test_mistral_gets_ids_of_nine_characters_and_the_name_first():
    each = "{{ m.tool_call_id }}{% for c in m.tool_calls %}[TOOL_CALLS]{{ c | tojson }}{% endfor %}"
    prompt = template(each).render(two_calls_and_their_results_reversed())
    _, calls, second_result, first_result, _ = prompt.split("|")
    first, second = map(json.loads, calls.split("[TOOL_CALLS]")[1:])
    assert (first_result, second_result) == (f"tool:F{first['id']}", f"tool:G{second['id']}")
    assert len(first["id"]) == 9 and first["id"].isalnum()
    assert list(first["function"]) == ["name", "arguments"]


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("'[TOOL_CALLS] ['", "mistral-spaced-list"),
        ("'[TOOL_CALLS]['", "mistral-list"),
        ("[TOOL_CALLS] name [CALL_ID] id [ARGS]", "mistral"),
        ("'｜DSML｜' 'function_calls>'", "deepseek-v3.2"),
        ("'｜DSML｜' 'tool_calls>'", "deepseek-v4"),
        ("ipython <tool_call>", "hermes"),
    ],
)
def test_the_formats_whose_templates_trl_lacks_are_found(source, name):
    assert find_format(source).name == name


def test_an_unknown_format_is_refused():
    with pytest.raises(StartupError, match=r"reply_format must be one of .*hermes.* not 'qwen'"):
        find_format("", "qwen")


@pytest.mark.parametrize("name", ["hermes", "gemma4"])
def test_arguments_too_deep_to_write_are_refused(name):
    arguments = []
    for _ in range(100_000):
        arguments = [arguments]
    turn = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }
    with pytest.raises(RequestError, match="nested too deeply"):
        template(name=name).render([turn])


@pytest.mark.parametrize("in_files", [False, True])
def test_the_template_named_tool_use_is_for_tools(tmp_path, in_files):
    sources = {"tool_use": "{# [TOOL_CALLS] #}{{ tools[0].function.name }}", "default": "plain"}
    listed = [{"name": name, "template": source} for name, source in sources.items()]
    write_tokenizer(tmp_path, byte_level_tokenizer(), None if in_files else listed)
    if in_files:
        (tmp_path / "chat_template.jinja").write_text(sources["default"])
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(sources["tool_use"])

    loaded = load_template(tmp_path, Tokenizer(tmp_path), None)
    assert loaded.render(turns("user:a")) == "plain"
    assert loaded.render(turns("user:a"), tools=TOOLS) == "f"
    assert loaded.format.name == "mistral-list"
