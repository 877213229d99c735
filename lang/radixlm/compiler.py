"""A traced program, which runs without its body.

A run starts all the traced calls at once, each to wait only for those that it depends on.
"""

from dataclasses import replace
from functools import wraps
from typing import Any

from .carry import Carry
from .cursor import text_after
from .graph import Graph
from .history import EMPTY, History
from .ir import Argument, Call, Item, Json, Plain, Scope, Stored, Thought, Variable, calls_in
from .parameters import Parameters
from .program import Program
from .quotes import Quote
from .state import State
from .tracing import Text, Trace, trace
from .waiting import awaiting


class CompiledProgram(Program):
    """What `Program.compile` gives. It has a program's methods, and ``print`` shows its graph."""

    def __init__(self, program: Program) -> None:
        body = program._body
        fixed = _fixed_arguments(program._parameters)
        traced = trace(body, fixed)

        @wraps(body.function)
        async def replay(state: State, /, *args: Any, **kwargs: Any) -> Any:
            given = body.signature.bind(*args, **kwargs)
            given.apply_defaults()
            _check_arguments(given.arguments, fixed)
            return await Replay(state, given.arguments).run(traced)

        super().__init__(replay)
        self._parameters = replace(self._parameters, fixed=fixed)
        open_names = [name for name in body.signature.parameters if name not in fixed]
        self._graph = Graph(body.name, open_names, traced.calls)

    def compile(self, **arguments: Any) -> "CompiledProgram":
        return self.bind(**arguments)

    @property
    def prefix(self) -> str:
        """The constant text with which every request begins, whatever the arguments."""
        return self._graph.prefix

    def mermaid(self) -> str:
        """The graph as a Mermaid flowchart."""
        return self._graph.mermaid()

    def __str__(self) -> str:
        return self._graph.listing()


def _fixed_arguments(parameters: Parameters) -> Json:
    """The arguments that get no stand-in: those that are bound, and defaults that are not text.

    A body may test such a default, as with ``is None``, and no stand-in could notice that.
    """
    defaults = parameters.signature.bind_partial()
    defaults.apply_defaults()
    fixed = {
        name: value for name, value in defaults.arguments.items() if not isinstance(value, str)
    }
    return fixed | parameters.fixed


def _check_arguments(arguments: Json, fixed: Json) -> None:
    """Raise unless the trace holds for these arguments."""
    for name, value in arguments.items():
        if name in fixed:
            if value is not fixed[name] and value != fixed[name]:
                raise TypeError(f"{name} has been fixed by compile()")
        elif not isinstance(value, str):
            raise TypeError(
                f"{name} was compiled as text, and is a {type(value).__name__}. "
                "Give it to compile()."
            )


class Replay:
    """Copies a trace into one run, with that run's own arguments and calls in its stand-ins."""

    def __init__(self, state: State, arguments: Json) -> None:
        self._state = state
        self._run = state._run
        self._arguments = arguments
        self._own_calls: dict[Call, Call] = {}  # by the traced call
        self._own_histories: dict[History, History] = {}  # by the traced one

    async def run(self, traced: Trace) -> Any:
        """Do what the body would, and return what it would."""
        if self._run.default_n > 1:
            raise TypeError(
                "n changes a program's graph, so a compiled program takes it in gen() alone"
            )
        contents = self._state._contents
        if contents.history or contents.variables:
            raise TypeError("A compiled program needs an empty state. Use it uncompiled here.")
        histories = [traced.contents.history, *(call.before for call in traced.calls)]
        if any(history.has_roles for history in histories):
            self._run.need_template()
        carries: dict[Call | None, Carry] = {None: contents.carry}  # by the traced call
        for call in traced.calls:
            previous = self._own_calls[call.previous] if call.previous else None
            before = self._history(call.before)
            own_call = replace(call, before=before, previous=previous, steps=[], chunks=[])
            self._own_calls[call] = own_call
            carries[call] = self._run.add(own_call, carries[call.previous])

        contents.history = self._history(traced.contents.history)
        contents.open_role = traced.contents.open_role
        contents.call_count = traced.contents.call_count
        contents.fork_count = traced.contents.fork_count
        if last_call := traced.contents.last_call:
            contents.last_call = self._own_calls[last_call]
            contents.carry = carries[last_call]
        self._run.announce()
        for name, variable in traced.variables.items():
            contents.set(name, await self._variable(variable))
            self._run.announce()
        return await self._value(traced.returned)

    def _history(self, traced: History) -> History:
        return traced.mapped(self._item, self._own_histories)

    def _item(self, item: Item) -> Item:
        if isinstance(item, Quote):
            return Quote(self._own_calls[item.source])
        if isinstance(item, Call):
            return self._own_calls[item]
        if isinstance(item, Argument):
            return str(self._arguments[item.name])
        return item

    async def _variable(self, variable: Variable) -> Variable:
        match variable:
            case Call():
                return self._own_calls[variable]
            case Thought(call):
                return Thought(self._own_calls[call])
            case Scope(history, start):
                return Scope(self._history(history), start)
            case Stored():
                return variable
            case Plain(value):
                return Plain(await self._value(value))
        return [await self._variable(each) for each in variable]

    async def _value(self, value: Any) -> Any:
        """Fill in the texts within a captured value, waiting for the calls that they quote."""
        if isinstance(value, Text):
            history = EMPTY.extended(map(self._item, value.items))
            for call in calls_in(history):
                await awaiting(call.outcome())
            return text_after(history, start=0, template=None)
        if type(value) is dict:
            return {key: await self._value(each) for key, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)([await self._value(each) for each in value])
        return value
