"""Turns one reply into events as its text arrives, whatever its format."""

from collections.abc import Iterator
from itertools import groupby

from ..reasoning import ReasoningSplitter
from .base import Expected, ReplyFormat
from .events import CallStart, Event, Thought
from .reader import EndOfReply, Reader


class ReplyParser:
    """Gives the same text, thought and calls however the reply is divided."""

    def __init__(
        self, form: ReplyFormat | None, thoughts: ReasoningSplitter | None, expected: Expected
    ) -> None:
        """With neither a format nor a splitter, all of the reply is text."""
        self._thoughts = thoughts
        self._reply = Reader()
        self._has_read_all = False  # that the format has a use for
        if form:
            self._reading = form.read_answer(self._reply, expected)
        else:
            self._reading = self._reply.content_to_end()

    @property
    def has_whole_calls(self) -> bool:
        """Whether there is a call, and the last one's arguments are complete."""
        return self._reply.calls > 0 and not self._reply.in_call

    def push(self, text: str, final: bool) -> list[Event]:
        """Read more text. Returns the events that became certain, none of them empty."""
        reply = self._reply
        if self._thoughts:
            thought, text = self._thoughts.push(text, final)
            reply.events.append(Thought(thought))
        if not self._has_read_all:
            reply.feed(text, final)
        try:
            next(self._reading)
        except StopIteration:
            self._has_read_all = True
        except EndOfReply:
            if not reply.calls:  # What never came to name a tool is content after all.
                reply.say_unread()

        events = list(_joined(reply.events))
        reply.events.clear()
        return events


def _joined(events: list[Event]) -> Iterator[Event]:
    """The events, with each run of pieces as one, and without those that are empty."""
    for _, group in groupby(events, key=type):
        run = list(group)
        pieces = [event for event in run if not isinstance(event, CallStart)]
        if not pieces:
            yield from run
        elif text := "".join(piece.text for piece in pieces):
            yield pieces[0]._replace(text=text)
