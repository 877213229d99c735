"""Programs, and the state that they build."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction
from typing import Any, Self

from .backends import Backend, Completion
from .executor import Executor, execution
from .ir import Expression, Gen, parts

Piece = str | Future[Completion]


class State:
    """A text that grows. Appending never waits; reading waits for what it needs, and raises that part's error."""

    def __init__(self, executor: Executor, pieces: list[Piece], variables: dict[str, Any]) -> None:
        self._executor, self._pieces = executor, pieces
        self._variables = variables  # each a Future[Completion] or, after a join, a list of them
        self._own: set[str] = set()  # those set since the fork that made this state

    def __iadd__(self, value: str | Expression) -> Self:
        for part in parts(value):
            self._pieces.append(self._generate(part) if isinstance(part, Gen) else part)
        return self

    def _generate(self, gen: Gen) -> Future[Completion]:
        before, executor = list(self._pieces), self._executor

        async def complete() -> Completion:
            texts = [piece if isinstance(piece, str) else (await asyncio.wrap_future(piece)).text for piece in before]
            return await executor.complete("".join(texts), gen.sampling)

        future = executor.start(complete)
        if gen.name is not None:
            self._variables[gen.name] = future
            self._own.add(gen.name)
        return future

    def __getitem__(self, name: str) -> Any:
        return _read(self._variable(name), lambda completion: completion.text)

    def __contains__(self, name: str) -> bool:
        return name in self._variables

    def get_meta_info(self, name: str) -> Any:
        """The counts of prompt, completion and cached tokens of a variable's request."""
        return _read(
            self._variable(name), lambda c: {key: value for key, value in c._asdict().items() if key != "text"}
        )

    def _variable(self, name: str) -> Any:
        if name not in self._variables:
            raise KeyError(f"No gen() has set {name!r}. The variables are {list(self._variables)}.")
        return self._variables[name]

    def text(self) -> str:
        return "".join(piece if isinstance(piece, str) else piece.result().text for piece in self._pieces)

    def fork(self, size: int = 1) -> "Forks":
        """Copies of this state that go on side by side. The runtime computes their common text once."""
        if type(size) is not int or size < 0:
            raise ValueError(f"fork() takes the number of forks, not {size!r}")
        return Forks(self, [State(self._executor, list(self._pieces), dict(self._variables)) for _ in range(size)])


def _read(variable: Any, view: Callable[[Completion], Any]) -> Any:
    return [_read(each, view) for each in variable] if isinstance(variable, list) else view(variable.result())


class Forks:
    def __init__(self, parent: State, states: list[State]) -> None:
        self._parent, self._states = parent, states

    def __len__(self) -> int:
        return len(self._states)

    def __iter__(self) -> Iterator[State]:
        return iter(self._states)

    def __getitem__(self, index: int) -> State:
        return self._states[index]

    def __setitem__(self, index: int, state: State) -> None:
        """Only for ``forks[i] += ...``, which assigns the fork back."""
        if state is not self._states[index]:
            raise TypeError("A fork cannot be replaced. Append to it with +=.")

    def __iadd__(self, value: str | Expression) -> Self:
        for state in self._states:
            state += value
        return self

    def join(self) -> None:
        """Wait for the forks. Each variable that they set becomes, in the parent, the list of their values."""
        for state in self._states:
            state.text()
        for name in {name for state in self._states for name in state._own}:
            self._parent._variables[name] = [state._variables[name] for state in self._states if name in state._own]
            self._parent._own.add(name)


class Program:
    def __init__(self, body: Callable[..., object]) -> None:
        if iscoroutinefunction(body) or isgeneratorfunction(body) or isasyncgenfunction(body):
            raise TypeError(f"{body.__name__} must be a plain def, without async or yield")
        self._body = body
        self.__doc__ = body.__doc__

    def run(self, /, *args: Any, backend: Backend, **kwargs: Any) -> State:
        """Call the body with a new state and these arguments. Returns the state once all its requests have ended."""
        if not hasattr(backend, "_connect"):
            raise TypeError(f"backend must be a radixlm.Engine or a radixlm.RuntimeEndpoint, not {backend!r}")
        with execution(backend) as executor:
            state = State(executor, [], {})
            self._body(state, *args, **kwargs)
        return state


def function(body: Callable[..., object]) -> Program:
    """Make a program of a function whose first parameter is the state."""
    return Program(body)
