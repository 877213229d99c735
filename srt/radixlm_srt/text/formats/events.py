"""What a reply says, in terms that no model's format and no API shows through."""

from typing import NamedTuple


class Text(NamedTuple):
    """A piece of the answer."""

    text: str


class Thought(NamedTuple):
    """A piece of the model's reasoning."""

    text: str


class CallStart(NamedTuple):
    """A tool call begins. Its arguments follow, before any other event."""

    call: int  # which of the reply's calls, from 0
    name: str
    id: str  # one that the model's template takes back


class CallArguments(NamedTuple):
    """A piece of a call's arguments. Joined, the pieces are a JSON object."""

    call: int
    text: str


Event = Text | Thought | CallStart | CallArguments
