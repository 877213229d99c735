"""Stand-ins for the values that a traced body reads. They can be put into text, and refuse all else."""

import linecache
import re
import sys
import traceback
import uuid
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

from .errors import CompileError
from .ir import Argument, Call, Concatenation, Expression, parts

MARK_KEYS = 1500

Part = str | Call | Argument


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _is_users(frame: FrameType) -> bool:
    return _package(frame) != __package__ and _package(frame) not in sys.stdlib_module_names


def users_line(frames: Iterator[tuple[FrameType, int]]) -> str:
    """Of the frames, innermost first, the first that is neither this package's nor the standard library's."""
    for frame, line in frames:
        if _is_users(frame):
            path = frame.f_code.co_filename
            return f"{path}, line {line}: {linecache.getline(path, line).strip()}".removesuffix(": ")
    return "an unknown line"


class Holes:
    """Follows each value that is read, so that one which does not end up in the text is noticed."""

    def __init__(self) -> None:
        self.key = uuid.uuid4().hex
        self.refusal: CompileError | None = None  # kept, since the body might catch it
        self.unused: dict[object, str] = {}  # reads and marks, with the line of each
        self.default_line = ""
        self._marked: list[Hole] = []
        # Its spaces, cases, quotes and length make strip(), lower(), repr() and slices show.
        self._opening = f' <"Hole" {self.key * MARK_KEYS}-'
        self._mark = re.compile(f' <"Hole" (?:{self.key}){{{MARK_KEYS}}}-(\\d+)> ')

    def watch(self, frame: FrameType, event: str, argument: Any) -> None:
        """A profile function. What an f-string made of a hole is a real string, so only this sees its methods."""
        if event == "c_call" and _is_users(frame) and argument.__name__ not in ("format", "join"):
            values = [getattr(argument, "__self__", None)]
        elif (
            event == "call" and frame.f_back and _is_users(frame.f_back) and _package(frame) in sys.stdlib_module_names
        ):
            values = list(frame.f_locals.values())
        else:
            return
        if any(type(value) is str and self.key in value for value in values):
            self.refuse("This works on text that holds a value which is not known until the program runs.")

    def here(self) -> str:
        return users_line(traceback.walk_stack(sys._getframe()))

    def _line(self) -> str:
        """Once the body has returned, the stack shows only the call of compile()."""
        return next(iter(self.unused.values()), self.default_line) if self.default_line else self.here()

    def refuse(self, problem: str, line: str | None = None) -> NoReturn:
        self.refusal = self.refusal or CompileError(
            f"{line or self._line()}\n{problem} A compiled program can only put its arguments and variables into "
            "its text, with + or an f-string, and return them. Give the argument to compile(), or run it uncompiled."
        )
        raise self.refusal

    def mark(self, hole: "Hole") -> str:
        """Text that stands for a hole in an f-string."""
        self._marked.append(hole)
        self.unused[len(self._marked) - 1] = self.here()
        return f"{self._opening}{len(self._marked) - 1}> "

    def expand(self, value: "str | Hole") -> list[Part]:
        if type(value) is Hole:
            for read in value._reads:
                self.unused.pop(read, None)
            return [p for part in value._parts for p in (self.expand(part) if isinstance(part, str) else [part])]
        expanded: list[Part] = []
        for i, piece in enumerate(self._mark.split(value)):  # type: ignore[arg-type]
            if i % 2:
                self.unused.pop(int(piece), None)
                expanded += self.expand(self._marked[int(piece)])
            elif self.key in piece.lower():
                self.refuse(
                    "The text that this value went into was then changed.", next(iter(self.unused.values()), None)
                )
            elif piece:
                expanded.append(piece)
        return expanded


class Hole(Expression):
    def __init__(self, holes: Holes, own: tuple[Part, ...], reads: tuple[object, ...]) -> None:
        self._holes, self._parts, self._reads = holes, own, reads

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return str  # So that isinstance() answers as it will in a run.

    def __add__(self, other: Any) -> Expression:
        if type(other) is Hole:
            return Hole(self._holes, self._parts + other._parts, self._reads + other._reads)
        if isinstance(other, str):
            return Hole(self._holes, (*self._parts, other), self._reads)
        return Concatenation((self, *parts(other)))

    def __radd__(self, other: str) -> Expression:
        return Hole(self._holes, (*parts(other), *self._parts), self._reads)  # type: ignore[arg-type]

    def __str__(self) -> str:
        return self._holes.mark(self)

    def __format__(self, spec: str) -> str:
        return self._refuse() if spec else str(self)

    def _refuse(self, *arguments: object) -> NoReturn:
        self._holes.refuse("This depends on a value that is not known until the program runs.")

    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __len__ = __iter__ = __contains__ = _refuse
    __getitem__ = __getattr__ = __int__ = __float__ = __index__ = __mul__ = __rmul__ = __mod__ = __repr__ = _refuse
