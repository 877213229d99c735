"""Brings the turns that a client sends back to the one shape that chat templates take."""

from collections.abc import Mapping
from typing import Any

THOUGHT_PARTS = ("thinking", "reasoning", "redacted_thinking")


def as_templates_take(messages: Any) -> Any:
    """A copy of a conversation. What is malformed is left for the template's own checks."""
    if not isinstance(messages, list | tuple):
        return messages
    return [_turn(message) if isinstance(message, Mapping) else message for message in messages]


def _turn(message: Mapping[str, Any]) -> Mapping[str, Any]:
    role = message.get("role")
    if role == "tool" and message.get("content") is None:  # The tool returned nothing.
        return {**message, "content": ""}
    if role == "assistant":
        return _with_reasoning_content(message)
    return message


def _with_reasoning_content(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Find a reply's thought under either name, or among the parts of its content."""
    turn = dict(message)
    thoughts = [turn.get("reasoning_content"), turn.get("reasoning")]
    content = turn.get("content")
    if isinstance(content, list):
        turn["content"] = [part for part in content if not _is_thought(part)]
        texts = [part.get(part["type"], part.get("text")) for part in filter(_is_thought, content)]
        thoughts.append("\n".join(text for text in texts if isinstance(text, str)))

    thought = next((text for text in thoughts if text and isinstance(text, str)), None)
    if thought is not None:
        turn["reasoning_content"] = thought
    return turn


def _is_thought(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in THOUGHT_PARTS
