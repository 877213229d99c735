"""Lets a format read a reply from top to bottom, though its text arrives piece by piece.

A format's parser is a generator, which pauses wherever it needs text that has not come. So its
result does not depend on how the text is divided. A model may write without end in any state, so
nothing here copies or searches earlier text.
"""

import json
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from ..scanners import partial_match
from .events import CallArguments, CallStart, Event, Text

Result = TypeVar("Result")
Reading = Generator[None, None, Result]  # Call each with `yield from`.

JSON_STRUCTURE = re.compile(r'["{}\[\]]')
STRING_END = re.compile(r'["\\]')


class EndOfReply(Exception):
    """The text that a parser waits for will never come."""


class Reader:
    """The unread text of one reply, and the events that have been made of the rest."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.calls = 0  # how many have been named
        self.in_call = False
        self._text = ""
        self._at = 0
        self._final = False
        self._unsaid: list[str] = []  # text that is content after all, unless a call is named

    def feed(self, text: str, final: bool) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0
        self._final = final

    def peek(self) -> Reading[str]:
        """The next character, which stays unread."""
        while self._at == len(self._text):
            yield from self._wait()
        return self._text[self._at]

    def skip(self, *options: str) -> Reading[str | None]:
        """Read the option that comes next, if one does. None of them may begin another."""
        longest = max(map(len, options))
        while True:
            ahead = self._text[self._at : self._at + longest]
            for option in options:
                if ahead.startswith(option):
                    return self._keep(self._take(len(option)))
            if not any(option.startswith(ahead) for option in options):
                return None
            yield from self._wait()

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read for as long as a pattern of the form ``[...]*`` matches."""
        pieces = []
        while True:
            found = characters.match(self._text, self._at)
            assert found
            pieces.append(self._keep(self._take(len(found[0]))))
            if self._at < len(self._text):
                return "".join(pieces)
            yield from self._wait()

    def past(self, marker: str) -> Reading[str]:
        """Read past a marker, and return the text before it."""
        pieces: list[str] = []
        yield from self.until(marker, lambda piece: pieces.append(self._keep(piece)))
        self._keep(marker)
        return "".join(pieces)

    def until(self, marker: str, pass_on: Callable[[str], object]) -> Reading[None]:
        """Read past a marker, and pass on the text before it as it becomes certain."""
        while (end := self._text.find(marker, self._at)) < 0:
            held = partial_match(self._text, marker, self._at)
            pass_on(self._take(len(self._text) - self._at - held))
            yield from self._wait()
        pass_on(self._take(end - self._at))
        self._take(len(marker))

    def content_until(self, marker: str, gap: str) -> Reading[None]:
        """Read content, and the marker that begins calls.

        Of the whitespace between the two, only ``gap`` is dropped: a template writes that again.
        """
        has_words = False

        def pass_on(piece: str) -> None:
            nonlocal has_words
            words = piece.rstrip()
            if words:
                has_words = True
                self.say(self._take_unsaid() + words)
            self._keep(piece[len(words) :])

        yield from self.until(marker, pass_on)
        if has_words:
            blanks = self._take_unsaid()
            content = blanks.removesuffix(gap)
            self.say(content)
            self._keep(blanks[len(content) :])
        self._keep(marker)

    def content_to_end(self) -> Reading[None]:
        """Take all the rest as content, with what was read in the hope of a call."""
        while True:
            self.say_unread()
            yield from self._wait()

    def say(self, content: str) -> None:
        self.events.append(Text(content))

    def say_unread(self) -> None:
        self.say(self._take_unsaid() + self._take(len(self._text) - self._at))

    def forget(self) -> None:
        """What has been read so far is not content, whatever follows."""
        self._unsaid = []

    def begin_call(self, name: str, call_id: str) -> None:
        self.events.append(CallStart(self.calls, name, call_id))
        self.calls += 1
        self.in_call = True

    def add_arguments(self, json_text: str) -> None:
        self.events.append(CallArguments(self.calls - 1, json_text))

    def raw_string(self, end: str, begun: str = "") -> Reading[None]:
        """Read text that has no escapes, past ``end``, and add it to the arguments as a string."""

        def pass_on(piece: str) -> None:
            self.add_arguments(json.dumps(piece, ensure_ascii=False)[1:-1])

        self.add_arguments('"')
        pass_on(begun)
        yield from self.until(end, pass_on)
        self.add_arguments('"')

    def json_container(self) -> Reading[None]:
        """Read a JSON object or array, and add it to the arguments."""
        depth = 0
        while True:
            mark = yield from self._json_through(JSON_STRUCTURE)
            if mark == '"':
                while (yield from self._json_through(STRING_END)) == "\\":
                    yield from self.peek()
                    self.add_arguments(self._take(1))
                continue
            depth += 1 if mark in "{[" else -1
            if depth == 0:
                return

    def _json_through(self, marks: re.Pattern[str]) -> Reading[str]:
        """Add text to the arguments as far as the first of some marks, and return that."""
        while not (found := marks.search(self._text, self._at)):
            self.add_arguments(self._take(len(self._text) - self._at))
            yield from self._wait()
        self.add_arguments(self._take(found.end() - self._at))
        return found[0]

    def _wait(self) -> Reading[None]:
        if self._final:
            raise EndOfReply
        yield

    def _take(self, length: int) -> str:
        self._at += length
        return self._text[self._at - length : self._at]

    def _keep(self, text: str) -> str:
        if text and not self.calls:
            self._unsaid.append(text)
        return text

    def _take_unsaid(self) -> str:
        text = "".join(self._unsaid)
        self.forget()
        return text
