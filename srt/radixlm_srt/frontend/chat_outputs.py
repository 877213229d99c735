"""Fills in what an `Output` of `Engine.chat` says of its reply: thought, content and calls."""

import json
from dataclasses import replace

from ..common.outputs import Output, ToolCall
from ..text.formats import CallArguments, CallStart, ReplyParser, Text, Thought


class ReplyFields:
    """Reads one choice's outputs in order. A call is given once, when its arguments are whole."""

    def __init__(self, parser: ReplyParser) -> None:
        self._parser = parser
        self._open_call: CallStart | None = None
        self._arguments: list[str] = []

    def add_to(self, output: Output) -> Output:
        events = self._parser.push(output.text, final=output.finish_reason is not None)
        calls = []
        for event in events:
            if isinstance(event, CallStart):
                calls += self._close_call()
                self._open_call = event
            elif isinstance(event, CallArguments):
                self._arguments.append(event.text)
        if self._parser.has_whole_calls:
            calls += self._close_call()
        return replace(
            output,
            reasoning="".join(event.text for event in events if isinstance(event, Thought)),
            content="".join(event.text for event in events if isinstance(event, Text)),
            tool_calls=calls,
        )

    def _close_call(self) -> list[ToolCall]:
        """The call that was being read, if there is one."""
        start = self._open_call
        text = "".join(self._arguments)
        self._open_call = None
        self._arguments = []
        if start is None:
            return []
        try:
            return [ToolCall(start.id, start.name, json.loads(text))]
        except (ValueError, RecursionError):  # It is past Python's limits, and stays in `text`.
            return []
