"""Stand-ins for the values that a traced body reads.

A `Hole` can be put into text, and any other use of it ends the trace. With ``+`` it stays a hole.
An f-string needs a real string, so there it becomes a mark: a long, unique text that is turned
back afterwards.
"""

import re
import uuid
from collections.abc import Callable
from typing import Any, NoReturn, cast

from ..ir import Argument, Call, Concatenation, Expression, terms_of

KEYS_IN_MARK = 1500  # So many that a slice of the text cuts the mark, and is noticed.
NEEDS_VALUE = "it needs a value that only a run has"

TextItem = str | Call | Argument  # any item but a role or an offer of tools


class Marks:
    """Turns holes into marks, and text with marks into items."""

    def __init__(self, end_trace: Callable[[str], NoReturn]) -> None:
        self.end_trace = end_trace
        self.key = uuid.uuid4().hex  # Any text that has it holds a mark, or a piece of one.
        self._marked: list[Hole] = []  # by the mark's number
        # A mark's spaces, cases, quotes and length make strip(), lower(), repr() and slices show.
        self._opening = f' <"Hole" {self.key * KEYS_IN_MARK}-'
        self._pattern = re.compile(f' <"Hole" (?:{self.key}){{{KEYS_IN_MARK}}}-(\\d+)> ')

    def mark(self, hole: "Hole") -> str:
        """Text that stands for a hole in an f-string."""
        self._marked.append(hole)
        return f"{self._opening}{len(self._marked) - 1}> "

    def expand(self, value: "str | Hole") -> list[TextItem]:
        """The items that a hole, or a text with marks, stands for."""
        if type(value) is not Hole:
            return self._expand_text(cast(str, value))
        expanded: list[TextItem] = []
        for item in value._items:
            expanded += self._expand_text(item) if isinstance(item, str) else [item]
        return expanded

    def _expand_text(self, text: str) -> list[TextItem]:
        expanded: list[TextItem] = []
        # The pieces are in turn plain text and a mark's number.
        for index, piece in enumerate(self._pattern.split(text)):
            if index % 2 == 1:
                expanded += self.expand(self._marked[int(piece)])
            elif self.key in piece.lower():
                self.end_trace(NEEDS_VALUE)
            elif piece:
                expanded.append(piece)
        return expanded


class Hole(Expression):
    """Stands for a string made of ``items``."""

    def __init__(self, marks: Marks, items: tuple[TextItem, ...]) -> None:
        self._marks = marks
        self._items = items

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return str  # So that isinstance() answers as it will in a run.

    def __add__(self, other: Any) -> Expression:
        if type(other) is Hole:
            return Hole(self._marks, self._items + other._items)
        if isinstance(other, str):
            return Hole(self._marks, (*self._items, other))
        return Concatenation((self, *terms_of(other)))

    def __radd__(self, other: str) -> Expression:
        before = cast(tuple[str, ...], terms_of(other))  # which refuses what is not text
        return Hole(self._marks, before + self._items)

    def __str__(self) -> str:
        return self._marks.mark(self)

    def __format__(self, spec: str) -> str:
        if spec:
            self._end_trace()
        return str(self)

    def _end_trace(self, *arguments: object) -> NoReturn:
        self._marks.end_trace(NEEDS_VALUE)

    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = _end_trace
    __len__ = __iter__ = __contains__ = __getitem__ = __getattr__ = __repr__ = _end_trace
    __int__ = __float__ = __index__ = __mul__ = __rmul__ = __mod__ = _end_trace
