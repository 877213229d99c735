"""A compiled program: the same body, run so that the runtime need not wait for it.

Every run executes the body, so its results are the plain program's. The trace adds a forecast of
what the body will append after it has read a value.
"""

from functools import cached_property
from inspect import BoundArguments
from typing import Any, cast

from ..body import Body, Launch
from ..contents import Contents
from ..ir import Argument, Json
from ..options import Options
from ..program import Program
from .compiled_run import CompiledRun
from .forecast import place_of
from .graph import Graph
from .tracing import trace


class CompiledBody(Body):
    """A body with its trace."""

    run_type = CompiledRun

    def __init__(self, body: Body, fixed: Json) -> None:
        super().__init__(body.function)
        self.trace = trace(body, fixed)
        self._traced_calls = {place_of(call): call for call in self.trace.calls}
        calls = self.trace.calls
        first_text = calls[0].before if calls else self.trace.histories[0]
        self._prompt_order = [item.name for item in first_text if isinstance(item, Argument)]

    def prepare(
        self,
        arguments: BoundArguments,
        options: Options,
        batch_index: int | None = None,
        earlier: Contents | None = None,
    ) -> Launch:
        launch = super().prepare(arguments, options, batch_index, earlier)
        run = cast(CompiledRun, launch.state._run)
        run.pace.is_async = self.is_async
        run.first_state = launch.state._contents
        values = _with_defaults(arguments)
        if earlier is None and self._trace_holds(values):
            run.forecast.follow(self._traced_calls, values)
            run.pace.is_pure = self.trace.end is None
        return launch

    def prefix_key(self, arguments: BoundArguments) -> tuple[str, ...]:
        values = _with_defaults(arguments)
        in_order = (values[name] for name in self._prompt_order)
        return tuple(str(value) if isinstance(value, str | int) else "" for value in in_order)

    def _trace_holds(self, values: Json) -> bool:
        if not all(type(values[name]) is str for name in self.trace.open_names):
            return False
        return all(_is_same(values[name], value) for name, value in self.trace.assumed.items())


def _with_defaults(arguments: BoundArguments) -> Json:
    complete = BoundArguments(arguments.signature, arguments.arguments.copy())  # type: ignore[arg-type]
    complete.apply_defaults()
    return complete.arguments


def _is_same(given: Any, assumed: Any) -> bool:
    """Only plain values are compared: another's ``==`` may be slow, or give no truth."""
    if type(given) is type(assumed) and type(given) in (bool, int, float, str):
        return bool(given == assumed)
    is_empty_dict = type(given) is type(assumed) is dict and not given and not assumed
    return given is assumed or is_empty_dict


class CompiledProgram(Program):
    """What `Program.compile` gives. It has a program's methods, and ``print`` shows its graph."""

    def __init__(self, program: Program) -> None:
        super().__init__(program._body.function)
        body = CompiledBody(program._body, program._parameters.fixed)
        self._body = body
        self._parameters = program._parameters.preferring_text()
        self._trace = body.trace

    @cached_property
    def _graph(self) -> Graph:
        return Graph(self._body.name, self._trace)

    @property
    def prefix(self) -> str:
        """The constant text with which every request begins, whatever the arguments."""
        return self._graph.prefix

    def mermaid(self) -> str:
        """The graph as a Mermaid flowchart."""
        return self._graph.mermaid()

    def __str__(self) -> str:
        return self._graph.listing()
