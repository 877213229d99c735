"""Checks a caller's message, and makes of it the turn that a template reads."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..common.checks import check_text
from ..common.errors import RequestError
from .formats.base import THOUGHT_KEYS, Turn
from .image_references import Reference

ROLES = ("system", "developer", "user", "assistant", "tool")


def read_turn(message: object, where: str, has_developer: bool) -> Turn:
    """Check a message, and copy it without its nulls and with its content as one string.

    A template would print any other content as Python does. ``has_developer`` is whether the
    template knows that role.
    """
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} must be an object with a role and content", where)
    turn = {name: value for name, value in message.items() if value is not None}

    if turn.get("role") not in ROLES:
        raise RequestError(f"{where}.role must be one of {', '.join(ROLES)}", f"{where}.role")
    if turn["role"] == "developer" and not has_developer:
        turn["role"] = "system"

    if "content" not in turn and turn["role"] != "assistant":
        raise RequestError(f"{where} has no content", f"{where}.content")
    turn["content"] = content_text(turn.get("content", ""), f"{where}.content")

    if calls := turn.pop("tool_calls", None):
        turn["tool_calls"] = _normalise_calls(calls, f"{where}.tool_calls")
    if turn["role"] == "assistant":
        _spread_thought(turn, where)
    return turn


def content_text(content: object, where: str) -> str:
    """A message's content as one string, from either a string or a list of parts."""
    if not isinstance(content, list):
        return check_text(content, where)
    pieces: list[str] = []
    follows_text = False
    for part in content:
        if isinstance(part, Reference):
            pieces.append(part)
        elif isinstance(part, Mapping) and part.get("type") in ("text", "refusal"):
            # A part's text is in the field that its type names.
            pieces += ["\n" if follows_text else "", check_text(part.get(part["type"]), where)]
        else:
            raise RequestError(f"{where} may hold only parts of type text or image_url", where)
        follows_text = not isinstance(part, Reference)
    return "".join(pieces)


def _spread_thought(turn: Turn, where: str) -> None:
    """Put an assistant's thought under every key that a template may read it from."""
    given = {key: turn.pop(key) for key in THOUGHT_KEYS if key in turn}
    for key, thought in given.items():
        if thought:
            turn.update(dict.fromkeys(THOUGHT_KEYS, check_text(thought, f"{where}.{key}")))
            return


def _normalise_calls(calls: Any, where: str) -> list[dict[str, Any]]:
    """Copy calls with their arguments parsed: OpenAI sends JSON text, templates want objects."""
    try:
        return [
            {**call, "type": "function", "function": _with_parsed_arguments(call["function"])}
            for call in calls
        ]
    except (TypeError, KeyError, ValueError) as error:
        raise RequestError(f"{where} must list function calls ({error})", where) from error


def _with_parsed_arguments(function: Any) -> dict[str, Any]:
    copy = {"name": function["name"], **function}  # Some templates print it in this order.
    copy["arguments"] = copy.get("arguments") or {}
    with suppress(TypeError, ValueError, RecursionError):  # A call that was cut short stays text.
        copy["arguments"] = json.loads(copy["arguments"])
    return copy
