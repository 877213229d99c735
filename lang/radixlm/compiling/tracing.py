"""Runs a body without a model, for as far as that goes, to learn which calls it will make.

A trace is only ever a forecast. Nothing that a run gives comes from it.
"""

import inspect
import threading
import traceback
from contextvars import Context
from typing import Any, NamedTuple, NoReturn, cast

from ..body import Body
from ..carry import Carry
from ..contents import Contents
from ..executor import Run, enclosing_run
from ..history import History
from ..inline import Place
from ..ir import Argument, Call, Gen, Json, Picture, Plain, Scope, Select, Variable
from ..state import State
from ..waiting import Pending, Waits
from .effects import MAY_ACT, Guard, TraceEnd, Unwind
from .holes import NEEDS_VALUE, Hole, TextItem
from .quotes import quote

MOST_APPENDS = 1000  # A body may well loop until something that only a run has stops it.


class Trace(NamedTuple):
    """What a body did with stand-ins."""

    calls: list[Call]  # each after those that it depends on
    histories: list[History]  # of its states at the end, the first state's first
    open_names: list[str]  # the parameters that stood for text
    assumed: Json  # the values of the others
    end: TraceEnd | None  # None if the body returned


class Tracer:
    """Takes a `Run`'s place. It records the calls and starts nothing. All else ends the trace."""

    default_n = 1

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.marks = guard.marks
        self.calls: list[Call] = []
        self.states: list[Contents] = []
        self._appends = 0

    def add(self, call: Call, carry: Carry) -> Carry:
        self.calls.append(call)
        return carry

    def check_live(self) -> None:
        if self.guard.end:  # The body has caught it.
            raise Unwind

    def appended(self, contents: Contents) -> None:
        self._appends += 1
        if self._appends == MOST_APPENDS:
            self.guard.end_trace(f"a trace takes at most {MOST_APPENDS:,} appends")

    def announce(self) -> None:
        pass

    def need_template(self) -> None:
        pass

    def __getattr__(self, name: str) -> NoReturn:
        self.guard.end_trace("it needs a run in progress")


class TracedState(State):
    """A state whose variables read as holes. Any other read of a result ends the trace."""

    _run: Any  # a Tracer

    def __init__(self, run: Run, contents: Contents, place: Place) -> None:
        super().__init__(run, contents, place)
        self._run.states.append(contents)

    def _append(self, term: Any) -> None:
        if isinstance(term, Gen | Select) and self._run.marks.key in repr(term):
            self._end_trace()
        if isinstance(term, str) and type(term) is not Picture:  # text, or a hole
            for item in self._run.marks.expand(term):
                super()._append(item)
        else:
            super()._append(term)

    def call(self, program: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run the other body in this thread, since only this one is watched."""
        inline = program.inline(*args, **kwargs)
        result = inline._start(self._seen_from(inline.body.place))
        return self._at_once(_finish(result, self._run.guard) if inline.body.is_async else result)

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise self._not_set(name)
        return self._at_once(self._stand_in(self._contents.variables[name]))

    def _stand_in(self, variable: Variable) -> Any:
        if isinstance(variable, list):
            return [self._stand_in(each) for each in variable]
        if isinstance(variable, Plain):
            return variable.value
        items: tuple[object, ...] = (quote(variable) if isinstance(variable, Call) else variable,)
        if isinstance(variable, Scope):
            items = tuple(variable.history.since(variable.start))
        for item in items:
            has_tools = isinstance(item, Call) and getattr(item.op, "tools", None) is not None
            if has_tools or not isinstance(item, TextItem):
                self._end_trace()
        return Hole(self._run.marks, cast(tuple[TextItem, ...], items))

    def sync(self) -> Any:
        return self._at_once(None)

    def _wait_for(self, calls: list[Call]) -> Any:
        return self._at_once(None)

    def _at_once(self, value: Any) -> Any:
        """Give a value as a read does: in an async body, to be awaited."""

        def waits() -> Waits[Any]:
            yield from ()
            return value

        return Pending(waits()) if self._place is Place.ASYNC_BODY else value

    def _read(self, waits: object) -> NoReturn:
        self._end_trace()

    def _pieces(self, name: str | None) -> NoReturn:
        self._end_trace()

    def _values(self, name: str) -> NoReturn:
        self._end_trace()

    def _end_trace(self) -> NoReturn:
        tracer: Tracer = self._run
        tracer.guard.end_trace(NEEDS_VALUE)


def trace(body: Body, fixed: Json) -> Trace:
    """Run the body with a hole for each argument, unless it is fixed or its default is not text.

    A body may test such a default, as with ``is None``, and no stand-in could notice that.
    """
    guard = Guard(getattr(body.function, "__module__", None) or "")
    tracer = Tracer(guard)
    state = TracedState(cast(Run, tracer), Contents(), body.place)
    arguments = body.signature.bind_partial()
    arguments.apply_defaults()
    defaults = arguments.arguments
    assumed = {name: value for name, value in defaults.items() if not isinstance(value, str)}
    assumed |= fixed
    open_names = [name for name in body.signature.parameters if name not in assumed]
    arguments.arguments |= assumed
    arguments.arguments |= {name: Hole(tracer.marks, (Argument(name),)) for name in open_names}

    # A thread of its own leaves a debugger's hooks, and the caller's event loop, alone.
    work = (_call_watched, body, state, arguments)
    thread = threading.Thread(target=Context().run, args=work, name="radixlm-trace", daemon=True)
    thread.start()
    thread.join()
    histories = [contents.history for contents in tracer.states]
    return Trace(tracer.calls, histories, open_names, assumed, guard.end)


def _call_watched(body: Body, state: TracedState, arguments: inspect.BoundArguments) -> None:
    guard = state._run.guard
    enclosing_run.set(state._run)  # So that running a program from the body ends the trace.
    try:
        with guard:
            result = body.function(state, *arguments.args, **arguments.kwargs)
            if body.is_async:
                _finish(result, guard)
    except BaseException as error:
        # Code that wants a real string raises without asking. A true error comes again in a run.
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        guard.note_end(f"with stand-ins it raises {type(error).__name__}", frames)


def _finish(coroutine: Any, guard: Guard) -> Any:
    """The result of an async body. It needs no loop, since a traced read never waits."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    guard.end_trace(MAY_ACT)
