"""A reply format: how one family of models writes its thoughts and its tool calls."""

import secrets
from typing import Any, NamedTuple

from ..reasoning import ReasoningSplitter
from ..tool_calls import ToolCallParser, ToolFormat
from .events import CallArguments, CallStart, Event, Text, Thought


class Tools(NamedTuple):
    """The calls that one request lets the model make."""

    schemas: dict[str, Any]  # the JSON Schema of each tool's arguments, by the tool's name
    required: bool  # the reply must be a call
    parallel: bool  # the reply may hold several calls
    strict: frozenset[str] = frozenset()  # the tools whose schemas must be enforced in full


class ReplyFormat(NamedTuple):
    name: str
    calls: ToolFormat

    def new_call_id(self) -> str:
        digits = secrets.token_hex(12)
        return digits[:9] if self.name.startswith("mistral") else f"call_{digits}"


class ReplyParser:
    """Turns one reply into events as its text arrives, however that text is divided."""

    def __init__(
        self, form: ReplyFormat, thoughts: ReasoningSplitter | None, calls: ToolCallParser | None
    ) -> None:
        self._form = form
        self._thoughts = thoughts
        self._calls = calls

    @property
    def has_whole_calls(self) -> bool:
        """Whether there is a call, and the last one's arguments are complete."""
        return self._calls is not None and self._calls.has_whole_calls

    def push(self, text: str, final: bool) -> list[Event]:
        """Read more text. Returns the events that became certain, none of them empty."""
        thought = ""
        if self._thoughts:
            thought, text = self._thoughts.push(text, final)
        parts = []
        if self._calls:
            text, parts = self._calls.push(text, final)

        events: list[Event] = []
        if thought:
            events.append(Thought(thought))
        if text:
            events.append(Text(text))
        for call, name, arguments in parts:
            if name is not None:
                events.append(CallStart(call, name, self._form.new_call_id()))
            if arguments:
                events.append(CallArguments(call, arguments))
        return events
