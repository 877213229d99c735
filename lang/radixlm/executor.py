"""One run of a program.

Each call is a task on the backend's event loop, which sends its request when the calls before it
have ended. The body, in a thread or on a loop, only adds calls and waits for them.
"""

import asyncio
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from .backends.base import CallInput
from .backends.loop import CLOSED
from .carry import Carry
from .errors import BackendError, Cancelled
from .history import History
from .ir import Call, Gen, Json, Result
from .options import Options
from .primitives import ROUTING
from .requests import derive_seed, make_input, request
from .text.template import Template
from .tool_loop import ToolLoop
from .tools import ToolCall
from .waiting import Signal, Waits, Work, awaiting, blocking

if TYPE_CHECKING:
    from .contents import Contents

T = TypeVar("T")

# The run whose body is executing, if any.
enclosing_run: ContextVar["Run | None"] = ContextVar("enclosing_run", default=None)


class ToolRun(NamedTuple):
    """A tool that was run, and the reply that called it."""

    tool_call: ToolCall
    reply: Call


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
        self.callers_loop: asyncio.AbstractEventLoop | None = None  # under `run_async`

        # Its work
        self.body: Work[Any] = Work()
        self.calls: list[Call] = []
        self.template: Work[Template] | None = None
        self._unfinished = 1  # how many of those three kinds have not ended; at first, the body
        self.ended = Signal()  # set when none is left
        self.tool_runs: list[ToolRun] = []  # for view.py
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

    def appended(self, contents: "Contents") -> None:
        """The body has appended to this state."""
        self.announce()

    def end_body(self, result: Any = None, error: BaseException | None = None) -> None:
        if error:
            self.cancel(error)
        self.body.result = result
        self.body.error = self.failure
        self.body.done.set()
        self.announce()
        self._finish_one()

    # Calls

    def add(self, call: Call, carry: Carry) -> Carry:
        """Start a call. Its request goes out when the calls before it have ended.

        It takes the carry of the previous call, and gives the one that this call will fill in.
        """
        if self.options.stream:
            call.news = Signal()
        own_carry = Carry()
        execute = self._run_tool_loop if call.is_loop else self._execute
        self._start(call, partial(execute, call, carry, own_carry))
        self.calls.append(call)
        return own_carry

    def tool_calls(self, reply: Call) -> list[ToolCall]:
        """The calls in a reply that has ended. The run keeps the time of those that are run."""
        listed = (reply.result.fields or {}).get("tool_calls", ())
        if not listed or not isinstance(reply.op, Gen):
            return []
        finish_reason = reply.result.meta["finish_reason"]
        if finish_reason["type"] != "stop" or isinstance(finish_reason.get("matched"), str):
            raise ValueError(
                f"The tool calls of {reply.op.name!r} were cut short ({finish_reason}). "
                "Raise max_tokens, or give no stop string."
            )

        def on_start(tool_call: ToolCall) -> None:
            self.tool_runs.append(ToolRun(tool_call, reply))

        return [ToolCall(fields, reply.op.tools or (), on_start) for fields in listed]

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

    async def _execute(self, call: Call, carry: Carry, own_carry: Carry) -> Result:
        template = await awaiting(self.ready(call.before))
        # Take a lease only where the body or a tool can keep the next request waiting.
        if not self.body.done.is_set or call.step is not None:
            self._lease = self._id
        source = self._input(call, carry, template)
        on_text = partial(_add_streamed_text, call) if self.options.stream else None
        call.began = time.perf_counter()
        try:
            result = await request(call, source, self.options, self._batch_index, on_text)
        finally:
            call.ended = time.perf_counter()

        own_carry.length = len(call.before)
        own_carry.transcript = source.transcript
        own_carry.rendering = source.rendering
        own_carry.checkpoint = result.checkpoint or source.checkpoint
        result.checkpoint = None
        return result

    def _input(self, call: Call, carry: Carry, template: Template | None) -> CallInput:
        return make_input(call, carry, template, program=self._id, lease=self._lease)

    async def _run_tool_loop(self, call: Call, carry: Carry, own_carry: Carry) -> Result:
        loop = ToolLoop(self, call, carry)
        result = await loop.answer()
        # In the state's own history, all of the loop's steps are one item.
        own_carry.length = len(call.before) + 1
        own_carry.transcript = loop.carry.transcript.extended(call.steps[-1:])
        own_carry.rendering = loop.carry.rendering
        own_carry.checkpoint = loop.carry.checkpoint
        return result

    # Waiting

    def ready(self, history: History) -> Waits[Template | None]:
        """Wait for a history's calls. Gives the chat template if it needs one."""
        for call in history.latest_calls():
            yield from call.outcome()
        return (yield from self.chat_template()) if history.has_roles else None

    def chat_template(self) -> Waits[Template | None]:
        return (yield from self.template.outcome()) if self.template else None

    def read(self, waits: Waits[T]) -> T:
        """Block this thread until the value is known."""
        return blocking(waits, self.wait)

    def await_on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the backend's loop as a part of this run, and block until it ends."""
        work = Work[T]()
        self._start(work, lambda: coroutine)
        return self.read(work.outcome())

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

    def lasting_options(self) -> Json:
        """The options that hold for a run that continues this one, unless that is given its own."""
        options = self.options
        lasting = {name: options.sampling.get(name) for name in ROUTING}
        lasting["backend"] = options.backend
        lasting["chat_template_kwargs"] = options.chat_template_kwargs
        return lasting

    def inherited_options(self) -> Json:
        """The same for the next program that this one runs, which also gets a seed."""
        inherited = self.lasting_options()
        if self.options.seed is not None:
            number = next(self._nested_numbers)
            inherited["seed"] = derive_seed(self.options.seed, self._batch_index, number)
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
        call.announce()
