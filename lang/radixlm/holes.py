"""Stand-ins for the values that a traced body reads.

A `Hole` can be put into text, and refuses all else. With ``+`` it stays a hole. An f-string needs
a real string, so there it becomes a mark: a long, unique text that is turned back afterwards.
"""

import linecache
import re
import sys
import traceback
import uuid
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn, cast

from .errors import CompileError
from .ir import Argument, Call, Concatenation, Expression, terms_of

KEYS_IN_MARK = 1500  # So many that a slice of the text cuts the mark, and is noticed.

TextItem = str | Call | Argument  # any item but a role


def _package(frame: FrameType) -> str:
    module = str(frame.f_globals.get("__name__", ""))
    package, _, _ = module.partition(".")
    return package


def _is_standard_library(frame: FrameType) -> bool:
    return _package(frame) in sys.stdlib_module_names


def _is_users(frame: FrameType) -> bool:
    """Whether the frame is neither this package's nor the standard library's."""
    return _package(frame) != __package__ and not _is_standard_library(frame)


def users_line(frames: Iterator[tuple[FrameType, int]]) -> str:
    """Describe the first of the frames, which come innermost first, that is the user's code."""
    for frame, line_number in frames:
        if _is_users(frame):
            path = frame.f_code.co_filename
            code = linecache.getline(path, line_number).strip()
            return f"{path}, line {line_number}: {code}".removesuffix(": ")
    return "an unknown line"


class Holes:
    """Follows each value that is read, so that one which does not end up in the text is noticed."""

    def __init__(self) -> None:
        self.key = uuid.uuid4().hex  # Any text that has it holds a mark, or a piece of one.
        self.refusal: CompileError | None = None  # kept, since the body might catch it
        # The line of each read, and of each mark by its number, that has not reached the text.
        self.unused: dict[object, str] = {}
        self.result_label = ""  # what to blame in place of a line, once the body has returned
        self._marked: list[Hole] = []  # by the mark's number
        # A mark's spaces, cases, quotes and length make strip(), lower(), repr() and slices show.
        self._mark_opening = f' <"Hole" {self.key * KEYS_IN_MARK}-'
        self._mark_pattern = re.compile(f' <"Hole" (?:{self.key}){{{KEYS_IN_MARK}}}-(\\d+)> ')

    def mark(self, hole: "Hole") -> str:
        """Text that stands for a hole in an f-string."""
        number = len(self._marked)
        self._marked.append(hole)
        self.unused[number] = self.current_line()
        return f"{self._mark_opening}{number}> "

    def expand(self, value: "str | Hole") -> list[TextItem]:
        """The items that a hole, or a text with marks, stands for. Its reads count as used."""
        if type(value) is Hole:
            return self._expand_hole(value)
        return self._expand_marks(cast(str, value))

    def _expand_hole(self, hole: "Hole") -> list[TextItem]:
        for read in hole._reads:
            self.unused.pop(read, None)
        expanded: list[TextItem] = []
        for item in hole._items:
            if isinstance(item, str):
                expanded += self.expand(item)
            else:
                expanded.append(item)
        return expanded

    def _expand_marks(self, text: str) -> list[TextItem]:
        expanded: list[TextItem] = []
        # The pieces are in turn plain text and a mark's number.
        for index, piece in enumerate(self._mark_pattern.split(text)):
            if index % 2 == 1:
                number = int(piece)
                self.unused.pop(number, None)
                expanded += self._expand_hole(self._marked[number])
            elif self.key in piece.lower():
                self.refuse(
                    "The text that this value went into was then changed.",
                    line=self.first_unused_line(),
                )
            elif piece:
                expanded.append(piece)
        return expanded

    def watch(self, frame: FrameType, event: str, argument: Any) -> None:
        """A profile function that refuses the user's calls of string methods or libraries on marks.

        What an f-string made of a hole is a real string, so only this sees what is done to it.
        """
        if event == "c_call" and _is_users(frame):
            if argument.__name__ in ("format", "join"):  # These leave a mark whole.
                return
            values = [getattr(argument, "__self__", None)]
        elif event == "call" and _is_users_call_of_library(frame):
            values = list(frame.f_locals.values())
        else:
            return
        if any(type(value) is str and self.key in value for value in values):
            self.refuse(
                "This works on text that holds a value which is not known until the program runs."
            )

    def refuse(self, problem: str, line: str | None = None) -> NoReturn:
        """Raise a `CompileError` that names the user's line. The first one stands for all."""
        if self.refusal is None:
            self.refusal = CompileError(
                f"{line or self._line_to_blame()}\n{problem} A compiled program can only put its "
                "arguments and variables into its text, with + or an f-string, and return them. "
                "Give the argument to compile(), or run it uncompiled."
            )
        raise self.refusal

    def current_line(self) -> str:
        return users_line(traceback.walk_stack(sys._getframe()))

    def first_unused_line(self) -> str | None:
        return next(iter(self.unused.values()), None)

    def _line_to_blame(self) -> str:
        if self.result_label:  # The body has returned, so the stack shows only compile()'s call.
            return self.first_unused_line() or self.result_label
        return self.current_line()


def _is_users_call_of_library(frame: FrameType) -> bool:
    caller = frame.f_back
    return caller is not None and _is_users(caller) and _is_standard_library(frame)


class Hole(Expression):
    """Stands for a string made of ``items``. ``reads`` are the reads of variables within it."""

    def __init__(
        self, holes: Holes, items: tuple[TextItem, ...], reads: tuple[object, ...] = ()
    ) -> None:
        self._holes = holes
        self._items = items
        self._reads = reads

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return str  # So that isinstance() answers as it will in a run.

    def __add__(self, other: Any) -> Expression:
        if type(other) is Hole:
            return Hole(self._holes, self._items + other._items, self._reads + other._reads)
        if isinstance(other, str):
            return Hole(self._holes, (*self._items, other), self._reads)
        return Concatenation((self, *terms_of(other)))

    def __radd__(self, other: str) -> Expression:
        before = cast(tuple[str, ...], terms_of(other))  # which refuses what is not text
        return Hole(self._holes, before + self._items, self._reads)

    def __str__(self) -> str:
        return self._holes.mark(self)

    def __format__(self, spec: str) -> str:
        if spec:
            self._refuse()
        return str(self)

    def _refuse(self, *arguments: object) -> NoReturn:
        self._holes.refuse("This depends on a value that is not known until the program runs.")

    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = _refuse
    __len__ = __iter__ = __contains__ = __getitem__ = __getattr__ = __repr__ = _refuse
    __int__ = __float__ = __index__ = __mul__ = __rmul__ = __mod__ = _refuse
