"""Reply formats: how each family of models writes its thoughts and its tool calls.

A `ChatTemplate` has its model's `format`, and makes a `ReplyParser` for each reply.
"""

from ..tool_calls import HERMES, LLAMA, tool_format
from .base import ReplyFormat, ReplyParser, Tools
from .events import CallArguments, CallStart, Event, Text, Thought

__all__ = [
    "CallArguments",
    "CallStart",
    "Event",
    "ReplyFormat",
    "ReplyParser",
    "Text",
    "Thought",
    "Tools",
    "find_format",
]


def find_format(template: str) -> ReplyFormat:
    """Recognise a model's format from the source of its chat template."""
    calls = tool_format(template)
    return ReplyFormat({HERMES: "hermes", LLAMA: "llama3"}.get(calls, "mistral"), calls)
