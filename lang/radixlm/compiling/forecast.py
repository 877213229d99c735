"""What a state of a running program will append next.

Appending never waits, so the body is often ahead of its requests, and then this is certain. Where
the body waits for a value, the trace tells how it is likely to go on.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ..dtypes import without_leading_space
from ..ir import Argument, Call, ForkPath, Item, Json
from .quotes import Quote

# Where a call stands in a program, which is the same in a trace and in a run.
CallPlace = tuple[ForkPath, int, int]  # its state, its number there, and which of a gen's n


def place_of(call: Call) -> CallPlace:
    return call.path, call.number, call.choice


class Upcoming(NamedTuple):
    """A state's next call, and the items between its previous one and that.

    A `Call` among the items stands for a text that is not known yet.
    """

    call: Call
    items: list[Item]


class Forecast:
    """The body's thread adds calls, and the backend's loop asks about them."""

    def __init__(self) -> None:
        self._added: dict[CallPlace, Call] = {}
        self._traced: Mapping[CallPlace, Call] = {}
        self._arguments: Json = {}

    def follow(self, traced: Mapping[CallPlace, Call], arguments: Json) -> None:
        """Use a trace, whose stand-ins have these values."""
        self._traced = traced
        self._arguments = arguments

    def add(self, call: Call) -> None:
        self._added[place_of(call)] = call

    def after(self, path: ForkPath, number: int) -> Upcoming | None:
        """What follows the call of this number in a state, if that is known."""
        place = (path, number + 1, 0)
        if call := self._added.get(place):
            return Upcoming(call, _items_since_previous(call))
        if call := self._traced.get(place):
            return Upcoming(call, [self._filled_in(item) for item in _items_since_previous(call)])
        return None

    def is_due(self, path: ForkPath, number: int) -> bool:
        """Whether the body has made this call, and it has nothing left to wait for."""
        call = self._added.get((path, number, 0))
        return call is not None and all(map(has_result, call.before.latest_calls()))

    def _filled_in(self, traced: Item) -> Item:
        if isinstance(traced, Argument):
            return str(self._arguments[traced.name])
        if isinstance(traced, Call):
            call = self._added.get(place_of(traced))
            if call and has_result(call):
                text = call.result.text
                return without_leading_space(call.op, text) if isinstance(traced, Quote) else text
        return traced


def has_result(call: Call) -> bool:
    return call.done.is_set and not call.error


def _items_since_previous(call: Call) -> list[Item]:
    return call.before.since(len(call.previous.before) + 1 if call.previous else 0)
