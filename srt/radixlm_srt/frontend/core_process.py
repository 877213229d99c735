"""One life of the core process, as its caller sees it: started, heard from, watched and ended."""

import os
import queue
import select
import signal
import tempfile
import threading
from contextlib import suppress

import msgspec
import psutil

from ..common.errors import EngineError, StartupError
from ..common.messages import Failed, FromCore, Ready, ToCore
from ..common.processes import STALL_SECONDS, TICK_SECONDS, exit_cause, spawn_worker
from ..worker.start import Start

IDLE_SHARE = 0.03  # of one core. Threads that only keep watch use less.
BUSY_STALL_SECONDS = 600  # A large model's step on a CPU is silent for minutes.


def encode(message: ToCore) -> msgspec.Raw:
    """In the caller's thread, so that what cannot be encoded fails that caller alone."""
    return msgspec.Raw(msgspec.msgpack.encode(message))


class CoreProcess:
    """Sending has a thread, so no caller blocks on the socket and neither end can wedge it."""

    def __init__(self) -> None:
        self.child, self._connection = spawn_worker(own_session=True)  # Ctrl-C is the caller's to handle.
        self._decoder: msgspec.msgpack.Decoder[FromCore] = msgspec.msgpack.Decoder(FromCore)
        self._poll = select.poll()
        self._poll.register(self._connection, select.POLLIN)
        self._outbox: queue.SimpleQueue[msgspec.Raw | None] = queue.SimpleQueue()
        self.sender = threading.Thread(target=self._send_loop, name="radixlm-send", daemon=True)
        self.sender.start()
        self._killed = False
        self._usage: list[float] = []  # CPU seconds so far, at each tick of the present silence

    def start(self, start: Start, seconds: float | None = None) -> Ready:
        try:
            with tempfile.TemporaryDirectory(prefix="radixlm-", ignore_cleanup_errors=True) as folder:
                start = msgspec.structs.replace(start, rendezvous=folder)
                with suppress(OSError):  # Its answer, or its end, will say why.
                    self._connection.send_bytes(msgspec.msgpack.encode(start))
                if not self._connection.poll(seconds):
                    raise EngineError(f"The core process was not ready in {seconds:.0f} s.")
                ready = self._read()
        except BaseException as error:
            self.close()
            if isinstance(error, EngineError):
                raise StartupError(str(error)) from None
            raise
        assert isinstance(ready, Ready)
        return ready

    def send(self, message: msgspec.Raw) -> None:
        self._outbox.put(message)

    def receive(self, expected: bool) -> FromCore | None:
        """None after a silent tick. Raises `EngineError` if the core has ended, or has stalled on ``expected`` work."""
        if self._poll.poll(TICK_SECONDS * 1000):
            self._usage = []
            return self._read()
        with suppress(psutil.Error):  # One that has just ended shows at the next tick.
            self._check_progress(expected)
        return None

    def kill(self) -> None:
        """The core stores nothing, and a step on a CPU can take long."""
        if not self._killed:  # Later, the number may be another's.
            self._killed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.child.pid, signal.SIGKILL)  # With the other ranks, and any compiler.
        self.child.wait()

    def close(self) -> None:
        """For the thread that receives."""
        self.kill()
        self._outbox.put(None)
        self.sender.join()
        self._connection.close()

    def _read(self) -> FromCore:
        try:
            message = self._decoder.decode(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise EngineError(exit_cause(self.child)) from None
        if isinstance(message, Failed):
            raise EngineError(message.cause)
        return message

    def _check_progress(self, expected: bool) -> None:
        """A long step or a compiler is silent too, but it is running or waiting for the disk."""
        core, usage, ticks = psutil.Process(self.child.pid), self._usage, round(STALL_SECONDS / TICK_SECONDS)
        if not expected and core.status() != psutil.STATUS_STOPPED:
            usage.clear()
            return
        family = [core, *core.children(recursive=True)]
        usage.append(sum(sum(each.cpu_times()[:4]) for each in family))
        if len(usage) * TICK_SECONDS > BUSY_STALL_SECONDS:
            raise EngineError(f"The core process has stalled: it has not ended a step in {BUSY_STALL_SECONDS} s.")
        idle = len(usage) > ticks and abs(usage[-1] - usage[-1 - ticks]) < IDLE_SHARE * STALL_SECONDS
        if idle and {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP}.isdisjoint(each.status() for each in family):
            raise EngineError(f"The core process has stalled: it has done no work for {STALL_SECONDS} s.")

    def _send_loop(self) -> None:
        with suppress(OSError):
            while True:
                messages = [self._outbox.get()]
                while not self._outbox.empty():
                    messages.append(self._outbox.get())
                if None in messages:
                    return
                self._connection.send_bytes(msgspec.msgpack.encode(messages))
