"""Writes tools into the messages as plain text, for a model whose template knows nothing of them.

Descriptions, calls and results all take Hermes' format.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from ..common.errors import RequestError

Turn = dict[str, Any]  # a message that has been checked, and whose content is one string

EXAMPLE_CALL = (
    '<tool_call>\n{"name": "the function", "arguments": {"a parameter": "its value"}}\n</tool_call>'
)


def as_plain_text(turns: list[Turn], tools: Sequence[Mapping[str, Any]] | None) -> list[Turn]:
    """A copy of the conversation with its tools, calls and results written into the content."""
    plain: list[Turn] = []
    for role, run in groupby(map(_with_calls_as_text, turns), key=lambda turn: turn["role"]):
        if role == "tool":
            plain.append(_results_as_one_turn(run))
        else:
            plain += run

    if tools:
        instructions = _describe(tools)
        if plain[0]["role"] in ("system", "developer"):
            plain[0]["content"] += f"\n\n{instructions}"
        else:
            plain.insert(0, {"role": "system", "content": instructions})
    return plain


def _describe(tools: Sequence[Mapping[str, Any]]) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return f"You can call these functions:\n{listed}\n\nTo call one, write:\n{EXAMPLE_CALL}"


def _results_as_one_turn(results: Iterable[Turn]) -> Turn:
    """Join results that follow each other, since some templates insist that roles alternate."""
    blocks = [f"<tool_response>\n{result['content']}\n</tool_response>" for result in results]
    return {"role": "user", "content": "\n".join(blocks)}


def _with_calls_as_text(turn: Turn) -> Turn:
    turn = dict(turn)
    blocks = [_call_as_text(call["function"]) for call in turn.pop("tool_calls", ())]
    if turn["content"]:
        blocks.insert(0, turn["content"])
    turn["content"] = "\n".join(blocks)
    return turn


def _call_as_text(function: Mapping[str, Any]) -> str:
    call = {"name": function.get("name"), "arguments": function.get("arguments")}
    try:
        return f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>"
    except RecursionError:
        # Arguments arrive as text, which the limit on a body's nesting does not see into.
        raise RequestError("A tool call's arguments are nested too deeply", "messages") from None
