"""Hands jobs and commands to the core, and its news to those who wait for it."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple, Protocol

from msgspec import structs

from ..common.errors import EngineError, RequestError, StartupError
from ..common.messages import (
    Abort,
    Change,
    Command,
    Progress,
    Query,
    Release,
    Reply,
    Stats,
    Submit,
    with_files,
)
from ..common.outputs import FIRST_VERSION
from ..worker.start import Start
from .choice import Choice
from .core_process import CoreProcess, encode
from .mailbox import Mailbox, wake
from .weight_files import WeightFile, tower_tensors

# A restart may take so many seconds, plus so many times as long as the first start did.
RESTART_SECONDS = 120
RESTART_SLOWDOWN = 3
CLOSE_SECONDS = 10  # how long `close` waits for the receiving thread
ASLEEP = "The engine is asleep. Wake it first: wake(), or POST /wake_up."

# Takes whether a call succeeded, and returns its result. The receiving thread runs it before it
# reads on, so what it records holds for the very next message.
Settle = Callable[[bool], Any]


class Weights(NamedTuple):
    """The weights that the core has."""

    files: list[WeightFile]
    version: str = FIRST_VERSION
    updates: int = 0  # that led to them
    # The file of each of a vision tower's tensors. An update may leave those out of `files`.
    tower: Mapping[str, WeightFile] = {}

    @property
    def tower_files(self) -> list[WeightFile]:
        """The oldest first."""
        return list(dict.fromkeys(self.tower.values()))


class Observer(Protocol):
    """Measures requests. It is called in the receiving thread."""

    def on_admitted(self, queue_seconds: float) -> None: ...

    def on_token(self, choice: Choice) -> None:
        """Called before the choice has the token."""

    def on_finish(self, choice: Choice) -> None: ...


class CoreClient:
    """The frontend's link to its core, which outlasts a restart of the core's process.

    Any thread may send. One thread of its own receives, and fills the mailboxes.
    """

    def __init__(self, start: Start) -> None:
        self._start = start
        self._owner_pid = os.getpid()
        files = [WeightFile.at(path) for path in start.weights]
        self._is_trained = False  # whether any update has been sent
        self.asleep = False  # from when a sleep is sent, so that no job follows it

        self.process = CoreProcess()
        began = time.monotonic()
        self.ready = self.process.start(start)
        self._restart_seconds = RESTART_SECONDS + RESTART_SLOWDOWN * (time.monotonic() - began)
        self.weights = Weights(files, tower=tower_tensors({}, files, self.ready.sight))

        self.stats = Stats()
        self.failure: str | None = None  # why there is no core to send to
        self.closed = False
        self.restarts = 0
        self.observer: Observer | None = None

        # What the core has yet to answer. By the lock, nothing is added while `failure` is set.
        self._lock = threading.Lock()
        self._jobs: dict[int, tuple[Mailbox, Choice]] = {}
        self._calls: dict[int, tuple[Future[Any], Settle | None]] = {}
        self._call_ids = count()
        self._start_receiver()

    @property
    def open_jobs(self) -> int:
        return len(self._jobs)

    def submit(self, choices: list[Choice]) -> Mailbox:
        """Send the choices' jobs to the core, and return the mailbox that their outputs reach."""
        self.check_owner()
        files = {image.digest: image.file for choice in choices for image in choice.job.images}
        jobs = [with_files(choice.job, {}) for choice in choices]
        constraints = [choice.constraint for choice in choices if choice.constraint]
        grammars = {constraint.key: constraint.grammar for constraint in constraints}
        heavy = frozenset(constraint.key for constraint in constraints if constraint.heavy)
        message = encode(Submit(jobs, grammars, heavy, files))
        with self._lock:
            self.check_alive()
            if self.asleep:
                raise EngineError(ASLEEP)
            send = self.process.send  # An abort goes to this process, never to its replacement.
            mailbox = Mailbox(choices, abort_jobs=lambda ids: send(encode(Abort(ids))))
            for choice in choices:
                self._jobs[choice.job.id] = (mailbox, choice)
            send(message)
        return mailbox

    def release(self, leases: list[str]) -> None:
        """Let the core evict what these leases hold. A core that has failed holds nothing."""
        if not self.failure:
            self.process.send(encode(Release(leases)))

    def call(self, command: Command, argument: str = "", settle: Settle | None = None) -> Any:
        """Run a command in the core, and wait for its result."""
        self.check_owner()
        return self._ask(Query(next(self._call_ids), command, argument), settle).result()

    def update_weights(self, weights: Weights, folder: str) -> Future[Any]:
        """Start a change. Like `sleep` and `wake`, it must not overlap another."""

        def adopt(succeeded: bool) -> str:
            if succeeded:
                self.weights = weights
            return weights.version

        self._is_trained = True
        paths = [file.path for file in weights.files]
        return self._ask(Change(next(self._call_ids), "update_weights", paths, folder), adopt)

    def sleep(self) -> Future[Any]:
        def settle(succeeded: bool) -> None:
            self.asleep = succeeded

        with self._lock:
            self.check_alive()
            self.asleep = True
        return self._ask(Change(next(self._call_ids), "sleep"), settle)

    def wake(self) -> Future[Any]:
        def settle(succeeded: bool) -> None:
            self.asleep = not succeeded

        return self._ask(Change(next(self._call_ids), "wake"), settle)

    def _ask(self, call: Query | Change, settle: Settle | None = None) -> Future[Any]:
        message = encode(call)
        future = Future[Any]()
        with self._lock:
            self.check_alive()
            self._calls[call.id] = (future, settle)
            self.process.send(message)
        return future

    def check_alive(self) -> None:
        if self.failure:
            raise EngineError(self.failure)

    def restart_with(self, **changes: Any) -> None:
        """Change the `Start` that a later core will get, to match what this one has been told."""
        with self._lock:
            self._start = structs.replace(self._start, **changes)

    def restart(self) -> None:
        """Replace a core that has failed. Until that succeeds, callers are given the failure."""
        self._receiver.join()
        # Ask for the same pool, since requests are validated against its size.
        limits = self.ready.limits
        config = replace(
            self._start.config,
            kv_tokens=limits.kv_tokens,
            window_tokens=limits.window_tokens or None,
            state_slots=limits.state_slots or None,
            max_running=limits.max_running,
            step_tokens=limits.step_tokens,
        )
        start = structs.replace(
            self._start,
            config=config,
            weights=[file.path for file in self.weights.files],
            tower_weights=[file.path for file in self.weights.tower_files],
            is_updated=self.weights.updates > 0,
        )

        self._check_files()
        self.process = CoreProcess()
        if self.closed:  # `close` may have killed only the one before.
            self.process.kill()
        self.process.start(start, seconds=self._restart_seconds)
        try:
            self._check_files()
        except StartupError:
            self.process.close()
            raise
        with self._lock:
            if self.closed:
                raise StartupError(self.failure)
            self.failure = None
            self.asleep = False
            self.restarts += 1
            self._start_receiver()

    def _check_files(self) -> None:
        """A new core must have the very weights that their version stands for."""
        if not self._is_trained:
            return
        for file in self.weights.files + self.weights.tower_files:
            if file.has_changed:
                version = self.weights.version
                raise StartupError(f"{file.path} no longer holds the weights of version {version}")

    def close(self, cause: str = "The engine is closed") -> None:
        """End the core for good. Whoever waits for it is given ``cause``, or an earlier failure."""
        if os.getpid() != self._owner_pid:  # A forked child must leave its parent's core alone.
            return
        self.closed = True
        if not self.failure:
            self.failure = cause
        self.process.kill()
        self.weights = self.weights._replace(files=[], tower={})  # That deletes temporary ones.
        # The garbage collector may call this in one of the threads that would be waited for.
        if threading.current_thread() not in (self._receiver, self.process.sender):
            self._receiver.join(CLOSE_SECONDS)

    def check_owner(self) -> None:
        if os.getpid() != self._owner_pid:
            raise EngineError(
                "An engine cannot be used in a forked process. Start one there, or use threads."
            )

    def _start_receiver(self) -> None:
        self._receiver = threading.Thread(
            target=self._receive_loop, name="radixlm-receive", daemon=True
        )
        self._receiver.start()

    def _receive_loop(self) -> None:
        """Pass on the core's messages until it ends, and then fail all that is still open."""
        cause = "The thread that hears from the core process failed"
        try:
            while True:
                message = self.process.receive(expected=bool(self._jobs or self._calls))
                if isinstance(message, Progress):
                    self._deliver(message)
                elif isinstance(message, Reply):
                    self._answer_call(message)
        except EngineError as error:
            cause = str(error)
        finally:
            self._fail_all(cause)
            self.process.close()

    def _deliver(self, progress: Progress) -> None:
        """Put a step's updates in their mailboxes, and then wake all the readers at once."""
        self.stats = progress.stats
        version = self.weights.version
        observer = self.observer
        if observer:
            for seconds in progress.queue_seconds:
                observer.on_admitted(seconds)
        waiters = []
        for update in progress.updates:
            mailbox, choice = self._jobs[update.id]
            choice.weight_version = version
            if update.finish:
                del self._jobs[update.id]
            if observer and update.token is not None:
                observer.on_token(choice)
            if waiter := mailbox.put(choice, update):
                waiters.append(waiter)
            if observer and update.finish:
                observer.on_finish(choice)
        wake(waiters)

    def _answer_call(self, reply: Reply) -> None:
        future, settle = self._calls.pop(reply.id)
        value = settle(not reply.error) if settle else reply.value
        if reply.error:
            future.set_exception(RequestError(reply.error))
        else:
            future.set_result(value)

    def _fail_all(self, cause: str) -> None:
        """Give every open job and call the first failure, which may be an earlier one."""
        with self._lock:
            if not self.failure:
                self.failure = cause
        for mailbox in {mailbox for mailbox, _ in self._jobs.values()}:
            mailbox.fail(self.failure)
        for future, _ in self._calls.values():
            future.set_exception(EngineError(self.failure))
        self._jobs = {}
        self._calls = {}
        self.stats = Stats()
