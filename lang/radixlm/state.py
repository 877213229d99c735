"""The state that a program appends to, and its forks."""

import asyncio
import copy
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self, TypeVar

from .errors import Cancelled
from .executor import Run
from .ir import (
    Call,
    Expression,
    Gen,
    Item,
    Json,
    Lane,
    Plain,
    Role,
    Scope,
    Select,
    Thought,
    Variable,
    parts,
)
from .primitives import message
from .reading import Piece, meta_of, pieces_of, text_of, value_of
from .transcript import Transcript, text_after
from .view import embedded, page
from .waiting import Pending, Signal, Steps

T = TypeVar("T")


class State:
    """A text that grows. Appending never waits; reading waits for what it needs, and raises that part's error.

    Within an ``async def`` body, every read is awaited.
    """

    def __init__(self, run: Run, awaits: bool) -> None:
        self._run, self._awaits = run, awaits
        self._items: list[Item] = []
        self._variables: dict[str, Variable] = {}
        self._own: dict[str, None] = {}  # the variables set since the fork that made this state
        self._lane: Lane = ()
        self._calls = self._forks = 0
        self._role: str | None = None
        self._outside = False

    def __iadd__(self, value: str | Expression) -> Self:
        self._run.check_live()
        for part in parts(value):
            self._append(part)
        self._run.announce()
        return self

    def _append(self, part: Any) -> None:
        if isinstance(part, Gen | Select):
            count = part.options.get("n", self._run.choices) if isinstance(part, Gen) else 1
            before, self._calls = tuple(self._items), self._calls + 1
            calls = [Call(part, before, self._lane, self._calls, choice) for choice in range(count)]
            for call in calls:
                self._run.add(call)
            if part.name is not None:
                self._set(part.name, [*calls] if count > 1 else calls[0])
                if isinstance(part, Gen) and part.separates:
                    thoughts: list[Variable] = [Thought(call) for call in calls]
                    self._set(f"{part.name}_reasoning_content", thoughts if count > 1 else thoughts[0])
            part = calls[0]
        elif isinstance(part, Role):
            if self._role != (None if part.begins else part.name):
                where = f"inside the {self._role} role" if self._role else "where no role is open"
                raise ValueError(f"The {part.name} role cannot {'begin' if part.begins else 'end'} {where}")
            self._role = part.name if part.begins else None
            self._run.need_template()
        self._items.append(part)

    def _set(self, name: str, variable: Variable) -> None:
        self._variables[name], self._own[name] = variable, None

    def system(self, expr: str | Expression | None = None) -> Any:
        return self._message("system", expr)

    def user(self, expr: str | Expression | None = None) -> Any:
        return self._message("user", expr)

    def assistant(self, expr: str | Expression | None = None) -> Any:
        return self._message("assistant", expr)

    def _message(self, role: str, expr: str | Expression | None) -> AbstractContextManager[None] | None:
        if expr is None:
            return self._in_role(role)
        self += message(role, expr)
        return None

    @contextmanager
    def _in_role(self, role: str) -> Iterator[None]:
        self += Role(role, True)
        yield
        self += Role(role, False)

    @contextmanager
    def var_scope(self, name: str) -> Iterator[None]:
        """Keep all the text that the block appends as the variable ``name``."""
        start = len(self._items)
        yield
        self._set(name, Scope(tuple(self._items), start))
        self._run.announce()

    def fork(self, size: int = 1) -> "Forks":
        """Copies of this state that go on side by side. The runtime computes their common text once."""
        self._run.check_live()
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < 0:
            raise ValueError(f"fork() takes the number of forks, not {size!r}")
        self._forks += 1
        forks = [type(self)(self._run, self._awaits) for _ in range(size)]
        for i, fork in enumerate(forks):
            fork._items, fork._variables, fork._role = list(self._items), dict(self._variables), self._role
            fork._lane = (*self._lane, (self._forks, i))
        return Forks(self, forks)

    @contextmanager
    def copy(self) -> Iterator["State"]:
        """One fork, joined at the end of the block."""
        forks = self.fork()
        yield forks[0]
        forks.join()

    def __setitem__(self, name: str, value: Any) -> None:
        self._set(name, Plain(value))
        self._run.announce()

    def __getitem__(self, name: str) -> Any:
        return self._read_variable(name, text_of)

    set_var = __setitem__

    def get_var(self, name: str) -> Any:
        return self[name]

    def __contains__(self, name: str) -> bool:
        return name in self._variables

    def value(self, name: str) -> Any:
        """The variable as its ``dtype``, or parsed by its ``json_schema``. Otherwise its text."""
        return self._read_variable(name, value_of)

    def get_meta_info(self, name: str) -> Any:
        """The counts and the finish reason of a variable's request; for `select`, the choices' probabilities."""
        return self._read_variable(name, meta_of)

    def text(self) -> Any:
        return self._read_items(lambda items, template: text_after(items, 0, template))

    def messages(self) -> Any:
        """The roles that have ended, in OpenAI's format."""

        def ended(items: Sequence[Item], template: object) -> list[dict[str, str]]:
            messages, _, is_open = Transcript.of(items)
            return messages[: len(messages) - is_open]

        return self._read_items(ended)

    def sync(self) -> Any:
        """Wait for all that has been appended. It raises nothing: see `error`."""
        return self._read(self._settle(self._snapshot()))

    def error(self) -> Any:
        """Wait, and give the first error in this text; for the state that `run` returned, in the whole run."""

        def steps(items: tuple[Item, ...] | None) -> Steps[BaseException | None]:
            errors = yield from self._settle(items)
            return next(filter(None, errors), None)

        return self._read(steps(self._snapshot()))

    @property
    def ret_value(self) -> Any:
        """What the body returned."""
        if not self._outside and not self._run.body.done.is_set:
            raise RuntimeError("The body has not returned yet")
        return self._run.read(self._run.body.outcome())

    def cancel(self) -> None:
        """Stop the whole run's requests. What is not ready by then raises `Cancelled`."""
        self._run.cancel(Cancelled(f"The program {self._run.name} was cancelled"))

    def text_iter(self, var_name: str | None = None) -> Iterator[str]:
        """The text, or a variable, in parts: as they come, if the program was run with ``stream=True``."""
        for piece in self._pieces(var_name):
            if isinstance(piece, Piece):
                yield piece.text
            else:
                self._run.wait(piece)

    async def text_async_iter(self, var_name: str | None = None, return_meta_data: bool = False) -> AsyncIterator[Any]:
        for piece in self._pieces(var_name):
            if isinstance(piece, Piece):
                yield tuple(piece) if return_meta_data else piece.text
                continue
            try:
                await piece.wait_async()
            except asyncio.CancelledError:
                if self._outside:
                    self.cancel()
                raise

    def html(self) -> str:
        """A page that shows the run: its forks in time, and which text was cached, computed, forced or sampled."""
        if not self._outside and not self._run.ended.is_set:
            raise RuntimeError("A run can be looked at only from outside its body")
        self._run.wait(self._run.ended)
        return page(self._run, self._items)

    def _repr_html_(self) -> str | None:
        return embedded(self.html(), self._run) if self._run.ended.is_set else None

    def __repr__(self) -> str:
        return f"<State of {self._run.name}, with the variables {list(self._variables)}>"

    def _seen_from_outside(self) -> "State":
        """The same state for the caller, whose reads wait for the body to get that far."""
        view = copy.copy(self)
        view._outside, view._awaits = True, False
        return view

    def _read(self, steps: Steps[T]) -> Any:
        return Pending(steps) if self._awaits and not self._run.body.done.is_set else self._run.read(steps)

    def _join(self, calls: list[Call]) -> Any:
        return self._read(self._run.ready(calls))

    def _snapshot(self) -> tuple[Item, ...] | None:
        return None if self._outside else tuple(self._items)

    def _settle(self, items: tuple[Item, ...] | None) -> Steps[list[BaseException | None]]:
        if items is None:
            yield self._run.ended
            return [self._run.failure, *(work.error for work in (*self._run.calls, self._run.template) if work)]
        calls = [item for item in items if isinstance(item, Call)]
        yield from (call.done for call in calls)
        return [call.error for call in calls]

    def _read_items(self, view: Callable[[Sequence[Item], Any], T]) -> Any:
        def steps(items: tuple[Item, ...] | None) -> Steps[T]:
            if items is None:
                yield from self._run.body.outcome()
                items = tuple(self._items)
            return view(items, (yield from self._run.ready(items)))

        return self._read(steps(self._snapshot()))

    def _read_variable(self, name: str, view: Callable[[Run, Variable], Steps[Any]]) -> Any:
        def steps(variable: Variable | None) -> Steps[Any]:
            return (yield from view(self._run, (yield from self._find(name)) if variable is None else variable))

        return self._read(steps(self._variables.get(name)))

    def _find(self, name: str) -> Steps[Variable]:
        while True:
            news, ended = self._run.news, self._run.body.done.is_set  # Before looking, so that nothing is missed.
            if name in self._variables:
                return self._variables[name]
            if ended or not self._outside:
                raise self._run.body.error or KeyError(
                    f"{name!r} is not set. The variables are {list(self._variables)}."
                )
            yield news

    def _pieces(self, name: str | None) -> Generator[Piece | Signal, None, None]:
        run, start = self._run, 0
        if name is not None:
            yield from pieces_of(run, (yield from self._find(name)))
            return
        while True:
            news, ended, items = run.news, run.body.done.is_set or not self._outside, tuple(self._items)
            # What a template makes of a message is known only once a call follows it, or the body ends.
            end = next((i for i in range(start, len(items)) if isinstance(items[i], Call)), len(items))
            if end == len(items) and not ended and any(isinstance(item, Role) for item in items[start:]):
                yield news
                continue
            template = yield from run.ready(items[:end])
            if text := text_after(items[:end], start, template):
                yield Piece(text, Json())
            start = min(end + 1, len(items))
            if end < len(items) and isinstance(call := items[end], Call):
                if isinstance(call.op, Gen) and call.op.separates and (closing := (yield from call.outcome()).closing):
                    yield Piece(closing, Json())
                yield from pieces_of(run, call)
            elif not ended:
                yield news
            elif run.body.error:
                raise run.body.error
            else:
                return


