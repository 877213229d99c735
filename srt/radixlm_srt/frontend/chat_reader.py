"""Reads a chat's outputs as events (text/formats/events.py): thought, text and tool calls."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from ..common.outputs import FinishReason, Output
from ..text.formats import Event, ReplyParser, Thought
from ..text.tokenizer import Tokenizer
from .usage import Usage


class ChatPart(NamedTuple):
    """What one output adds to its choice's reply."""

    events: list[Event]
    finish_reason: FinishReason | Literal["tool_calls"] | None  # None until a stream's last part
    stop_string: str | None  # the one that ended the reply


class ChatReader:
    """Reads the outputs of one chat, whole or in parts, and counts their tokens in `usage`."""

    def __init__(
        self,
        new_parser: Callable[[], ReplyParser],
        tokenizer: Tokenizer,
        closing_tag: str,
        choices: int,
    ) -> None:
        self.usage = Usage(choices)
        # Both are by the output's index.
        self._parsers = defaultdict[int, ReplyParser](new_parser)
        self._counters = defaultdict[int, _ThoughtCounter](
            lambda: _ThoughtCounter(tokenizer, closing_tag)
        )

    def read(self, output: Output) -> ChatPart:
        parser = self._parsers[output.index]
        events = parser.push(output.text, final=output.finish_reason is not None)
        self.usage.add(output)
        self.usage.thought_tokens += self._counters[output.index].count(output.token_ids, events)

        stop_string = output.matched_stop if isinstance(output.matched_stop, str) else None
        if output.finish_reason == "stop" and parser.has_whole_calls:
            return ChatPart(events, "tool_calls", stop_string)
        return ChatPart(events, output.finish_reason, stop_string)


class _ThoughtCounter:
    """Counts a reply's tokens as far as the tag that ends its thought, if it begins with one."""

    def __init__(self, tokenizer: Tokenizer, closing_tag: str) -> None:
        self._tokenizer = tokenizer
        self._close = closing_tag.encode()
        self._state: Literal["undecided", "thinking", "answering"] = "undecided"
        self._uncounted: list[int] = []
        self._tail = b""  # the last bytes counted, since the tag may span several tokens

    def count(self, token_ids: Sequence[int], events: list[Event]) -> int:
        """How many more tokens have proved to be the thought's."""
        if self._state == "undecided" and events:
            self._state = "thinking" if isinstance(events[0], Thought) else "answering"
        if self._state == "answering":
            return 0
        self._uncounted += token_ids
        if self._state == "undecided":
            return 0

        count = 0
        for token in self._uncounted:
            count += 1
            self._tail = self._tail[-len(self._close) :] + self._tokenizer.token_bytes(token)
            if self._close in self._tail:
                self._state = "answering"
                break
        self._uncounted = []
        return count
