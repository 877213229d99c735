"""The state that a program appends to and reads from."""

import asyncio
import copy
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar

from .contents import Contents
from .errors import Cancelled
from .executor import Run
from .forks import Forks
from .history import History
from .images import with_image_parts
from .inline import BLOCKING_READ, Inline, Place
from .ir import Call, Expression, Message, Plain, Role, Scope, Variable, terms_of
from .partial_values import growing_values
from .reading import Reader, meta_of, text_of, tool_calls_of, value_of
from .roles import from_messages, is_message, message
from .streaming import Pieces, pieces_of_text, pieces_of_variable
from .text.cursor import text_after
from .text.template import Template
from .text.transcript import Transcript
from .tokens import tokens_of_history, tokens_of_variable
from .tool_loop import refuse_to_wait_for_own_loop
from .view import embedded, page
from .waiting import Pending, Signal, Waits

if TYPE_CHECKING:
    from .program import Program

T = TypeVar("T")

# The items that a read is about. None stands for all that the state has when the body ends.
Snapshot = History | None


class State:
    """A text that grows, and its variables.

    Appending never waits. Reading waits for the calls that it needs, and raises their errors.
    Within an ``async def`` body, every read is awaited.
    """

    def __init__(self, run: Run, contents: Contents, place: Place) -> None:
        self._run = run
        self._contents = contents
        self._place = place

    def _seen_from(self, place: Place) -> Self:
        """The same state, for code that reads it in another way."""
        return type(self)(self._run, self._contents, place)

    @property
    def _outside(self) -> bool:
        return self._place is Place.OUTSIDE

    # Appending

    def __iadd__(self, value: Any) -> Self:
        self._run.check_live()
        if is_message(value):
            value = [value]
        if isinstance(value, list | tuple):
            value = from_messages(value)
        for term in terms_of(value):
            self._append(term)
        self._run.appended(self._contents)
        return self

    def _append(self, term: Any) -> None:
        if isinstance(term, Inline):
            term.append_to(self)
        else:
            self._contents.append(term, self._run)

    def call(self, program: "Program", /, *args: Any, **kwargs: Any) -> Any:
        """Run another program's body in this state, and give what it returns."""
        self._run.check_live()
        return program.inline(*args, **kwargs).call_in(self)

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
        forks = self._contents.forks(size)
        return Forks(self, [type(self)(self._run, fork, self._place) for fork in forks])

    @contextmanager
    def copy(self) -> Iterator["State"]:
        """One fork, joined at the end of the block."""
        forks = self.fork()
        yield forks[0]
        forks.join()

    # Variables

    def __setitem__(self, name: str, value: Any) -> None:
        self._contents.set(name, Plain(value))
        self._run.announce()

    set_var = __setitem__

    @contextmanager
    def var_scope(self, name: str) -> Iterator[None]:
        """Keep all the text that the block appends as the variable ``name``."""
        start = len(self._contents.history)
        yield
        self._contents.set(name, Scope(self._contents.history, start))
        self._run.announce()

    def __contains__(self, name: str) -> bool:
        return name in self._contents.variables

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

    def tool_calls(self, name: str) -> Any:
        """The `ToolCall`s that the model made in the variable's reply."""
        return self._read_variable(name, tool_calls_of)

    def _read_variable(self, name: str, reader: Reader) -> Any:
        """Read the variable as it is at this moment, even if the read is awaited later."""

        def waits(variable: Variable | None) -> Waits[Any]:
            if variable is None:
                variable = yield from self._find(name)
            return (yield from reader(self._run, variable))

        return self._read(waits(None if self._outside else self._contents.variables.get(name)))

    def _find(self, name: str) -> Waits[Variable]:
        """Look a variable up. From outside, wait until the body has set it or has ended."""
        while True:
            # These two are taken before the variables are looked at, so that nothing is missed.
            news = self._run.news
            body_ended = self._run.body.done.is_set
            if body_ended or not self._outside or self._contents.has_finished_setting(name):
                break
            yield news
        error = self._run.body.error
        # A body that failed may have been about to replace what it inherited.
        is_in_doubt = error and not self._contents.path
        variables = self._contents.own_variables if is_in_doubt else self._contents.variables
        if name not in variables:
            raise error or self._not_set(name)
        return variables[name]

    def _not_set(self, name: str) -> KeyError:
        return KeyError(f"{name!r} is not set. The variables are {list(self._contents.variables)}.")

    # The whole text

    def text(self) -> Any:
        """The whole text, with any roles as the model's chat template writes them."""
        return self._read_history(lambda history, template: text_after(history, 0, template))

    def messages(self) -> Any:
        """The roles that have ended, in OpenAI's format."""
        return self._read_history(lambda history, template: _ended_messages(history))

    def tokens(self, name: str | None = None) -> Any:
        """The text's token ids, or those of one variable's gen, and which of them were sampled.

        Only a gen with ``return_token_ids`` keeps any.
        """
        if name is not None:
            return self._read_variable(name, tokens_of_variable)
        return self._read_history(lambda history, template: tokens_of_history(history))

    def _read_history(self, reader: Callable[[History, Template | None], T]) -> Any:
        def waits(history: Snapshot) -> Waits[T]:
            if history is None:
                yield from self._run.body.outcome()
                history = self._contents.history
            refuse_to_wait_for_own_loop(history)
            template = yield from self._run.ready(history)
            return reader(history, template)

        return self._read(waits(self._snapshot()))

    # Streaming

    def text_iter(self, var_name: str | None = None) -> Iterator[str]:
        """The text, or a variable, in pieces: as they come, if the run has ``stream=True``."""
        for piece in self._iterate(self._pieces(var_name)):
            yield piece.text

    async def text_async_iter(
        self, var_name: str | None = None, return_meta_data: bool = False
    ) -> AsyncIterator[Any]:
        """`text_iter` for an event loop. Cancelling it, outside the body, stops the program."""
        async for text, meta in self._iterate_async(self._pieces(var_name)):
            yield (text, meta) if return_meta_data else text

    def value_iter(self, name: str) -> Iterator[Any]:
        """A typed variable as it grows, in plain dicts and lists. The last item is its `value`."""
        return self._iterate(self._values(name))

    def value_async_iter(self, name: str) -> AsyncIterator[Any]:
        """`value_iter` for an event loop."""
        return self._iterate_async(self._values(name))

    def _iterate(self, things_and_signals: Iterator[T | Signal]) -> Iterator[T]:
        for each in things_and_signals:
            if isinstance(each, Signal):
                self._run.wait(each)
            else:
                yield each

    async def _iterate_async(self, things_and_signals: Iterator[T | Signal]) -> AsyncIterator[T]:
        for each in things_and_signals:
            if not isinstance(each, Signal):
                yield each
                continue
            try:
                await each.wait_async()
            except asyncio.CancelledError:
                if self._outside:
                    self.cancel()
                raise

    def _values(self, name: str) -> Iterator[Any]:
        variable = yield from self._find(name)
        yield from growing_values(self._run, variable)

    def _pieces(self, name: str | None) -> Pieces:
        if name is None:
            yield from pieces_of_text(self._run, self._contents, follow_body=self._outside)
        else:
            variable = yield from self._find(name)
            yield from pieces_of_variable(self._run, variable)

    # Waiting, and the run as a whole

    def _read(self, waits: Waits[T]) -> Any:
        """Block until the value is known. A running async body gets something to await instead."""
        if not self._run.body.done.is_set:
            if self._place is Place.ASYNC_BODY:
                return Pending(waits)
            if self._place is Place.INLINE_ON_LOOP:
                raise TypeError(BLOCKING_READ)
        return self._run.read(waits)

    def _snapshot(self) -> Snapshot:
        return None if self._outside else self._contents.history

    def _wait_for(self, calls: list[Call]) -> Any:
        def waits() -> Waits[None]:
            for call in calls:
                yield from call.outcome()

        return self._read(waits())

    def sync(self) -> Any:
        """Wait for all that has been appended. It raises nothing: see `error`."""
        return self._read(self._errors(self._snapshot()))

    def error(self) -> Any:
        """Wait, and give the first error in this text, or None.

        For the state that `run` returned, it is the first in the whole run.
        """

        def waits(history: Snapshot) -> Waits[BaseException | None]:
            errors = yield from self._errors(history)
            return next(filter(None, errors), None)

        return self._read(waits(self._snapshot()))

    def _errors(self, history: Snapshot) -> Waits[list[BaseException | None]]:
        """Wait for a history's calls, or for the whole run, and give each one's error or None."""
        if history is not None:
            calls = history.latest_calls()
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
        return page(self._run, self._contents)

    def _repr_html_(self) -> str | None:
        """What a notebook shows, once the run has ended."""
        return embedded(self.html(), self._run) if self._run.ended.is_set else None

    # Saving

    def to_json(self) -> str:
        """The finished state as JSON, which `from_json` opens in this and every later release."""
        from .saving import to_json

        return to_json(self._finished())

    @staticmethod
    def from_json(text: str | bytes) -> "State":
        """A state to read, or to go on from with `Program.run_from`."""
        from .saving import from_json

        return from_json(text)

    def __reduce__(self) -> tuple[Any, ...]:
        from .saving import document_of, restore

        return restore, (document_of(self._finished()),)

    def __copy__(self) -> Self:
        return self._seen_from(self._place)

    def _finished(self) -> Self:
        """The state as its caller sees it, once the run has ended."""
        if not self._outside and not self._run.ended.is_set:
            raise RuntimeError("A state can be saved or continued only from outside its body")
        self._run.wait(self._run.ended)
        return self._seen_from(Place.OUTSIDE)

    def _check_whole(self) -> None:
        """Raise the error of a finished state whose text is not all there."""
        self._run.read(self._run.body.outcome())
        self._run.read(self._run.ready(self._contents.history))

    def __repr__(self) -> str:
        return f"<State of {self._run.name}, with the variables {list(self._contents.variables)}>"


def _ended_messages(history: History) -> list[Message]:
    """Copies, since the items share their calls with them."""
    transcript = Transcript().extended(history)
    return copy.deepcopy(with_image_parts(transcript.ended_messages, transcript.pictures))
