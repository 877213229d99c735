"""Runs a body once without a model, to learn which calls it makes."""

import asyncio
import inspect
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from typing import Any, NamedTuple, NoReturn, cast

from .body import Body
from .carry import Carry
from .contents import Contents
from .errors import CompileError
from .executor import Run, enclosing_run
from .holes import Hole, Holes, TextItem, users_line
from .inline import Place
from .ir import Argument, Call, Gen, Json, Plain, Scope, Select, Variable
from .quotes import quote
from .state import State
from .waiting import Pending, Waits


class Text(NamedTuple):
    """In a traced return value or plain variable: a string with holes."""

    items: list[TextItem]


class Trace(NamedTuple):
    """What a body did: its calls, and its state and result at the end."""

    calls: list[Call]  # each after those that it depends on
    contents: Contents
    variables: dict[str, Variable]
    returned: Any


class Tracer(Holes):
    """Takes a `Run`'s place. It records the calls, starts nothing, and refuses all else."""

    default_n = 1

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def add(self, call: Call, carry: Carry) -> Carry:
        self.calls.append(call)
        return carry

    def check_live(self) -> None:
        pass

    def announce(self) -> None:
        pass

    def need_template(self) -> None:
        pass

    def __getattr__(self, name: str) -> NoReturn:
        self.refuse("This needs a run in progress.")

    def capture(self, value: Any) -> Any:
        """Copy a value, with a `Text` for each string in it or in its lists, tuples and dicts."""
        if type(value) in (Hole, str):
            return Text(self.expand(value))
        if type(value) is dict:
            return {self._keep_whole(key): self.capture(each) for key, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.capture, value))
        return self._keep_whole(value)

    def capture_variable(self, variable: Variable) -> Variable:
        """Capture the values that the body set itself. Other variables are made of items."""
        if isinstance(variable, list):
            return [self.capture_variable(each) for each in variable]
        if isinstance(variable, Plain):
            return Plain(self.capture(variable.value))
        return variable

    def _keep_whole(self, value: Any) -> Any:
        """Check that an object which is kept as it is holds no stand-in.

        A mark shows in its repr, and the repr of a hole refuses by itself.
        """
        attributes = getattr(value, "__dict__", None)
        if self.key in repr((value, attributes)):
            self.refuse(
                f"A {type(value).__name__} holds a value that is not known until the program runs."
            )
        return value


class TracedState(State):
    """A state whose variables read as holes. Any other read of a result is refused."""

    _run: Any  # a Tracer

    def _append(self, term: Any) -> None:
        if isinstance(term, Gen | Select) and self._run.key in repr(term):
            self._run.refuse(
                "The arguments of this call hold a value that is not known until the program runs."
            )
        if isinstance(term, str):  # or a hole
            for item in self._run.expand(term):
                super()._append(item)
        else:
            super()._append(term)

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise self._not_set(name)
        return self._at_once(self._stand_in(self._contents.variables[name], read=object()))

    def _stand_in(self, variable: Variable, read: object) -> Any:
        """What a variable reads as. The holes in a list share one ``read``: using any uses it."""
        if isinstance(variable, list):
            return [self._stand_in(each, read) for each in variable]
        if isinstance(variable, Plain):
            return variable.value
        items: tuple[object, ...] = (quote(variable) if isinstance(variable, Call) else variable,)
        if isinstance(variable, Scope):
            items = tuple(variable.history.since(variable.start))
        if any(
            isinstance(item, Call) and getattr(item.op, "tools", None) is not None for item in items
        ):
            self._run.refuse("A reply that has tools can be read only after the run.")
        if not all(isinstance(item, TextItem) for item in items):
            self._run.refuse("A thought, or a scope with roles, can be read only after the run.")
        self._run.unused[read] = self._run.current_line()
        return Hole(self._run, cast(tuple[TextItem, ...], items), reads=(read,))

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
        self._refuse_read()

    def _pieces(self, name: str | None) -> NoReturn:
        self._refuse_read()

    def _values(self, name: str) -> NoReturn:
        self._refuse_read()

    def _refuse_read(self) -> NoReturn:
        tracer: Tracer = self._run
        tracer.refuse("This reads a result that is not known until the program runs.")


def trace(body: Body, fixed: Json) -> Trace:
    """Run the body with a hole for each argument that is not fixed."""
    tracer = Tracer()
    state = TracedState(cast(Run, tracer), Contents(), body.place)
    arguments = body.signature.bind_partial()
    for name in body.signature.parameters:
        if name in fixed:
            arguments.arguments[name] = fixed[name]
        else:
            arguments.arguments[name] = Hole(tracer, (Argument(name),))

    try:
        returned = _call_in_new_context(body, state, arguments)
    except CompileError:
        raise
    except Exception as error:
        # Code that wants a real string, as json.loads and str.join do, raises without asking.
        if "Hole" in str(error) or tracer.unused:
            frames = reversed(list(traceback.walk_tb(error.__traceback__)))
            problem = f"This failed on a stand-in for a value ({error!r:.200})."
            tracer.refuse(problem, users_line(frames))
        raise
    if tracer.refusal:  # The body caught it.
        raise tracer.refusal

    tracer.result_label = f"The result of {getattr(body.function, '__name__', 'the program')}"
    contents = state._contents
    variables = {name: tracer.capture_variable(each) for name, each in contents.variables.items()}
    returned = tracer.capture(returned)
    if line := tracer.first_unused_line():
        tracer.refuse(
            "This value goes neither into the text nor into the result, "
            "so it is used some other way.",
            line,
        )
    return Trace(tracer.calls, contents, variables, returned)


def _call_in_new_context(body: Body, state: TracedState, arguments: inspect.BoundArguments) -> Any:
    """Call the body to its end, while the tracer watches the calls that it makes."""
    tracer = state._run

    def call() -> Any:
        enclosing_run.set(tracer)  # So that running a program from the body is refused.
        profiler = sys.getprofile()
        sys.setprofile(tracer.watch)
        try:
            result = body.function(state, *arguments.args, **arguments.kwargs)
            return asyncio.run(result) if body.is_async else result
        finally:
            sys.setprofile(profiler if callable(profiler) else None)

    if not body.is_async:
        return Context().run(call)
    # In a thread, since the caller's own may be running a loop, as a notebook's is.
    with ThreadPoolExecutor(max_workers=1) as thread:
        return thread.submit(Context().run, call).result()
