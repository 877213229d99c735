"""One run of a program.

Each call is a task on the backend's event loop, which sends its request when the calls before it
have ended. The body, in a thread or on a loop, only adds calls and waits for them.
"""

import asyncio
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from .backends.loop import CLOSED
from .errors import BackendError, Cancelled
from .ir import Call, Item, Json, Result, Role
from .options import Options
from .primitives import ROUTING
from .requests import derive_seed, make_input, request
from .transcript import Template
from .waiting import Signal, Waits, Work, awaiting, blocking

T = TypeVar("T")

# The run whose body is executing, if any.
enclosing_run: ContextVar["Run | None"] = ContextVar("enclosing_run", default=None)


class Run:
    """What a program's state and all its forks share: the calls, the body's outcome, the lease."""

    def __init__(self, name: str, options: Options, batch_index: int = 0) -> None:
        self.name = name
        self.options = options
        self.began = time.perf_counter()
        self._batch_index = batch_index
        self._id = secrets.token_hex(16)
        self._lease = ""  # The id, once a request has carried it as a lease.
        self._loop = options.backend._loop
        self._lock = threading.RLock()

        # Its work
        self.body: Work[Any] = Work()
        self.calls: list[Call] = []
        self.template: Work[Template] | None = None
        self._unfinished = 1  # how many of those three kinds have not ended; at first, the body
        self.ended = Signal()  # set when none is left
        self.news = Signal()  # when streaming: set the next time that a state grows

        # Stopping it
        self.failure: BaseException | None = None  # why it was stopped
        self.interrupt: BaseException | None = None  # Ctrl-C or the like, for `run` alone to raise
        self._tasks: set[asyncio.Future[Any]] = set()
        self._timer: asyncio.TimerHandle | None = None

        # The programs that its body runs
        self._nested: set[Run] = set()
        self._nested_numbers = itertools.count()

    @property
    def default_n(self) -> int:
        """How many texts a gen writes, unless it has an ``n`` of its own."""
        return int(self.options.sampling.get("n", 1))

    # The body

    def begin_body(self) -> None:
        """Start the run's clock, and its timeout."""
        self.began = time.perf_counter()
        if self.options.timeout:
            self._loop.soon(self._start_timer, self.options.timeout)

    def _start_timer(self, seconds: float) -> None:
        error = TimeoutError(f"The program {self.name} took more than {seconds} s")
        self._timer = self._loop.loop.call_later(seconds, self.cancel, error)

    def check_live(self) -> None:
        """Raise unless the body may still append."""
        if self.failure:
            raise self.failure
        if self.body.done.is_set:
            raise RuntimeError("The program has ended, so its state can only be read")

    def announce(self) -> None:
        """Wake whoever streams the run: a state has grown, or the body has ended."""
        if self.options.stream:
            with self._lock:
                news = self.news
                self.news = Signal()
            news.set()

    def end_body(self, result: Any = None, error: BaseException | None = None) -> None:
        if error:
            self.cancel(error)
        self.body.result = result
        self.body.error = self.failure
        self.body.done.set()
        self.announce()
        self._finish_one()

    # Calls

    def add(self, call: Call) -> None:
        """Start a call. Its request goes out when the calls before it have ended."""
        if self.options.stream:
            call.news = Signal()
        self._start(call, partial(self._execute, call))
        self.calls.append(call)

    def need_template(self) -> None:
        """Start to fetch the chat template, once.

        That is done as soon as there is a role: the text may be read after the backend has closed.
        """
        with self._lock:
            if self.template is None:
                template = Work[Template]()
                variables = self.options.chat_template_kwargs
                self._start(template, partial(self.options.backend._template, variables))
                self.template = template

    def _start(self, work: Work[T], make_coroutine: Callable[[], Coroutine[Any, Any, T]]) -> None:
        """Run a coroutine on the backend's loop, and end ``work`` with its outcome."""

        def launch() -> None:
            task = asyncio.create_task(make_coroutine())
            self.watch(task)
            task.add_done_callback(settle)

        def settle(task: asyncio.Task[T]) -> None:
            if task.cancelled():
                work.error = self.failure or BackendError(CLOSED)
            else:
                work.error = task.exception()
            if work.error is None:
                work.result = task.result()
            work.done.set()
            if work.news is not work.done:
                work.news.set()
            self._finish_one()

        with self._lock:
            self._loop.soon(launch)
            self._unfinished += 1

    async def _execute(self, call: Call) -> Result:
        template = await awaiting(self.ready(call.before))
        # Take a lease only while the body runs: nothing else can keep the next request waiting.
        if not self.body.done.is_set:
            self._lease = self._id
        source = make_input(call, template, program=self._id, lease=self._lease)
        on_text = partial(_add_streamed_text, call) if self.options.stream else None
        call.began = time.perf_counter()
        try:
            return await request(call, source, self.options, self._batch_index, on_text)
        finally:
            call.ended = time.perf_counter()

    # Waiting

    def ready(self, items: Sequence[Item]) -> Waits[Template | None]:
        """Wait for the calls among the items. Gives the chat template if they need one."""
        has_roles = False
        for item in items:
            if isinstance(item, Call):
                yield from item.outcome()
            elif isinstance(item, Role):
                has_roles = True
        if has_roles and self.template:
            return (yield from self.template.outcome())
        return None

    def read(self, waits: Waits[T]) -> T:
        """Block this thread until the value is known."""
        return blocking(waits, self.wait)

    def wait(self, needed: Signal) -> None:
        """Block this thread until the signal is set. Ctrl-C meanwhile stops the run."""
        if not needed.is_set:
            self._loop.refuse_to_block("In an async program, use run_async().")
        try:
            needed.wait()
        except BaseException as interrupt:
            self.cancel(interrupt)
            raise

    # Nested programs

    def inherited_options(self) -> Json:
        """The options of the next program that this one runs, unless that is given its own."""
        options = self.options
        inherited = {name: options.sampling.get(name) for name in ROUTING}
        inherited["backend"] = options.backend
        inherited["chat_template_kwargs"] = options.chat_template_kwargs
        if options.seed is not None:
            number = next(self._nested_numbers)
            inherited["seed"] = derive_seed(options.seed, self._batch_index, number)
        return inherited

    def adopt(self, nested: "Run") -> None:
        """Have a program that this one runs be stopped with it."""
        if self.failure:
            raise self.failure
        self._nested.add(nested)
        nested.ended.then(lambda: self._nested.discard(nested))

    # Stopping and ending

    def watch(self, task: asyncio.Future[Any]) -> None:
        """Let `cancel` reach a task, on any loop."""
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self.failure:
            task.cancel()

    def cancel(self, cause: BaseException) -> None:
        """Stop the run's tasks and nested programs. Reads of what is not ready raise ``cause``."""
        if not isinstance(cause, Exception):
            # Raised from a later read, Ctrl-C would be mistaken for a new one.
            self.interrupt = cause
            cause = Cancelled(f"The program {self.name} was stopped by {type(cause).__name__}")
        with self._lock:
            if self.failure or not self._unfinished:
                return
            self.failure = cause
        for nested in list(self._nested):
            nested.cancel(cause)
        with suppress(BackendError):  # A closed backend has cancelled them.
            self._loop.soon(self._cancel_tasks)

    def _cancel_tasks(self) -> None:
        for task in list(self._tasks):
            task.get_loop().call_soon_threadsafe(task.cancel)

    def _finish_one(self) -> None:
        """Count one piece of work as ended. The last one ends the run."""
        with self._lock:
            self._unfinished -= 1
            if self._unfinished:
                return
        # Drop the checkpoints: a batch keeps its states, and each of these is as long as a prompt.
        for call in self.calls:
            if not call.error:
                call.result.checkpoint = None
        if self._loop.is_current():
            self._end_timer_and_lease()
        elif self._lease or self.options.timeout:
            with suppress(BackendError):
                self._loop.soon(self._end_timer_and_lease)
        self.ended.set()

    def _end_timer_and_lease(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._lease:
            self.options.backend._release(self._lease)


def _add_streamed_text(call: Call, text: str, meta: Json) -> None:
    """Keep what a call has just written, and wake its readers."""
    call.meta = meta
    if text:
        call.chunks.append(text)
        news = call.news
        call.news = Signal()
        news.set()
