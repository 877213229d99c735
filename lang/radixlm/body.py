"""Starts a program's body on a new state, and tells the run how the body ended."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple

from .contents import Contents
from .errors import BackendError
from .executor import Run, enclosing_run
from .inline import Place
from .options import Options
from .parameters import signature_of
from .state import State


class Launch(NamedTuple):
    """A run whose body has not begun."""

    state: State  # the caller's view
    # Runs a plain body to its end. For an async body, it makes a task on the running loop.
    start: Callable[[], None]


class Body:
    """The function that a program was made from."""

    run_type = Run

    def __init__(self, function: Callable[..., Any]) -> None:
        yields = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        if not callable(function) or yields:
            raise TypeError(
                f"A program must be a def or an async def, without yield, not {function!r}"
            )
        self.function = function
        self.name: str = getattr(function, "__name__", "program")
        self.is_async = inspect.iscoroutinefunction(function)
        self.place = Place.ASYNC_BODY if self.is_async else Place.PLAIN_BODY
        if not signature_of(function).parameters:
            raise TypeError(f"{self.name} needs a first parameter, for the state")
        self.signature = signature_of(partial(function, None))  # after the state

    def prepare(
        self,
        arguments: inspect.BoundArguments,
        options: Options,
        batch_index: int | None = None,
        earlier: Contents | None = None,
    ) -> Launch:
        """Make a run and its state, which goes on from ``earlier`` if that is given.

        The caller chooses where the body then starts.
        """
        run = self.run_type(self.name, options, batch_index or 0)
        contents = earlier.continued() if earlier else Contents()
        state = State(run, contents, self.place)
        # A batch keeps many states, and each carry is as long as a prompt.
        run.ended.then(contents.drop_ids if batch_index is None else contents.drop_carry)
        if enclosing := enclosing_run.get():
            enclosing.adopt(run)
        # The body sees the caller's context variables, with its own run as the enclosing one.
        context = copy_context()
        context.run(enclosing_run.set, run)
        start = partial(context.run, self._start, state, arguments)
        return Launch(state._seen_from(Place.OUTSIDE), start)

    def prefix_key(self, arguments: inspect.BoundArguments) -> tuple[str, ...]:
        """What sorts runs by their first prompt. It is empty where that is not known."""
        return ()

    def _start(self, state: State, arguments: inspect.BoundArguments) -> None:
        run = state._run
        try:
            run.check_live()
            run.begin_body()
            if state._contents.history.has_roles:
                run.need_template()
            result = self.function(state, *arguments.args, **arguments.kwargs)
        except BaseException as error:  # Ctrl-C too. Whoever waits for the run raises it.
            run.end_body(error=error)
            return
        if self.is_async:
            task = asyncio.create_task(_without_exit(result, run))
            run.watch(task)
            task.add_done_callback(partial(_end_async_body, run))
        else:
            run.end_body(result)


async def _without_exit(coroutine: Awaitable[Any], run: Run) -> Any:
    """Await a body, and let SystemExit or Ctrl-C in it stop only its own run.

    Out of a task, these two would end the loop that other programs share.
    """
    try:
        return await coroutine
    except (SystemExit, KeyboardInterrupt) as error:
        run.cancel(error)


def _end_async_body(run: Run, task: asyncio.Task[Any]) -> None:
    if task.cancelled():
        run.end_body(error=run.failure or BackendError("The program's loop was closed"))
    elif error := task.exception():
        run.end_body(error=error)
    else:
        run.end_body(task.result())