class Forks:
    def __init__(self, parent: State, states: list[State]) -> None:
        self._parent, self._states, self._start = parent, states, len(parent._items)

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

    def __iadd__(self, value: Any) -> Self:
        """The same for all, a list with one for each, or a function of the index."""
        if isinstance(value, list | tuple) and len(value) != len(self):
            raise ValueError(f"There are {len(self)} forks, and {len(value)} things to append to them")
        for i, state in enumerate(self._states):
            state += value[i] if isinstance(value, list | tuple) else value(i) if callable(value) else value
        return self

    def join(self, mode: str = "gather_variable") -> Any:
        """Wait for the forks. Each variable that they set becomes, in the parent, the list of their values.

        With ``"concate_and_append"``, the parent gains their texts instead, one after another.
        """
        parent, states = self._parent, self._states
        parent._run.check_live()
        if mode == "gather_variable":
            for name in {name: None for state in states for name in state._own}:
                parent._set(name, [state._variables[name] for state in states if name in state._own])
        elif mode == "concate_and_append":
            for item in [item for state in states for item in state._items[self._start :]]:
                parent._append(item)
        else:
            raise ValueError(f'mode must be "gather_variable" or "concate_and_append", not {mode!r}')
        parent._run.announce()
        return parent._join([item for state in states for item in state._items if isinstance(item, Call)])
