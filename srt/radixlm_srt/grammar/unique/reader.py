"""Reads a JSON document as it is written, and notices when a unique array repeats an item.

It takes the text to be valid so far, which the grammar has seen to.
"""

import json
from bisect import bisect_left
from copy import copy
from dataclasses import dataclass

from .places import Place
from .spelling import QUOTE, certain_start, split, with_sorted_keys


class Repeated(Exception):
    """An item equals an earlier one of the same unique array."""


@dataclass(slots=True)
class Container:
    """An array or an object that has been opened and not yet closed."""

    place: Place
    is_array: bool
    count: int = 0  # of the values that have ended
    key: str | None = None  # of the object's value that is under way, as it is spelled
    # The rest is only for a unique array.
    is_unique: bool = False
    earlier: tuple[str, ...] = ()  # the spellings of its items, sorted
    item: str | None = None  # the whole lexemes of the item that is due or under way

    def inner_place(self) -> Place:
        """The place of the value that begins here."""
        if self.is_array:
            return self.place.item(self.count)
        assert self.key is not None
        return self.place.member(json.loads(self.key))

    def end_item(self) -> None:
        assert self.item is not None
        # The item is kept as written too, since a repeat is likely to be written the same way.
        for spelling in {self.item, with_sorted_keys(self.item)}:
            at = bisect_left(self.earlier, spelling)
            if self.earlier[at : at + 1] == (spelling,):
                raise Repeated
            self.earlier = (*self.earlier[:at], spelling, *self.earlier[at:])
        self.item = None

    def has_item_that_starts(self, start: str) -> bool:
        at = bisect_left(self.earlier, start)
        return at < len(self.earlier) and self.earlier[at].startswith(start)


class Reader:
    """A place in a document that is an array or an object. `after` leaves it unchanged."""

    def __init__(self, root: Place) -> None:
        self._root = root
        self._open: list[Container] = []  # from the outermost
        self.unfinished = b""  # the start of a lexeme
        self.ended = False

    def after(self, text: bytes) -> "Reader":
        """The reader once it has read some more text. Raises `Repeated`."""
        reader = copy(self)
        if self.unfinished.startswith(QUOTE) and QUOTE not in text:
            reader.unfinished += text  # This spares a long string a scan for each token.
            return reader
        lexemes, reader.unfinished = split(self.unfinished + text)
        reader._open = [copy(container) for container in self._open]
        for lexeme in lexemes:
            reader._take(lexeme)
        return reader

    def may_repeat(self) -> bool:
        """Whether an item that is due or under way could still turn out as an earlier one."""
        arrays = [each for each in self._open if each.item is not None and each.earlier]
        if not arrays:
            return False
        start = certain_start(self.unfinished)
        return any(array.has_item_that_starts(f"{array.item}{start}") for array in arrays)

    def awaits_item(self) -> bool:
        """Whether just one unique array is open, and its next item has not begun."""
        items = [each.item for each in self._open if each.is_unique]
        return items == [""] and not self.unfinished

    def _take(self, lexeme: str) -> None:
        if lexeme == ",":
            self._add_to_items(lexeme)
            innermost = self._open[-1]
            if innermost.is_unique:
                innermost.item = ""
        elif lexeme in ("[", "{"):
            self._add_to_items(lexeme)
            self._begin(is_array=lexeme == "[")
        elif lexeme in ("]", "}"):
            self._open.pop()
            self._add_to_items(lexeme)
            self._end_value()
        else:
            self._add_to_items(lexeme)
            innermost = self._open[-1]
            if not innermost.is_array and innermost.key is None:
                innermost.key = lexeme
            elif lexeme != ":":
                self._end_value()

    def _add_to_items(self, lexeme: str) -> None:
        for container in self._open:
            if container.item is not None:
                container.item += lexeme

    def _begin(self, is_array: bool) -> None:
        place = self._open[-1].inner_place() if self._open else self._root
        container = Container(place, is_array)
        if is_array and place.unique:
            container.is_unique = True
            container.item = ""
        self._open.append(container)

    def _end_value(self) -> None:
        if not self._open:
            self.ended = True
            return
        container = self._open[-1]
        container.count += 1
        container.key = None
        if container.is_unique:
            container.end_item()
