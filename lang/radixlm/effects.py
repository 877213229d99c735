"""Ends a trace before the body could change anything outside itself, or wait for anything.

Every run executes the body, so whatever a trace did would be done once too often. The user's own
code is followed. It may call this package and a few pure functions, and set its local variables.
"""

import dis
import linecache
import re
import sys
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple, NoReturn

from .forks import Forks
from .state import State

LIBRARY_FOLDERS = ("site-packages", "dist-packages")
PURE_MODULES = ("contextlib", "enum", "json", "re", "string", "textwrap", "typing")
PURE_BUILTINS = (
    *(abs, all, any, callable, chr, divmod, format, getattr, hasattr, isinstance, issubclass),
    *(len, max, min, ord, repr, round, sorted, sum),
)
PURE_METHODS = ("copy", "count", "get", "index", "items", "keys", "values")  # of lists and dicts
STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SLICE")
DELETIONS = ("DELETE_ATTR", "DELETE_GLOBAL", "DELETE_SUBSCR")
INDEXED_NAME = re.compile(r"\s*(\w+)\[")
MAY_ACT = "it may have a side effect"


class TraceEnd(NamedTuple):
    """Where a trace ended before its body did, and why."""

    line: str
    reason: str


class Unwind(BaseException):
    """Leaves a traced body. ``except Exception`` lets it pass."""


class Guard:
    """Watches the thread that a body is traced in."""

    def __init__(self, body_module: str) -> None:
        """The package of ``body_module`` is the user's own, even if it is installed."""
        self.end: TraceEnd | None = None
        self._users_package = body_module.partition(".")[0]
        self._stores: dict[CodeType, dict[int | None, list[dis.Instruction]]] = {}

    def watch(self) -> None:
        """Begin, and go on until this thread ends."""
        sys.setprofile(self._on_call)
        sys.settrace(self._on_frame)

    def end_trace(self, reason: str) -> NoReturn:
        self.note_end(reason, traceback.walk_stack(sys._getframe()))
        raise Unwind

    def note_end(self, reason: str, frames: Iterable[tuple[FrameType, int]]) -> None:
        """Blame the first of the frames that is the user's, unless the trace has ended already."""
        if self.end:
            return
        line = "an unknown line"
        for frame, number in frames:
            if self._is_users(frame):
                path = frame.f_code.co_filename
                code = linecache.getline(path, number).strip()
                line = f"{path}, line {number}: {code}".removesuffix(": ")
                break
        self.end = TraceEnd(line, reason)

    def _is_users(self, frame: FrameType) -> bool:
        package = _package(frame)
        if package == self._users_package:
            return True
        if package == __package__ or package in sys.stdlib_module_names:
            return False
        return not any(folder in frame.f_code.co_filename for folder in LIBRARY_FOLDERS)

    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and self._is_users(frame):
            if self.end or not _is_pure(function):
                self.end_trace(MAY_ACT)
        elif event == "call" and frame.f_back and self._is_users(frame.f_back):
            is_pure = _package(frame) in (__package__, *PURE_MODULES)
            if not is_pure and not self._is_users(frame):
                self.end_trace(MAY_ACT)

    def _on_frame(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self._is_users(frame):
            return None
        # After the end, a line can only be in an `except` or a `finally`, which must not run.
        if event == "line" and (self.end or self._stores_outside(frame)):
            self.end_trace(MAY_ACT)
        return self._on_frame

    def _stores_outside(self, frame: FrameType) -> bool:
        """Whether the line that is about to run sets anything but a local or a state's variable."""
        code = frame.f_code
        if code not in self._stores:
            self._stores[code] = _stores_by_line(code)
        for step in self._stores[code].get(frame.f_lineno, ()):
            if step.opname in (*STORES, *DELETIONS):
                # A new object's attributes are its own.
                return not (step.opname == "STORE_ATTR" and code.co_name == "__init__")
            if step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
                return not isinstance(frame.f_locals.get(step.argval), State | Forks)
            if step.opname == "STORE_SUBSCR":
                found = INDEXED_NAME.match(linecache.getline(code.co_filename, frame.f_lineno))
                return not (found and isinstance(frame.f_locals.get(found[1]), State | Forks))
        return False


def _package(frame: FrameType) -> str:
    module = str(frame.f_globals.get("__name__", ""))
    return module.partition(".")[0]


def _is_pure(function: Any) -> bool:
    """Whether a function that is written in C changes nothing."""
    owner = getattr(function, "__self__", None)
    if type(owner) in (list, dict):
        return function.__name__ in PURE_METHODS
    return type(owner) in (str, tuple, re.Pattern, re.Match) or function in PURE_BUILTINS


def _stores_by_line(code: CodeType) -> dict[int | None, list[dis.Instruction]]:
    stores: dict[int | None, list[dis.Instruction]] = {}
    for step in dis.get_instructions(code):
        if step.opname.startswith(("STORE_", "DELETE_")) and step.positions:
            stores.setdefault(step.positions.lineno, []).append(step)
    return stores
