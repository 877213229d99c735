"""A tool call is held to its schema even when its tags are spelled with ordinary tokens."""

import pytest
from radixlm_srt.text.tool_calls import HERMES, LLAMA, LLAMA_TAG, MISTRAL, Tools

from radixlm_srt import SamplingParams

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", 'a"}b']}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("form", [HERMES, LLAMA, MISTRAL])
def test_under_auto_a_call_spelled_as_text_is_held_too(tiny_engine, form):
    constraints = tiny_engine._frontend.constraints
    tools = Tools(form, {"weather": CITY}, required=False, parallel=True)
    grammar = constraints.build(SamplingParams(), tools, "none").grammar
    matcher = constraints._compiler.compile(grammar, False).result().matcher

    def accepts(text):
        _bos, *ids = tiny_engine.tokenize(text)
        trial = matcher.deep_copy()
        return trial.try_consume_tokens(ids) == len(ids) and trial.is_accepting()

    def call(name, arguments):
        return f"{form.start}{form.before_name}{name}{form.after_name}{arguments}{form.end}"

    assert accepts(call("weather", '{"city": "Oslo"}'))
    assert accepts('{"a": <tool [T')
    assert accepts("")
    assert not accepts(call("weather", '{"city": "Rome"}'))
    assert not accepts(call("other", "{}"))
    assert not accepts(LLAMA_TAG + call("other", "{}"))
