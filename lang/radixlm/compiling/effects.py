"""Ends a trace before the body could change anything outside itself, or wait for anything.

Every run executes the body, so whatever a trace did would be done once too often. The user's own
code is followed. It may call this package and a few pure functions, and set its local variables.
"""

import dis
import gc
import linecache
import re
import sys
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple, NoReturn

from ..forks import Forks
from ..libraries import OWN_PACKAGES, is_library
from ..state import State
from .holes import NEEDS_VALUE, Marks

# How the full names of pure functions begin.
PURE_NAMES = (
    "contextlib._GeneratorContextManager.",
    "contextlib.contextmanager.",
    "enum.",
    "json.dumps",
    "json.loads",
    "re.",
    "string.",
    "textwrap.",
    "typing.",
)
PURE_BUILTINS = (
    *(abs, all, any, callable, chr, divmod, format, getattr, hasattr, isinstance, issubclass),
    *(len, max, min, ord, repr, round, sorted, sum),
)
PURE_METHODS = ("copy", "count", "get", "index", "items", "keys", "values")  # of lists and dicts
OUTER_STORES = ("STORE_GLOBAL", "STORE_SLICE", "DELETE_ATTR", "DELETE_GLOBAL", "DELETE_SUBSCR")
INDEXED_NAME = re.compile(r"\s*(\w+)\[")
MAY_ACT = "it may have a side effect"


class TraceEnd(NamedTuple):
    """Where a trace ended before its body did, and why."""

    line: str
    reason: str


class Unwind(BaseException):
    """Leaves a traced body. ``except Exception`` lets it pass."""


class Guard:
    """Watches this thread within a ``with`` block."""

    def __init__(self, body_module: str) -> None:
        """The package of ``body_module`` is the user's own, even if it is installed."""
        self.marks = Marks(self.end_trace)
        self.end: TraceEnd | None = None
        self._users_package = body_module.partition(".")[0]
        self._steps: dict[CodeType, dict[int | None, list[dis.Instruction]]] = {}  # by line
        self._is_collecting = False  # Finalisers then run, which are no part of the body.

    def __enter__(self) -> None:
        gc.callbacks.append(self._on_collection)
        self._set_hooks()

    def __exit__(self, *exception: object) -> None:
        sys.setprofile(None)
        sys.settrace(None)
        gc.callbacks.remove(self._on_collection)

    def end_trace(self, reason: str) -> NoReturn:
        self.note_end(reason, traceback.walk_stack(sys._getframe()))
        self._set_hooks()  # Python removes a hook that raises, so each brings the other back.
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

    def _set_hooks(self) -> None:
        sys.setprofile(self._on_call)
        sys.settrace(self._on_line)

    def _on_collection(self, phase: str, info: object) -> None:
        self._is_collecting = phase == "start"

    def _is_users(self, frame: FrameType) -> bool:
        package = _package(frame)
        if package == self._users_package:
            return True
        path = frame.f_globals.get("__file__")  # Generated code, such as a named tuple's, has none.
        if not path:
            return package == "__main__"
        return not is_library(package, path)

    # Calls

    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        if self._is_collecting:
            return
        if event == "c_call" and self._is_users(frame):
            self._check_builtin(function)
        elif event == "call" and frame.f_back and self._is_users(frame.f_back):
            self._check_function(frame)

    def _check_builtin(self, function: Any) -> None:
        name = function.__name__
        if name == "__exit__":  # A lock is taken unseen, and must be let go.
            return
        if self.end or not _is_pure(function):
            self.end_trace(MAY_ACT)
        if name not in ("format", "join"):  # These leave a mark whole.
            self._check_unmarked([function.__self__])

    def _check_function(self, frame: FrameType) -> None:
        if _package(frame) in OWN_PACKAGES or self._is_users(frame):
            return
        name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
        if not name.startswith(PURE_NAMES):
            self.end_trace(MAY_ACT)
        self._check_unmarked(frame.f_locals.values())

    def _check_unmarked(self, values: Iterable[object]) -> None:
        """What an f-string made of a hole is a real string, so only this sees it being used."""
        if any(type(value) is str and self.marks.key in value for value in values):
            self.end_trace(NEEDS_VALUE)

    # Lines

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self._is_users(frame):
            return None
        if event == "line" and not self._is_collecting and not self._may_run(frame):
            self.end_trace(MAY_ACT)
        return self._on_line

    def _may_run(self, frame: FrameType) -> bool:
        code = frame.f_code
        if code not in self._steps:
            self._steps[code] = _steps_by_line(code)
        steps = self._steps[code].get(frame.f_lineno, ())
        if self.end:  # A `with` is left as usual, but no `except` or `finally` runs.
            return any(step.opname == "WITH_EXCEPT_START" for step in steps)
        return not any(_stores_outside(step, frame) for step in steps)


def _package(frame: FrameType) -> str:
    module = str(frame.f_globals.get("__name__", ""))
    return module.partition(".")[0]


def _is_pure(function: Any) -> bool:
    """Whether a function that is written in C changes nothing."""
    owner = getattr(function, "__self__", None)
    if type(owner) in (list, dict):
        return function.__name__ in PURE_METHODS
    return type(owner) in (str, tuple, re.Pattern, re.Match) or function in PURE_BUILTINS


def _steps_by_line(code: CodeType) -> dict[int | None, list[dis.Instruction]]:
    steps: dict[int | None, list[dis.Instruction]] = {}
    for step in dis.get_instructions(code):
        if step.positions:
            steps.setdefault(step.positions.lineno, []).append(step)
    return steps


def _stores_outside(step: dis.Instruction, frame: FrameType) -> bool:
    """Whether an instruction sets anything but a local variable, or a state's."""
    code = frame.f_code
    if step.opname == "STORE_ATTR":
        return code.co_name != "__init__"
    if step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
        return not _is_state(frame, step.argval)
    if step.opname == "STORE_SUBSCR":
        indexed = INDEXED_NAME.match(linecache.getline(code.co_filename, frame.f_lineno))
        return not (indexed and _is_state(frame, indexed[1]))
    return step.opname in OUTER_STORES


def _is_state(frame: FrameType, name: str) -> bool:
    return isinstance(frame.f_locals.get(name), State | Forks)
