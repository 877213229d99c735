"""Hands requests to the core, and its news to those who wait for it."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from itertools import count
from typing import Any

from msgspec import structs

from ..common.errors import EngineError, RequestError, StartupError
from ..common.messages import Abort, Command, Progress, Query, Release, Reply, Stats, Submit
from ..worker.start import Start
from .choice import Choice
from .core_process import CoreProcess, encode
from .mailbox import Mailbox, wake

RESTART_SECONDS = 120  # A restart may take this, and three times as long as the first start did.


class CoreClient:
    def __init__(self, start: Start) -> None:
        self._start, self._owner_pid = start, os.getpid()
        self.process, began = CoreProcess(), time.monotonic()
        self.ready = self.process.start(start)
        self._restart_seconds = RESTART_SECONDS + 3 * (time.monotonic() - began)
        self.stats = Stats()
        self.failure: str | None = None
        self.closed = False
        self.restarts = 0
        self.on_token: Callable[[Choice], None] | None = None  # before the choice has it
        self._lock = threading.Lock()  # Nothing may be registered while `failure` is set.
        self._jobs: dict[int, tuple[Mailbox, Choice]] = {}
        self._calls: dict[int, Future[Any]] = {}
        self._call_ids = count()
        self._listen()

    @property
    def open_jobs(self) -> int:
        return len(self._jobs)

    def submit(self, choices: list[Choice]) -> Mailbox:
        self._check_owner()
        grammars = {choice.constraint.key: choice.constraint.grammar for choice in choices if choice.constraint}
        message = encode(Submit([choice.job for choice in choices], grammars))
        with self._lock:
            self.check_alive()
            send = self.process.send
            mailbox = Mailbox(choices, lambda ids: send(encode(Abort(ids))))
            self._jobs.update((choice.job.id, (mailbox, choice)) for choice in choices)
            send(message)
        return mailbox

    def release(self, leases: list[str]) -> None:
        if not self.failure:
            self.process.send(encode(Release(leases)))

    def call(self, command: Command, argument: str = "") -> Any:
        self._check_owner()
        call_id, future = next(self._call_ids), Future[Any]()
        message = encode(Query(call_id, command, argument))
        with self._lock:
            self.check_alive()
            self._calls[call_id] = future
            self.process.send(message)
        return future.result()

    def check_alive(self) -> None:
        if self.failure:
            raise EngineError(self.failure)

    def restart(self) -> None:
        """Replace a core that has failed. Until that succeeds, callers are given the failure."""
        self._receiver.join()
        # The same pool, since requests are validated against its size.
        config = replace(self._start.config, kv_tokens=self.ready.limits.kv_tokens)
        self.process = CoreProcess()
        if self.closed:  # `close` may have killed only the one before.
            self.process.kill()
        self.process.start(structs.replace(self._start, config=config), self._restart_seconds)
        with self._lock:
            if self.closed:
                raise StartupError(self.failure)
            self.failure, self.restarts = None, self.restarts + 1
            self._listen()

    def close(self, cause: str = "The engine is closed") -> None:
        if os.getpid() != self._owner_pid:
            return
        self.closed, self.failure = True, self.failure or cause
        self.process.kill()
        if threading.current_thread() not in (self._receiver, self.process.sender):  # as by the garbage collector
            self._receiver.join(10)

    def _check_owner(self) -> None:
        if os.getpid() != self._owner_pid:
            raise EngineError("An engine cannot be used in a forked process. Start one there, or use threads.")

    def _listen(self) -> None:
        self._receiver = threading.Thread(target=self._receive_loop, name="radixlm-receive", daemon=True)
        self._receiver.start()

    def _receive_loop(self) -> None:
        cause = "The thread that hears from the core process failed"
        try:
            while True:
                match message := self.process.receive(expected=bool(self._jobs or self._calls)):
                    case Progress():
                        self._deliver(message)
                    case Reply() if message.error:
                        self._calls.pop(message.id).set_exception(RequestError(message.error))
                    case Reply():
                        self._calls.pop(message.id).set_result(message.value)
        except EngineError as error:
            cause = str(error)
        finally:
            self._fail_all(cause)
            self.process.close()

    def _deliver(self, progress: Progress) -> None:
        self.stats = progress.stats
        waiters = []
        for update in progress.updates:
            mailbox, choice = self._jobs.pop(update.id) if update.finish else self._jobs[update.id]
            if self.on_token and update.token is not None:
                self.on_token(choice)
            if waiter := mailbox.put(choice, update):
                waiters.append(waiter)
        wake(waiters)

    def _fail_all(self, cause: str) -> None:
        with self._lock:
            self.failure = self.failure or cause
        for mailbox in {mailbox for mailbox, _ in self._jobs.values()}:
            mailbox.fail(self.failure)
        for future in self._calls.values():
            future.set_exception(EngineError(self.failure))
        self._jobs, self._calls, self.stats = {}, {}, Stats()
