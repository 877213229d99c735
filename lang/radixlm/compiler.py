"""A traced program, which runs without its body.

A run starts all the traced calls at once, each to wait only for those that it depends on.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

from .graph import Graph
from .ir import Argument, Call, Item, Json, Plain, Scope, Thought, Variable, has_roles
from .parameters import Parameters
from .program import Program
from .state import State
from .tracing import Text, Trace, trace
from .transcript import text_after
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

    async def run(self, traced: Trace) -> Any:
        """Do what the body would, and return what it would."""
        if self._run.default_n > 1:
            raise TypeError(
                "n changes a program's graph, so a compiled program takes it in gen() alone"
            )
        if has_roles(traced.items) or any(has_roles(call.before) for call in traced.calls):
            self._run.need_template()
        for call in traced.calls:
            own_call = replace(call, before=self._items(call.before), chunks=[])
            self._own_calls[call] = own_call
            self._run.add(own_call)
        self._state._items += self._items(traced.items)
        self._run.announce()
        for name, variable in traced.variables.items():
            self._state._set(name, await self._variable(variable))
            self._run.announce()
        return await self._value(traced.returned)

    def _items(self, traced_items: Sequence[Item]) -> tuple[Item, ...]:
        items: list[Item] = []
        for item in traced_items:
            if isinstance(item, Call):
                items.append(self._own_calls[item])
            elif isinstance(item, Argument):
                items.append(self._arguments[item.name])
            else:
                items.append(item)
        return tuple(items)

    async def _variable(self, variable: Variable) -> Variable:
        match variable:
            case Call():
                return self._own_calls[variable]
            case Thought(call):
                return Thought(self._own_calls[call])
            case Scope(items, start):
                return Scope(self._items(items), start)
            case Plain(value):
                return Plain(await self._value(value))
        return [await self._variable(each) for each in variable]

    async def _value(self, value: Any) -> Any:
        """Fill in the texts within a captured value, waiting for the calls that they quote."""
        if isinstance(value, Text):
            items = self._items(value.items)
            await awaiting(self._run.ready(items))
            return text_after(items, start=0, template=None)
        if type(value) is dict:
            return {key: await self._value(each) for key, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)([await self._value(each) for each in value])
        return value
