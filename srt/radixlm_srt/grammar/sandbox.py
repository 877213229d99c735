"""Runs grammar work in processes that the kernel ends when they take too much time or memory.

A call into llguidance cannot be interrupted, and some hold the GIL, so a thread would not do.
One process loads the vocabulary (`sandbox_main.py`). Each sandbox is a fork of it, which takes
milliseconds and shares its memory.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from ..common.errors import EngineError
from ..common.processes import child_environment
from .vocabulary import Vocabulary

MEMORY_BYTES = 2**30  # that one sandbox may allocate
ENDED = (EOFError, OSError)  # what a connection raises once its sandbox has been ended
# A process must have one thread when it forks, and these libraries would start more.
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

Service = Callable[[Connection, Vocabulary], None]  # a module's function, which runs in a sandbox


def allow_cpu(seconds: float) -> None:
    """In a sandbox: have it ended if it uses so much more CPU time before the next call."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


class Sandboxes:
    """Opens sandboxes for one vocabulary, from any thread. Each ends when it is hung up on."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._owner_pid = os.getpid()
        self._lock = threading.Lock()
        self._closed = False
        self._parent: subprocess.Popen[bytes] | None = None  # of every sandbox
        self._control: socket.socket | None = None

    def start(self) -> None:
        """Load the vocabulary now, and wait for that. Otherwise the first `open` does."""
        with self._lock:
            self._ensure_parent()

    def open(self, service: Service) -> Connection:
        """Start a sandbox that runs ``service``, and return our end of its connection."""
        ours, theirs = socket.socketpair()
        connection = Connection(ours.detach())
        with theirs, self._lock:
            socket.send_fds(self._ensure_parent(), [b"+"], [theirs.fileno()])
        connection.send(service)
        return connection

    def check_usable(self) -> None:
        if self._closed:
            raise EngineError("The engine is closed")
        if os.getpid() != self._owner_pid:
            raise EngineError(
                "An engine cannot be used in a forked process. Start one there, or use threads."
            )

    def close(self) -> None:
        """End every sandbox for good. It takes no lock, since the garbage collector may call it."""
        if os.getpid() != self._owner_pid:
            return
        self._closed = True
        if self._parent and self._parent.poll() is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._parent.pid, signal.SIGKILL)
            self._parent.wait()
        if self._control:
            self._control.close()

    def _ensure_parent(self) -> socket.socket:
        """The socket to the process that forks, which is started if it is not running."""
        self.check_usable()
        if self._control and self._parent and self._parent.poll() is None:
            return self._control
        if self._control:
            self._control.close()

        self._control, theirs = socket.socketpair()
        with theirs:
            arguments = [str(theirs.fileno()), str(os.getpid())]
            self._parent = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.sandbox_main", *arguments],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=child_environment() | ONE_THREAD,
                start_new_session=True,  # It gets no Ctrl-C, and its group is all the sandboxes.
            )
        try:
            with Connection(os.dup(self._control.fileno())) as connection:
                connection.send(self._vocabulary)
                connection.recv()  # It is ready.
        except ENDED:
            raise EngineError("The process that compiles grammars could not start") from None
        return self._control
