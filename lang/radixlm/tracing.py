"""Runs a body once without a model, to learn which calls it makes."""

import asyncio
import inspect
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from typing import Any, NamedTuple, NoReturn

from .errors import CompileError
from .executor import enclosing_run
from .holes import Hole, Holes, Part, users_line
from .ir import Argument, Call, Gen, Item, Json, Plain, Scope, Select, Variable
from .state import State
from .waiting import Pending, Steps


class Text(NamedTuple):
    """In a traced return value or plain variable: a string with holes."""

    parts: list[Part]


class Trace(NamedTuple):
    calls: list[Call]  # each after those that it depends on
    items: list[Item]
    variables: dict[str, Variable]
    returned: Any


class Tracer(Holes):
    """Takes a `Run`'s place, and starts nothing."""

    choices = 1

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def add(self, call: Call) -> None:
        self.calls.append(call)

    def check_live(self) -> None: ...

    announce = need_template = check_live

    def __getattr__(self, name: str) -> NoReturn:
        self.refuse("This needs a run in progress.")

    def capture(self, value: Any) -> Any:
        if type(value) in (Hole, str):
            return Text(self.expand(value))
        if type(value) is dict:
            return {self._whole(key): self.capture(each) for key, each in value.items()}
        return type(value)(map(self.capture, value)) if type(value) in (list, tuple) else self._whole(value)

    def _whole(self, value: Any) -> Any:
        """Any other object is kept as it is, so it must hold no stand-in. The repr of a hole refuses by itself."""
        if self.key in repr((value, getattr(value, "__dict__", None))):
            self.refuse(f"A {type(value).__name__} holds a value that is not known until the program runs.")
        return value


class TracedState(State):
    _run: Any

    def _append(self, part: Any) -> None:
        if isinstance(part, Gen | Select) and self._run.key in repr(part):
            self._run.refuse("The arguments of this call hold a value that is not known until the program runs.")
        if isinstance(part, str):
            self._items += self._run.expand(part)
        elif isinstance(part, Call | Argument):  # from a fork that is being joined
            self._items.append(part)
        else:
            super()._append(part)

    def __getitem__(self, name: str) -> Any:
        if name not in self._variables:
            raise KeyError(f"{name!r} is not set. The variables are {list(self._variables)}.")
        return self._known(self._holes(self._variables[name], object()))

    def _holes(self, variable: Variable, read: object) -> Any:
        if isinstance(variable, list):
            return [self._holes(each, read) for each in variable]
        if isinstance(variable, Plain):
            return variable.value
        own = variable.items[variable.start :] if isinstance(variable, Scope) else (variable,)
        if any(not isinstance(item, str | Call | Argument) for item in own):
            self._run.refuse("A thought, or a scope with roles, can be read only after the run.")
        self._run.unused[read] = self._run.here()
        return Hole(self._run, own, (read,))  # type: ignore[arg-type]

    def _join(self, calls: list[Call]) -> Any:
        return self._known(None)

    def sync(self) -> Any:
        return self._known(None)

    def _known(self, value: Any) -> Any:
        def steps() -> Steps[Any]:
            yield from ()
            return value

        return Pending(steps()) if self._awaits else value

    def _read(self, steps: object) -> NoReturn:
        self._run.refuse("This reads a result that is not known until the program runs.")
        raise AssertionError

    _pieces = _read  # type: ignore[assignment]


def trace(body: Callable[..., Any], signature: inspect.Signature, fixed: Json) -> Trace:
    tracer, is_async = Tracer(), inspect.iscoroutinefunction(body)
    state, arguments = TracedState(tracer, is_async), signature.bind_partial()  # type: ignore[arg-type]
    for name in signature.parameters:
        arguments.arguments[name] = fixed[name] if name in fixed else Hole(tracer, (Argument(name),), ())

    def call() -> Any:
        enclosing_run.set(tracer)  # type: ignore[arg-type]
        profiler = sys.getprofile()
        sys.setprofile(tracer.watch)
        try:
            result = body(state, *arguments.args, **arguments.kwargs)
            return asyncio.run(result) if is_async else result
        finally:
            sys.setprofile(profiler if callable(profiler) else None)

    try:
        if is_async:  # The caller's thread may be running a loop, as a notebook's is.
            with ThreadPoolExecutor(1) as thread:
                returned = thread.submit(Context().run, call).result()
        else:
            returned = Context().run(call)
    except CompileError:
        raise
    except Exception as error:
        # Code that wants a real string, such as json.loads or str.join, raises without asking the hole.
        if "Hole" in str(error) or tracer.unused:
            frames = reversed(list(traceback.walk_tb(error.__traceback__)))
            tracer.refuse(f"This failed on a stand-in for a value ({error!r:.200}).", users_line(frames))
        raise
    if tracer.refusal:
        raise tracer.refusal
    tracer.default_line = f"The result of {getattr(body, '__name__', 'the program')}"
    variables = {name: _capture_plain(tracer, variable) for name, variable in state._variables.items()}
    returned = tracer.capture(returned)
    for line in tracer.unused.values():
        tracer.refuse("This value goes neither into the text nor into the result, so it is used some other way.", line)
    return Trace(tracer.calls, state._items, variables, returned)


def _capture_plain(tracer: Tracer, variable: Variable) -> Variable:
    if isinstance(variable, list):
        return [_capture_plain(tracer, each) for each in variable]
    return Plain(tracer.capture(variable.value)) if isinstance(variable, Plain) else variable
