"""Programs, and the ways to run them."""

import asyncio
import copy
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import update_wrapper
from inspect import BoundArguments
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from .body import Body, Launch
from .bulk.batch import BATCH_THREADS, Batch, Resume
from .bulk.fingerprint import Job
from .executor import Run, enclosing_run
from .inline import Inline
from .ir import Json
from .options import OPTION_NAMES, Options, read_options
from .parameters import Parameters
from .primitives import without_none
from .state import State

if TYPE_CHECKING:
    from .compiling.compiler import CompiledProgram


class Program:
    """A function whose first parameter is a `State`.

    docs/language.md lists the options that its methods take.
    """

    def __init__(self, body: Callable[..., Any]) -> None:
        self._body = Body(body)
        self._parameters = Parameters(self._body.name, self._body.signature)
        update_wrapper(self, body, updated=())

    def bind(self, **arguments: Any) -> Self:
        """A program with these arguments fixed."""
        program = copy.copy(self)
        program._parameters = self._parameters.fix(arguments)
        return program

    def inline(self, /, *args: Any, **kwargs: Any) -> Inline:
        """An expression that runs the body in the state that it is appended to."""
        return Inline(self._body, self._parameters.bind(args, kwargs))

    def compile(self, **arguments: Any) -> "CompiledProgram":
        """A program that gives the same results, and sends its requests ahead where it can.

        Arguments given here are fixed, as by `bind`.
        """
        from .compiling.compiler import CompiledProgram

        return CompiledProgram(self.bind(**arguments))

    def run(self, /, *args: Any, **kwargs: Any) -> State:
        """Run the body, and give its state.

        It returns once the body and all its requests have ended; with ``stream=True``, at once.
        """
        return self._run(self._prepare(args, kwargs))

    __call__ = run

    def run_from(self, state: State, /, *args: Any, **kwargs: Any) -> State:
        """`run`, on a copy of a finished state's text and variables."""
        return self._run(self._prepare(args, kwargs, _checked_state(state)._finished()))

    def _run(self, launch: Launch) -> State:
        state, start = launch
        run = state._run
        if self._body.is_async:
            run.options.backend._loop.soon(start)
        elif run.options.stream:
            _start_in_thread(start)
        else:
            start()
        if not run.options.stream:
            run.wait(run.ended)
            _raise_failure(run)
        return state

    async def run_async(self, /, *args: Any, **kwargs: Any) -> State:
        """`run` for an event loop, on which an async body then runs.

        Cancelling it stops the program.
        """
        return await self._run_async(self._prepare(args, kwargs))

    async def run_from_async(self, state: State, /, *args: Any, **kwargs: Any) -> State:
        """`run_from` for an event loop."""
        if _checked_state(state)._outside:
            await state._run.ended.wait_async()
        return await self._run_async(self._prepare(args, kwargs, state._finished()))

    async def _run_async(self, launch: Launch) -> State:
        state, start = launch
        run = state._run
        run.callers_loop = asyncio.get_running_loop()
        if self._body.is_async:
            start()
        else:
            _start_in_thread(start)
        if not run.options.stream:
            try:
                await run.ended.wait_async()
            except asyncio.CancelledError:
                state.cancel()
                raise
            _raise_failure(run)
        return state

    def run_batch(
        self,
        batch_kwargs: Iterable[Mapping[str, Any] | Sequence[Any]],
        *,
        num_threads: int | str = "auto",
        progress_bar: bool = False,
        generator_style: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
        allow_changes: bool = False,
        **options: Any,
    ) -> Any:
        """Run the body on each set of arguments, and give their states in order.

        One that fails keeps its error, and the rest go on. Each state is written to the file
        ``checkpoint`` as it ends, and an item whose state is there already is not run.
        """
        if options.get("stream"):
            raise TypeError(
                "A batch cannot stream. With generator_style=True it gives each state as that ends."
            )
        threads = BATCH_THREADS if num_threads == "auto" else num_threads
        if not isinstance(threads, int) or threads < 1:
            raise ValueError(
                f'num_threads must be "auto" or a positive integer, not {num_threads!r}'
            )
        if not isinstance(checkpoint, str | os.PathLike | None):
            raise TypeError(f"checkpoint must be a file's path, not {checkpoint!r:.100}")
        if allow_changes and checkpoint is None:
            raise TypeError("allow_changes needs a checkpoint")

        total = len(batch_kwargs) if isinstance(batch_kwargs, Sized) else None
        items: Iterable[BoundArguments] = (
            self._bind_batch_item(index, item) for index, item in enumerate(batch_kwargs)
        )
        if checkpoint is None:
            items = list(items)  # So a bad item is refused before any has run.
            total = len(items)

        run_options = _run_options(options)
        resume = None
        if checkpoint is not None:
            job = Job(self._body.function, self._parameters, run_options)
            resume = Resume(Path(checkpoint), job, allow_changes)
        batch = Batch(
            self._body,
            items,
            run_options,
            total=total,
            threads=threads,
            progress_bar=progress_bar,
            resume=resume,
        )
        return batch.states() if generator_style else batch.as_list()

    def _bind_batch_item(self, index: int, item: object) -> BoundArguments:
        try:
            if isinstance(item, Mapping):
                return self._parameters.bind(args=(), kwargs=item)
            if isinstance(item, Sized) and not isinstance(item, str):
                return self._parameters.bind(args=cast(Sequence[Any], item), kwargs={})
            raise TypeError(
                f"it must be a dict or a list of arguments, not a {type(item).__name__}"
            )
        except TypeError as error:
            raise TypeError(f"Item {index} of the batch: {error}") from None

    def _prepare(self, args: Sequence[Any], kwargs: Json, earlier: State | None = None) -> Launch:
        """Take the options out of the keywords, and make a run of the rest.

        A keyword that the body names is the body's, even if it is an option's name too.
        """
        not_the_bodys = kwargs.keys() - self._body.signature.parameters.keys()
        options = {name: kwargs.pop(name) for name in OPTION_NAMES & not_the_bodys}
        arguments = self._parameters.bind(args, kwargs)
        if earlier is None:
            return self._body.prepare(arguments, _run_options(options))
        earlier._check_whole()
        run_options = _run_options(options, earlier._run)
        return self._body.prepare(arguments, run_options, earlier=earlier._contents)


def function(func: Callable[..., Any] | None = None, num_api_spec_tokens: int | None = None) -> Any:
    """Make a program of a function, as ``@function`` or ``@function()``.

    SGLang's ``num_api_spec_tokens`` is taken, and changes nothing.
    """
    return Program if func is None else Program(func)


def _checked_state(state: object) -> State:
    if not isinstance(state, State):
        raise TypeError(f"The first argument is the state to go on from, not {state!r:.100}")
    return state


def _run_options(given: Json, earlier: Run | None = None) -> Options:
    """The given options, over those of a run that this one continues or is run by."""
    enclosing = enclosing_run.get()
    inherited = enclosing.inherited_options() if enclosing else {}
    if earlier:
        inherited |= without_none(earlier.lasting_options())
    has_other_backend = given.get("backend") not in (None, inherited.get("backend"))
    if has_other_backend:
        inherited.pop("chat_template_kwargs", None)
    return read_options(inherited | without_none(given))


def _start_in_thread(start: Callable[[], None]) -> None:
    threading.Thread(target=start, name="radixlm-body", daemon=True).start()


def _raise_failure(run: Run) -> None:
    if run.interrupt:
        raise run.interrupt
    if run.failure:
        raise run.failure
