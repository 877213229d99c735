"""Tool calls are parsed alike wherever a stream cuts their text."""

import pytest
from radixlm_srt.text.tool_calls import HERMES, LLAMA, MISTRAL, MISTRAL_TAGGED, ToolCallParser

CALLS = [("f", '{"a": "}\\"{", "b": {"name": "g"}}'), ("g.h", "{}")]


def parse(form, pieces):
    """The content in the pieces, and the name and arguments of each call."""
    parser = ToolCallParser(form, after_text=True)
    results = [parser.push(piece, final=False) for piece in pieces]
    results.append(parser.push("", final=True))

    content = "".join(text for text, _ in results)
    parts = [part for _, own in results for part in own]
    calls = []
    for opening in parts:
        if opening.name:
            arguments = "".join(part.arguments for part in parts if part.call == opening.call)
            calls.append((opening.name, arguments))
    return content, calls


@pytest.mark.parametrize("form", [HERMES, LLAMA, MISTRAL, MISTRAL_TAGGED])
def test_two_calls_split_at_every_offset(form):
    content = "" if form.only_at_start else "So <to [T"
    text = f"{content}\n" if content else ""
    text += form.start + form.before_name
    text += form.between.join(name + form.after_name + arguments for name, arguments in CALLS)
    text += form.end

    assert parse(form, list(text)) == (content, CALLS)
    for cut in range(len(text)):
        assert parse(form, [text[:cut], text[cut:]]) == (content, CALLS)
