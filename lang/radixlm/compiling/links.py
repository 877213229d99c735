"""Works out the requests that will follow a call, before any of their texts is known.

Each is made by the code that makes every request, with a blank for each text that is still to be
written. So a chain knows no rule of its own about templates, seeds or options.
"""

import re
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NamedTuple, NoReturn, TypeGuard

from ..backends.base import CallInput, Post
from ..bridge import OnEvent
from ..carry import Carry
from ..ir import Call, Item, Json, Result, Select
from ..scoring import token_length_normalized, total_probability
from .forecast import CallPlace, Forecast, has_result, place_of
from .quotes import Quote

RANKS = {total_probability: "sum", token_length_normalized: "mean"}  # that the runtime can apply
MOST_PIECES = 256  # of one link's text: the runtime's MAX_PIECES

# Makes a call's request as a run would, and hands it to this in place of the backend's own post.
Rehearse = Callable[[Call, Carry, Post], Awaitable[None]]


class Link(NamedTuple):
    """One call of a chain."""

    place: CallPlace
    name: str  # of the runtime's call
    fields: Json  # apart from its ids and text
    pieces: list[str | Json]  # the text before it. A dict quotes an earlier link's output.
    rank: str

    def body(self) -> Json:
        return {"call": self.name, "fields": self.fields, "pieces": self.pieces, "rank": self.rank}


def link_of(call: Call, name: str, fields: Json, pieces: list[str | Json]) -> Link:
    rank = RANKS.get(call.op.method, "sum") if isinstance(call.op, Select) else "sum"
    return Link(place_of(call), name, without_text(fields), pieces, rank)


def without_text(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if name not in ("ids", "text")}


def can_lead(call: Call) -> bool:
    """Whether the runtime can tell by itself what this call adds to the text."""
    op = call.op
    if call.choice:
        return False
    if isinstance(op, Select):
        return op.method in RANKS and not op.temperature
    return op.tools is None and not op.separates_thought and "stop_regex" not in op.options


class _Posted(Exception):
    """Ends a rehearsal, with what it would have sent."""

    def __init__(self, name: str, fields: Json) -> None:
        self.name = name
        self.fields = fields


async def _keep_post(name: str, fields: Json, on_event: OnEvent) -> NoReturn:
    raise _Posted(name, fields)


class LinkFinder:
    """Follows a state on from one call, which is about to be sent as ``name`` with ``fields``."""

    def __init__(self, call: Call, source: CallInput, name: str, fields: Json) -> None:
        self.links = [link_of(call, name, fields, pieces=[])]
        self._call = call  # the last link's, with the history that is forecast for it
        self._ids = fields["ids"]
        self._text: str = fields["text"]  # the last link's, from where those ids end
        self._carry = Carry(
            len(call.before), source.transcript, source.rendering, source.checkpoint
        )
        self._key = uuid.uuid4().hex
        self._blank_pattern = re.compile(f"{self._key}-(\\d+)-")
        self._quotes: list[Json] = []  # what each blank stands for, by its number
        self._indexes = {place_of(call): 0}  # of the links

    async def add_next(self, forecast: Forecast, rehearse: Rehearse) -> bool:
        """Add a link for the state's next call, unless that needs something from the program."""
        last = self._call
        upcoming = forecast.after(last.path, last.number)
        if upcoming is None or upcoming.call.is_loop or not can_lead(last):
            return False
        blank = self._blank(last)
        items = [self._blank(item) if self._is_link(item) else item for item in upcoming.items]
        if any(isinstance(item, Call) and not has_result(item) for item in items):
            return False

        written = replace(last)
        written.result = Result(blank, meta={})
        call = replace(upcoming.call, before=last.before.extended([written, *items]))
        try:
            await rehearse(call, self._carry, _keep_post)
        except _Posted as posted:
            return self._add(call, posted, blank)
        except Exception:  # The call itself will raise it, in its turn.
            pass
        return False

    def _is_link(self, item: Item) -> TypeGuard[Call]:
        return isinstance(item, Call) and place_of(item) in self._indexes

    def _blank(self, call: Call) -> str:
        """Text that stands for a link's output."""
        index = self._indexes[place_of(call)]
        self._quotes.append({"link": index, "as_value": isinstance(call, Quote)})
        return f"{self._key}-{len(self._quotes) - 1}-"

    def _add(self, call: Call, posted: _Posted, blank: str) -> bool:
        """Take a rehearsed request, unless a template has rewritten the text that it continues."""
        text = posted.fields["text"]
        before, found, after = text.partition(blank)
        # The model writes the space that opens a reply for itself, and so it is in the blank.
        if not found or before not in (self._text, self._text + " "):
            return False
        parts = self._blank_pattern.split(after)  # in turn text and a blank's number
        pieces = [self._quotes[int(part)] if at % 2 else part for at, part in enumerate(parts)]
        if posted.fields["ids"] != self._ids or len(pieces) > MOST_PIECES:
            return False
        self._indexes[place_of(call)] = len(self.links)
        self.links.append(link_of(call, posted.name, posted.fields, pieces))
        self._call = call
        self._text = text
        return True
