"""One run of a program. Each call is a task on the backend's event loop, which starts when those before it end."""

import asyncio
import secrets
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any, TypeVar

from .backends.base import ROUTING
from .backends.loop import CLOSED
from .errors import BackendError, Cancelled
from .ir import Call, Item, Json, Role
from .options import Options
from .requests import derive_seed, make_prompt, request
from .transcript import Template
from .waiting import Signal, Steps, Work, awaiting, blocking

T = TypeVar("T")

enclosing_run: ContextVar["Run | None"] = ContextVar("enclosing_run", default=None)


class Run:
    def __init__(self, name: str, options: Options, index: int = 0) -> None:
        self.name, self.options, self._index = name, options, index
        self.began = time.perf_counter()
        self.calls: list[Call] = []
        self.body: Work[Any] = Work()
        self.ended = Signal()  # the body and every call
        self.news = Signal()  # when streaming: the next time that a state grows
        self.failure: BaseException | None = None  # why it was stopped
        self.interrupt: BaseException | None = None  # Ctrl-C or the like, for `run` alone to raise
        self._nested: set[Run] = set()
        self._nestings = count()
        self._loop, self._lock = options.backend._loop, threading.RLock()
        self._open, self._id, self._lease = 1, secrets.token_hex(16), ""
        self.template: Work[Template] | None = None
        self._tasks: set[asyncio.Future[Any]] = set()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def choices(self) -> int:
        return int(self.options.sampling.get("n", 1))

    def begin(self) -> None:
        self.began = time.perf_counter()
        if timeout := self.options.timeout:
            error = TimeoutError(f"The program {self.name} took more than {timeout} s")
            self._loop.soon(lambda: setattr(self, "_timer", self._loop.loop.call_later(timeout, self.cancel, error)))

    def inherited_options(self) -> Json:
        """The options of the next program that this one runs, unless that is given its own."""
        options = self.options
        seed = None if options.seed is None else derive_seed(options.seed, self._index, next(self._nestings))
        routing = {name: options.sampling.get(name) for name in ROUTING}
        return routing | {
            "backend": options.backend,
            "seed": seed,
            "chat_template_kwargs": options.chat_template_kwargs,
        }

    def adopt(self, nested: "Run") -> None:
        """A program that this one runs is stopped with it."""
        if self.failure:
            raise self.failure
        self._nested.add(nested)
        nested.ended.then(lambda: self._nested.discard(nested))

    def check_live(self) -> None:
        if self.failure:
            raise self.failure
        if self.body.done.is_set:
            raise RuntimeError("The program has ended, so its state can only be read")

    def add(self, call: Call) -> None:
        if self.options.stream:
            call.news = Signal()
        self._start(call, partial(self._execute, call))
        self.calls.append(call)

    def need_template(self) -> None:
        """Fetched as soon as there is a role: the text may be read after the backend has closed."""
        with self._lock:
            if self.template is None:
                self._start(
                    work := Work[Template](), partial(self.options.backend._template, self.options.chat_template_kwargs)
                )
                self.template = work

    def ready(self, items: Sequence[Item]) -> Steps[Template | None]:
        """Wait for the calls among the items. Gives the chat template if they need one."""
        has_roles = False
        for item in items:
            if isinstance(item, Call):
                yield from item.outcome()
            has_roles = has_roles or isinstance(item, Role)
        return (yield from self.template.outcome()) if has_roles and self.template else None

    def announce(self) -> None:
        if self.options.stream:
            with self._lock:
                old, self.news = self.news, Signal()
            old.set()

    def end_body(self, result: Any, error: BaseException | None) -> None:
        if error:
            self.cancel(error)
        self.body.result, self.body.error = result, self.failure
        self.body.done.set()
        self.announce()
        self._close_one()

    def cancel(self, cause: BaseException) -> None:
        if not isinstance(cause, Exception):  # Raised from a later read, Ctrl-C would be mistaken for a new one.
            self.interrupt, cause = cause, Cancelled(f"The program {self.name} was stopped by {type(cause).__name__}")
        with self._lock:
            if self.failure or not self._open:
                return
            self.failure = cause
        for run in list(self._nested):
            run.cancel(cause)
        with suppress(BackendError):  # A closed backend has cancelled them.
            self._loop.soon(lambda: [task.get_loop().call_soon_threadsafe(task.cancel) for task in list(self._tasks)])

    def watch(self, task: asyncio.Future[Any]) -> None:
        """Let `cancel` reach a task, on any loop."""
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self.failure:
            task.cancel()

    def read(self, steps: Steps[T]) -> T:
        return blocking(steps, self.wait)

    def wait(self, needed: Signal) -> None:
        if not needed.is_set:
            self._loop.refuse_to_block("In an async program, use run_async().")
        try:
            needed.wait()
        except BaseException as interrupt:
            self.cancel(interrupt)
            raise

    def _start(self, work: Work[T], make: Callable[[], Coroutine[Any, Any, T]]) -> None:
        def launch() -> None:
            self.watch(task := asyncio.create_task(make()))
            task.add_done_callback(settle)

        def settle(task: asyncio.Task[T]) -> None:
            work.error = (self.failure or BackendError(CLOSED)) if task.cancelled() else task.exception()
            if work.error is None:
                work.result = task.result()
            work.done.set()
            if work.news is not work.done:
                work.news.set()
            self._close_one()

        with self._lock:
            self._loop.soon(launch)
            self._open += 1

    async def _execute(self, call: Call) -> Any:
        template = await awaiting(self.ready(call.before))
        # Only a body that is still running can keep the next request waiting.
        if not self.body.done.is_set:
            self._lease = self._id
        prompt, call.began = make_prompt(call, template, self._id, self._lease), time.perf_counter()
        try:
            on_text = partial(_stream, call) if self.options.stream else None
            return await request(call, prompt, self.options, self._index, on_text)
        finally:
            call.ended = time.perf_counter()

    def _close_one(self) -> None:
        with self._lock:
            self._open -= 1
            if self._open:
                return
        for call in self.calls:
            if not call.error:
                call.result.checkpoint = None  # A batch keeps its states, and these are each as long as a prompt.
        if threading.current_thread() is self._loop.thread:
            self._tidy()
        elif self._lease or self.options.timeout:
            with suppress(BackendError):
                self._loop.soon(self._tidy)
        self.ended.set()

    def _tidy(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._lease:
            self.options.backend._release(self._lease)


def _stream(call: Call, text: str, meta: Json) -> None:
    call.meta = meta
    if text:
        call.chunks.append(text)
        old, call.news = call.news, Signal()
        old.set()
