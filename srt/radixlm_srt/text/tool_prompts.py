"""Writes tools into the messages of a model whose template cannot."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from ..common.errors import RequestError


def as_plain_text(turns: list[dict[str, Any]], tools: Sequence[Mapping[str, Any]] | None) -> list[dict[str, Any]]:
    """For a template that knows nothing of tools: their descriptions, calls and results, in Hermes' format."""
    plain: list[dict[str, Any]] = []
    for are_results, run in groupby(map(_with_calls_as_text, turns), lambda turn: turn["role"] == "tool"):
        if are_results:  # They share a turn, since some templates insist that roles alternate.
            results = (f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += run
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = '<tool_call>\n{"name": "the function", "arguments": {"a parameter": "its value"}}\n</tool_call>'
        guide = f"You can call these functions:\n{listed}\n\nTo call one, write:\n{example}"
        if plain[0]["role"] in ("system", "developer"):
            plain[0]["content"] += f"\n\n{guide}"
        else:
            plain.insert(0, {"role": "system", "content": guide})
    return plain


def _with_calls_as_text(turn: dict[str, Any]) -> dict[str, Any]:
    turn = dict(turn)
    calls = [{key: call["function"].get(key) for key in ("name", "arguments")} for call in turn.pop("tool_calls", ())]
    try:
        blocks = [f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls]
    except RecursionError:  # Arguments arrive as text, which the limit on a body's nesting does not see into.
        raise RequestError("A tool call's arguments are nested too deeply", "messages") from None
    return turn | {"content": "\n".join(filter(None, [turn["content"], *blocks]))}
