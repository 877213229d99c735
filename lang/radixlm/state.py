"""The state that a program appends to and reads from."""

import asyncio
import copy
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self, TypeVar

from .errors import Cancelled
from .executor import Run
from .forks import Forks
from .ir import (
    Call,
    Expression,
    ForkPath,
    Gen,
    Item,
    Plain,
    Role,
    Scope,
    Select,
    Thought,
    Variable,
    calls_in,
    terms_of,
)
from .reading import Reader, meta_of, text_of, value_of
from .roles import message
from .streaming import Piece, Pieces, pieces_of_text, pieces_of_variable
from .transcript import Template, Transcript, text_after
from .view import embedded, page
from .waiting import Pending, Waits

T = TypeVar("T")

# The items that a read is about. None stands for all that the state has when the body ends.
Snapshot = tuple[Item, ...] | None


class State:
    """A text that grows, and its variables.

    Appending never waits. Reading waits for the calls that it needs, and raises their errors.
    Within an ``async def`` body, every read is awaited.
    """

    def __init__(self, run: Run, awaits: bool) -> None:
        self._run = run
        self._awaits = awaits  # whether it belongs to an async body
        self._outside = False  # whether it is the caller's view of the state, not the body's
        self._items: list[Item] = []
        self._open_role: str | None = None
        self._variables: dict[str, Variable] = {}
        self._own_variables: dict[str, Variable] = {}  # set since the fork that made this state
        self._path: ForkPath = ()
        self._call_count = 0
        self._fork_count = 0

    def _seen_from_outside(self) -> "State":
        """The same state for the caller, whose reads wait for the body to get that far."""
        view = copy.copy(self)
        view._outside = True
        view._awaits = False
        return view

    # Appending

    def __iadd__(self, value: str | Expression) -> Self:
        self._run.check_live()
        for term in terms_of(value):
            self._append(term)
        self._run.announce()
        return self

    def _append(self, term: Any) -> None:
        """Add one term of an expression, or one item of a fork that is being joined."""
        if isinstance(term, Gen | Select):
            self._append_call(term)
            return
        if isinstance(term, Role):
            self._change_role(term)
        self._items.append(term)

    def _append_call(self, op: Gen | Select) -> None:
        """Start a call, or the n calls of a gen. The text goes on with the first."""
        count = op.options.get("n", self._run.default_n) if isinstance(op, Gen) else 1
        before = tuple(self._items)
        self._call_count += 1
        calls = [Call(op, before, self._path, self._call_count, choice) for choice in range(count)]
        for call in calls:
            self._run.add(call)
        if op.name is not None:
            self._set(op.name, _one_or_list(calls))
            if isinstance(op, Gen) and op.separates_thought:
                thoughts = [Thought(call) for call in calls]
                self._set(f"{op.name}_reasoning_content", _one_or_list(thoughts))
        self._items.append(calls[0])

    def _change_role(self, role: Role) -> None:
        must_be_open = None if role.begins else role.name
        if self._open_role != must_be_open:
            verb = "begin" if role.begins else "end"
            where = "where no role is open"
            if self._open_role:
                where = f"inside the {self._open_role} role"
            raise ValueError(f"The {role.name} role cannot {verb} {where}")
        self._open_role = role.name if role.begins else None
        self._run.need_template()

    def system(self, expr: str | Expression | None = None) -> Any:
        return self._message("system", expr)

    def user(self, expr: str | Expression | None = None) -> Any:
        return self._message("user", expr)

    def assistant(self, expr: str | Expression | None = None) -> Any:
        return self._message("assistant", expr)

    def _message(
        self, role: str, expr: str | Expression | None
    ) -> AbstractContextManager[None] | None:
        """Append a message. With no ``expr``, give a ``with`` block that is one."""
        if expr is None:
            return self._in_role(role)
        self += message(role, expr)
        return None

    @contextmanager
    def _in_role(self, role: str) -> Iterator[None]:
        self += Role(role, begins=True)
        yield
        self += Role(role, begins=False)

    # Forking

    def fork(self, size: int = 1) -> Forks:
        """Copies of this state that go on side by side. Their common text is computed once."""
        self._run.check_live()
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < 0:
            raise ValueError(f"fork() takes the number of forks, not {size!r}")
        self._fork_count += 1
        return Forks(self, [self._new_fork(index) for index in range(size)])

    def _new_fork(self, index: int) -> "State":
        fork = type(self)(self._run, self._awaits)
        fork._items = list(self._items)
        fork._open_role = self._open_role
        fork._variables = dict(self._variables)
        fork._path = (*self._path, (self._fork_count, index))
        return fork

    @contextmanager
    def copy(self) -> Iterator["State"]:
        """One fork, joined at the end of the block."""
        forks = self.fork()
        yield forks[0]
        forks.join()

    # Variables

    def __setitem__(self, name: str, value: Any) -> None:
        self._set(name, Plain(value))
        self._run.announce()

    set_var = __setitem__

    @contextmanager
    def var_scope(self, name: str) -> Iterator[None]:
        """Keep all the text that the block appends as the variable ``name``."""
        start = len(self._items)
        yield
        self._set(name, Scope(tuple(self._items), start))
        self._run.announce()

    def _set(self, name: str, variable: Variable) -> None:
        self._variables[name] = variable
        self._own_variables[name] = variable

    def __contains__(self, name: str) -> bool:
        return name in self._variables

    def __getitem__(self, name: str) -> Any:
        return self._read_variable(name, text_of)

    def get_var(self, name: str) -> Any:
        return self[name]

    def value(self, name: str) -> Any:
        """The variable as its ``dtype``, or parsed by its ``json_schema``. Otherwise its text."""
        return self._read_variable(name, value_of)

    def get_meta_info(self, name: str) -> Any:
        """The counts and finish reason of a variable's request; for `select`, the probabilities."""
        return self._read_variable(name, meta_of)

    def _read_variable(self, name: str, reader: Reader) -> Any:
        """Read the variable as it is at this moment, even if the read is awaited later."""

        def waits(variable: Variable | None) -> Waits[Any]:
            if variable is None:
                variable = yield from self._find(name)
            return (yield from reader(self._run, variable))

        return self._read(waits(self._variables.get(name)))

    def _find(self, name: str) -> Waits[Variable]:
        """Look a variable up. From outside, wait until the body has set it or has ended."""
        while True:
            # These two are taken before the variables are looked at, so that nothing is missed.
            news = self._run.news
            body_ended = self._run.body.done.is_set
            if name in self._variables:
                return self._variables[name]
            if body_ended or not self._outside:
                raise self._run.body.error or self._not_set(name)
            yield news

    def _not_set(self, name: str) -> KeyError:
        return KeyError(f"{name!r} is not set. The variables are {list(self._variables)}.")

    # The whole text

    def text(self) -> Any:
        """The whole text, with any roles as the model's chat template writes them."""
        return self._read_items(lambda items, template: text_after(items, 0, template))

    def messages(self) -> Any:
        """The roles that have ended, in OpenAI's format."""
        return self._read_items(lambda items, template: Transcript.of(items).ended_messages)

    def _read_items(self, reader: Callable[[Sequence[Item], Template | None], T]) -> Any:
        def waits(items: Snapshot) -> Waits[T]:
            if items is None:
                yield from self._run.body.outcome()
                items = tuple(self._items)
            template = yield from self._run.ready(items)
            return reader(items, template)

        return self._read(waits(self._snapshot()))

    def text_iter(self, var_name: str | None = None) -> Iterator[str]:
        """The text, or a variable, in pieces: as they come, if the run has ``stream=True``."""
        for piece_or_signal in self._pieces(var_name):
            if isinstance(piece_or_signal, Piece):
                yield piece_or_signal.text
            else:
                self._run.wait(piece_or_signal)

    async def text_async_iter(
        self, var_name: str | None = None, return_meta_data: bool = False
    ) -> AsyncIterator[Any]:
        """`text_iter` for an event loop. Cancelling it, outside the body, stops the program."""
        for piece_or_signal in self._pieces(var_name):
            if isinstance(piece_or_signal, Piece):
                text, meta = piece_or_signal
                yield (text, meta) if return_meta_data else text
                continue
            try:
                await piece_or_signal.wait_async()
            except asyncio.CancelledError:
                if self._outside:
                    self.cancel()
                raise

    def _pieces(self, name: str | None) -> Pieces:
        if name is None:
            yield from pieces_of_text(self._run, self._items, follow_body=self._outside)
        else:
            variable = yield from self._find(name)
            yield from pieces_of_variable(self._run, variable)

    # Waiting, and the run as a whole

    def _read(self, waits: Waits[T]) -> Any:
        """Block until the value is known. A running async body gets something to await instead."""
        if self._awaits and not self._run.body.done.is_set:
            return Pending(waits)
        return self._run.read(waits)

    def _snapshot(self) -> Snapshot:
        return None if self._outside else tuple(self._items)

    def _wait_for(self, calls: list[Call]) -> Any:
        return self._read(self._run.ready(calls))

    def sync(self) -> Any:
        """Wait for all that has been appended. It raises nothing: see `error`."""
        return self._read(self._errors(self._snapshot()))

    def error(self) -> Any:
        """Wait, and give the first error in this text, or None.

        For the state that `run` returned, it is the first in the whole run.
        """

        def waits(items: Snapshot) -> Waits[BaseException | None]:
            errors = yield from self._errors(items)
            return next(filter(None, errors), None)

        return self._read(waits(self._snapshot()))

    def _errors(self, items: Snapshot) -> Waits[list[BaseException | None]]:
        """Wait for the items' calls, or for the whole run, and give each one's error or None."""
        if items is not None:
            calls = calls_in(items)
            for call in calls:
                yield call.done
            return [call.error for call in calls]
        run = self._run
        yield run.ended
        errors = [run.failure, *(call.error for call in run.calls)]
        if run.template:
            errors.append(run.template.error)
        return errors

    @property
    def ret_value(self) -> Any:
        """What the body returned."""
        if not self._outside and not self._run.body.done.is_set:
            raise RuntimeError("The body has not returned yet")
        return self._run.read(self._run.body.outcome())

    def cancel(self) -> None:
        """Stop the whole run's requests. What is not ready by then raises `Cancelled`."""
        self._run.cancel(Cancelled(f"The program {self._run.name} was cancelled"))

    def html(self) -> str:
        """A page that shows the run.

        It has the forks in time, and which text was cached, computed, forced or sampled.
        """
        if not self._outside and not self._run.ended.is_set:
            raise RuntimeError("A run can be looked at only from outside its body")
        self._run.wait(self._run.ended)
        return page(self._run, self._items)

    def _repr_html_(self) -> str | None:
        """What a notebook shows, once the run has ended."""
        return embedded(self.html(), self._run) if self._run.ended.is_set else None

    def __repr__(self) -> str:
        return f"<State of {self._run.name}, with the variables {list(self._variables)}>"


def _one_or_list(variables: Sequence[Variable]) -> Variable:
    return variables[0] if len(variables) == 1 else list(variables)
