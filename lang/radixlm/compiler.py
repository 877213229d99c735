"""A traced program. Running it starts all its calls at once, each to wait only for those that it depends on."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

from .graph import Graph
from .ir import Argument, Call, Item, Json, Plain, Role, Scope, Thought, Variable
from .program import Program
from .state import State
from .tracing import Text, Trace, trace
from .transcript import text_after
from .waiting import awaiting


class CompiledProgram(Program):
    """It has a program's methods. ``print`` shows its graph."""

    def __init__(self, program: Program) -> None:
        signature = program._full_signature
        (defaults := signature.bind_partial()).apply_defaults()
        # A body may test any other default, as with `is None`, and no stand-in could notice that.
        fixed = {name: value for name, value in defaults.arguments.items() if not isinstance(value, str)}
        fixed |= program._bound
        traced = trace(program._body, signature, fixed)

        @wraps(program._body)
        async def replay(state: State, /, *args: Any, **kwargs: Any) -> Any:
            (given := signature.bind(*args, **kwargs)).apply_defaults()
            return await Replay(state, _open_arguments(given, fixed)).of(traced)

        super().__init__(replay)
        self._bound = fixed
        self._graph = Graph(program._name, [name for name in signature.parameters if name not in fixed], traced.calls)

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


def _open_arguments(given: inspect.BoundArguments, fixed: Json) -> Json:
    for name, value in given.arguments.items():
        if name in fixed and value is not fixed[name] and value != fixed[name]:
            raise TypeError(f"{name} has been fixed by compile()")
        if name not in fixed and not isinstance(value, str):
            raise TypeError(f"{name} was compiled as text, and is a {type(value).__name__}. Give it to compile().")
    return given.arguments


class Replay:
    def __init__(self, state: State, arguments: Json) -> None:
        self._state, self._run, self._arguments = state, state._run, arguments
        self._calls: dict[Call, Call] = {}

    async def of(self, traced: Trace) -> Any:
        if self._run.choices > 1:
            raise TypeError("n changes a program's graph, so a compiled program takes it in gen() alone")
        if any(isinstance(item, Role) for items in (traced.items, *(c.before for c in traced.calls)) for item in items):
            self._run.need_template()
        for call in traced.calls:
            own = self._calls[call] = replace(call, before=self._items(call.before), chunks=[])
            self._run.add(own)
        self._state._items += self._items(traced.items)
        self._run.announce()
        for name, variable in traced.variables.items():
            self._state._set(name, await self._variable(variable))
            self._run.announce()
        return await self._value(traced.returned)

    def _items(self, items: Sequence[Item]) -> tuple[Item, ...]:
        return tuple(
            self._calls[item]
            if isinstance(item, Call)
            else self._arguments[item.name]
            if isinstance(item, Argument)
            else item
            for item in items
        )

    async def _variable(self, variable: Variable) -> Variable:
        match variable:
            case Call():
                return self._calls[variable]
            case Thought(call):
                return Thought(self._calls[call])
            case Scope(items, start):
                return Scope(self._items(items), start)
            case Plain(value):
                return Plain(await self._value(value))
        return [await self._variable(each) for each in variable]

    async def _value(self, value: Any) -> Any:
        if isinstance(value, Text):
            await awaiting(self._run.ready(items := self._items(value.parts)))
            return text_after(items, 0, None)
        if type(value) is dict:
            return {key: await self._value(each) for key, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)([await self._value(each) for each in value])
        return value
