"""Reads a chat's outputs as events: pieces of thought, of text and of tool calls."""

import secrets
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..common.outputs import FinishReason, Output
from ..text.reasoning import CLOSE, ReasoningSplitter
from ..text.tokenizer import Tokenizer
from ..text.tool_calls import MISTRAL, ToolCallParser, ToolFormat
from .usage import Usage

MISTRAL_ID_LENGTH = 9  # Mistral's templates refuse any call id but nine letters and digits.


class Text(NamedTuple):
    text: str


class Thought(NamedTuple):
    text: str


class Call(NamedTuple):
    """A piece of a tool call. Its first piece has the id and the name, and no other does."""

    number: int  # which of the reply's calls, from 0
    id: str | None
    name: str | None
    arguments: str  # more of the JSON text of an object


Event = Text | Thought | Call


class ChatPart(NamedTuple):
    """What one output adds to its choice's reply.

    No event is empty, and neighbours are joined: in a whole output, each call is one event.
    """

    events: list[Event]
    finish_reason: FinishReason | Literal["tool_calls"] | None  # None until a stream's last part
    stop_string: str | None  # the one that ended the reply


class ReplyStart(NamedTuple):
    """What a prompt decides about how its reply is read."""

    may_think: bool
    in_thought: bool
    continued: bool
    form: ToolFormat | None
    constrained: bool


class ChatReader:
    """Reads the outputs of one chat, whole or in parts, and counts their tokens in `usage`."""

    def __init__(self, tokenizer: Tokenizer, start: ReplyStart, choices: int) -> None:
        self.usage = Usage(choices)
        self._tokenizer = tokenizer
        self._start = start
        self._replies: dict[int, _Reply] = {}

    def read(self, output: Output) -> ChatPart:
        if output.index not in self._replies:
            self._replies[output.index] = _Reply(self._tokenizer, self._start)
        reply = self._replies[output.index]

        events = reply.events(output.text, final=output.finish_reason is not None)
        self.usage.add(output)
        self.usage.thought_tokens += reply.count_thought(output.token_ids)

        stop_string = output.matched_stop if isinstance(output.matched_stop, str) else None
        if output.finish_reason == "stop" and reply.has_whole_calls:
            return ChatPart(events, "tool_calls", stop_string)
        return ChatPart(events, output.finish_reason, stop_string)


class _Reply:
    """One choice's reply so far."""

    def __init__(self, tokenizer: Tokenizer, start: ReplyStart) -> None:
        self._tokenizer = tokenizer
        self._splitter = None
        if start.may_think:
            self._splitter = ReasoningSplitter(start.in_thought, start.continued)
        self._parser = None
        if start.form:
            self._parser = ToolCallParser(start.form, after_text=not start.constrained)
        self._has_thought = False
        self._thought_is_over = not start.may_think
        self._uncounted: list[int] = []
        self._tail = b""

    @property
    def has_whole_calls(self) -> bool:
        return self._parser is not None and self._parser.has_whole_calls

    def events(self, text: str, final: bool) -> list[Event]:
        events: list[Event] = []
        if self._splitter:
            thought, text = self._splitter.push(text, final)
            if thought:
                self._has_thought = True
                events.append(Thought(thought))
        calls: dict[int, Call] = {}
        if self._parser:
            text, parts = self._parser.push(text, final)
            for number, name, arguments in parts:
                if number in calls:
                    arguments = calls[number].arguments + arguments
                    calls[number] = calls[number]._replace(arguments=arguments)
                elif name is not None:
                    calls[number] = Call(number, _new_call_id(self._parser.form), name, arguments)
                elif arguments:
                    calls[number] = Call(number, None, None, arguments)
        if text:
            events.append(Text(text))
        return [*events, *calls.values()]

    def count_thought(self, token_ids: Sequence[int]) -> int:
        """How many more tokens are now known to be the thought's, its tags included."""
        if self._thought_is_over:
            return 0
        self._uncounted += token_ids
        if not self._has_thought:
            return 0
        close = CLOSE.encode()
        count = 0
        for token in self._uncounted:
            count += 1
            self._tail = self._tail[-len(close) :] + self._tokenizer.token_bytes(token)
            if close in self._tail:
                self._thought_is_over = True
                break
        self._uncounted = []
        return count


def _new_call_id(form: ToolFormat) -> str:
    digits = secrets.token_hex(12)
    if form.start == MISTRAL.start:
        return digits[:MISTRAL_ID_LENGTH]
    return f"call_{digits}"
