"""Starts the core process, and carries messages to and from it."""

import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from .choice import Choice
from .errors import EngineError, RequestError, StartupError
from .messages import (
    Abort,
    Call,
    Command,
    Failed,
    FromCore,
    Progress,
    Ready,
    Release,
    Reply,
    Start,
    Stats,
    Submit,
    ToCore,
)
from .processes import child_environment
from .stream import Mailbox, wake


class CoreClient:
    """Sending and receiving each have a thread, so no caller blocks on the socket and neither end can wedge it."""

    def __init__(self, start: Start) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "radixlm_srt.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=child_environment(),
                start_new_session=True,  # Ctrl-C is the caller's to handle.
            )
        self._owner_pid = os.getpid()
        self._connection = Connection(ours.detach())
        self._decoder: msgspec.msgpack.Decoder[FromCore] = msgspec.msgpack.Decoder(FromCore)
        try:
            self.ready = self._await_ready(start)
        except BaseException:
            self._kill()
            self._connection.close()
            raise
        self.stats = Stats()
        self.failure: str | None = None
        self.on_progress: Callable[[Progress], None] | None = None
        self._lock = threading.Lock()  # Nothing may be registered after `failure` is set.
        self._jobs: dict[int, tuple[Mailbox, Choice]] = {}
        self._calls: dict[int, Future[Any]] = {}
        self._call_ids = count()
        self._outbox: queue.SimpleQueue[msgspec.Raw | None] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._send_loop, name="radixlm-send", daemon=True)
        self._receiver = threading.Thread(target=self._receive_loop, name="radixlm-receive", daemon=True)
        self._sender.start()
        self._receiver.start()

    def _await_ready(self, start: Start) -> Ready:
        try:
            self._connection.send_bytes(msgspec.msgpack.encode(start))
            message = self._decoder.decode(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise StartupError(self._exit_cause()) from None
        if isinstance(message, Failed):
            raise StartupError(message.cause)
        assert isinstance(message, Ready)
        return message

    @property
    def open_jobs(self) -> int:
        return len(self._jobs)

    def submit(self, choices: list[Choice]) -> Mailbox:
        mailbox = Mailbox(choices, lambda ids: self._outbox.put(_encode(Abort(ids))))
        grammars = {choice.constraint.key: choice.constraint.grammar for choice in choices if choice.constraint}
        message = _encode(Submit([choice.job for choice in choices], grammars))
        with self._lock:
            self._check_alive()
            self._jobs.update((choice.job.id, (mailbox, choice)) for choice in choices)
            self._outbox.put(message)
        return mailbox

    def release(self, leases: list[str]) -> None:
        self._outbox.put(_encode(Release(leases)))

    def call(self, command: Command, argument: str = "") -> Any:
        call_id, future = next(self._call_ids), Future[Any]()
        message = _encode(Call(call_id, command, argument))
        with self._lock:
            self._check_alive()
            self._calls[call_id] = future
            self._outbox.put(message)
        return future.result()

    def close(self, cause: str = "The engine is closed") -> None:
        if os.getpid() != self._owner_pid:
            return
        self.failure = self.failure or cause
        self._kill()  # The core stores nothing, and a step on a CPU can take long.
        if threading.current_thread() not in (self._receiver, self._sender):
            self._receiver.join(10)

    def _check_alive(self) -> None:
        if os.getpid() != self._owner_pid:
            raise EngineError("An engine cannot be used in a forked process. Start one there, or use threads.")
        if self.failure:
            raise EngineError(self.failure)

    def _kill(self) -> None:
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # With any compiler that it started.
        self.process.wait()

    def _exit_cause(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(2)
        code = self.process.returncode
        hint = " It was killed, perhaps for using too much memory." if code == -signal.SIGKILL else ""
        return f"The core process ended with status {code}.{hint}"

    def _send_loop(self) -> None:
        with suppress(OSError):
            while True:
                messages = [self._outbox.get()]
                while not self._outbox.empty():
                    messages.append(self._outbox.get())
                if None in messages:
                    return
                self._connection.send_bytes(msgspec.msgpack.encode(messages))

    def _receive_loop(self) -> None:
        cause = "The thread that hears from the core process failed"
        try:
            while not isinstance(message := self._decoder.decode(self._connection.recv_bytes()), Failed):
                if isinstance(message, Progress):
                    self._deliver(message)
                elif isinstance(message, Reply) and message.error:
                    self._calls.pop(message.id).set_exception(RequestError(message.error))
                elif isinstance(message, Reply):
                    self._calls.pop(message.id).set_result(message.value)
            cause = message.cause
        except (EOFError, OSError):
            cause = self.failure or self._exit_cause()
        finally:
            self._fail_all(cause)

    def _deliver(self, progress: Progress) -> None:
        self.stats = progress.stats
        if self.on_progress:
            self.on_progress(progress)
        waiters = []
        for update in progress.updates:
            mailbox, choice = self._jobs.pop(update.id) if update.finish else self._jobs[update.id]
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
        self._jobs.clear()
        self._kill()
        self._outbox.put(None)
        self._sender.join()
        self._connection.close()


def _encode(message: ToCore) -> msgspec.Raw:
    """In the caller's thread, so that what cannot be encoded fails that caller alone."""
    return msgspec.Raw(msgspec.msgpack.encode(message))
