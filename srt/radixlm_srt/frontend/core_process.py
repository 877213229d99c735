"""One life of the core process, as the frontend sees it: started, heard from, watched and ended."""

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

IDLE_SHARE = 0.03  # of one CPU. Threads that only keep watch use less.
BUSY_STALL_SECONDS = 600  # A large model's step on a CPU is silent for minutes.
WORKING_STATUSES = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


def encode(message: ToCore) -> msgspec.Raw:
    """Encode a message for `CoreProcess.send`.

    Callers do it in their own threads, so that what cannot be encoded fails that caller alone.
    """
    return msgspec.Raw(msgspec.msgpack.encode(message))


class CoreProcess:
    """The core's process, and the socket to it.

    Sending has a thread, so no caller blocks on the socket and neither end can wedge it.
    """

    def __init__(self) -> None:
        # In a session of its own it gets no Ctrl-C, which is the caller's to handle.
        self.child, self._connection = spawn_worker(own_session=True)
        self._killed = False

        self._decoder: msgspec.msgpack.Decoder[FromCore] = msgspec.msgpack.Decoder(FromCore)
        self._poll = select.poll()
        self._poll.register(self._connection, select.POLLIN)
        self._silent_ticks: list[float] = []  # its CPU seconds at each tick of the present silence

        self._outbox: queue.SimpleQueue[msgspec.Raw | None] = queue.SimpleQueue()
        self.sender = threading.Thread(target=self._send_loop, name="radixlm-send", daemon=True)
        self.sender.start()

    def start(self, start: Start, seconds: float | None = None) -> Ready:
        """Tell the core what to load, and wait until it is ready. Any failure ends the process."""
        try:
            return self._load(start, seconds)
        except EngineError as error:
            self.close()
            raise StartupError(str(error)) from None
        except BaseException:  # Ctrl-C too.
            self.close()
            raise

    def send(self, message: msgspec.Raw) -> None:
        self._outbox.put(message)

    def receive(self, expected: bool) -> FromCore | None:
        """Return the core's next message, or None after a silent tick.

        Raises `EngineError` if the core has ended, or has stalled while a message is ``expected``.
        """
        if self._poll.poll(TICK_SECONDS * 1000):
            self._silent_ticks.clear()
            return self._read()
        with suppress(psutil.Error):  # A core that has just ended shows at the next tick.
            self._check_for_stall(expected)
        return None

    def kill(self) -> None:
        """End the core at once, with the other ranks and any compiler that it runs.

        It is not asked to stop, since it stores nothing and a step on a CPU can take long.
        """
        if not self._killed:  # Later, the process id may be another's.
            self._killed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.child.pid, signal.SIGKILL)
        self.child.wait()

    def close(self) -> None:
        """End the core, the sending thread and the socket. Only the thread that receives may."""
        self.kill()
        self._outbox.put(None)
        self.sender.join()
        self._connection.close()

    def _load(self, start: Start, seconds: float | None) -> Ready:
        with tempfile.TemporaryDirectory(prefix="radixlm-", ignore_cleanup_errors=True) as folder:
            start = msgspec.structs.replace(start, rendezvous=folder)
            with suppress(OSError):  # The core's answer, or its end, will say why.
                self._connection.send_bytes(msgspec.msgpack.encode(start))
            if not self._connection.poll(seconds):
                raise EngineError(f"The core process was not ready in {seconds:.0f} s.")
            ready = self._read()
        assert isinstance(ready, Ready)
        return ready

    def _read(self) -> FromCore:
        try:
            message = self._decoder.decode(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise EngineError(exit_cause(self.child)) from None
        if isinstance(message, Failed):
            raise EngineError(message.cause)
        return message

    def _send_loop(self) -> None:
        """Send all that has piled up as one list, until the outbox holds None."""
        with suppress(OSError):
            while True:
                messages = [self._outbox.get()]
                while not self._outbox.empty():
                    messages.append(self._outbox.get())
                if None in messages:
                    return
                self._connection.send_bytes(msgspec.msgpack.encode(messages))

    def _check_for_stall(self, expected: bool) -> None:
        """Count a silent tick, and raise if the core has done no work, or been silent too long.

        A long step or a compiler is silent too, but it is running or waiting for the disk.
        """
        core = psutil.Process(self.child.pid)
        if not expected and core.status() != psutil.STATUS_STOPPED:
            self._silent_ticks.clear()
            return

        processes = [core, *core.children(recursive=True)]
        self._silent_ticks.append(sum(map(_cpu_seconds, processes)))
        stalled = "The core process has stalled"
        if len(self._silent_ticks) * TICK_SECONDS > BUSY_STALL_SECONDS:
            raise EngineError(f"{stalled}: it has not ended a step in {BUSY_STALL_SECONDS} s.")
        if self._has_idled() and not any(each.status() in WORKING_STATUSES for each in processes):
            raise EngineError(f"{stalled}: it has done no work for {STALL_SECONDS} s.")

    def _has_idled(self) -> bool:
        """Whether the last STALL_SECONDS were silent, and used next to no CPU time."""
        ticks = round(STALL_SECONDS / TICK_SECONDS)
        if len(self._silent_ticks) <= ticks:
            return False
        used = self._silent_ticks[-1] - self._silent_ticks[-1 - ticks]
        return abs(used) < IDLE_SHARE * STALL_SECONDS


def _cpu_seconds(process: psutil.Process) -> float:
    """The CPU time that a process has used, with that of its children that have ended."""
    times = process.cpu_times()
    return times.user + times.system + times.children_user + times.children_system
