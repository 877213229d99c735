"""The process that holds a vocabulary, and forks a sandbox for each socket that it is sent.

Its arguments are the socket that it inherits and its parent's process id.
"""

import gc
import os
import resource
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

import psutil

from . import checker, follower  # noqa: F401  The services, so that no sandbox has to load them.
from .compiled import STACK_BYTES
from .sandbox import ENDED, MEMORY_BYTES
from .vocabulary import Vocabulary

ORPHAN_CHECK_SECONDS = 0.2


def fork_sandboxes(control: socket.socket, parent: int) -> None:
    """Serve until the parent hangs up or has gone. A fork of it may hold the socket open."""
    with Connection(os.dup(control.fileno())) as connection:
        vocabulary = connection.recv()
        gc.freeze()  # A collection would write to every page, and so copy it.
        connection.send(None)

    poll = select.poll()
    poll.register(control, select.POLLIN)
    while os.getppid() == parent:
        if not poll.poll(ORPHAN_CHECK_SECONDS * 1000):
            continue
        _, handles, _, _ = socket.recv_fds(control, 1, 1)
        if not handles:
            return
        with Connection(handles[0]) as connection:
            if os.fork() == 0:
                control.close()
                be_sandbox(connection, vocabulary)


def be_sandbox(connection: Connection, vocabulary: Vocabulary) -> NoReturn:
    """Run the service that the first message names, in a thread for the sake of its stack."""

    def serve() -> None:
        with suppress(*ENDED, MemoryError):
            service = connection.recv()
            service(connection, vocabulary)

    try:
        _limit_memory()
        threading.stack_size(STACK_BYTES)
        thread = threading.Thread(target=serve)
        thread.start()
        thread.join()
    finally:
        os._exit(0)


def _limit_memory() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # llguidance aborts when memory runs out.
    most = psutil.Process().memory_info().vms + STACK_BYTES + MEMORY_BYTES
    with suppress(ValueError, OSError):  # There is a lower limit, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (most, most))


if __name__ == "__main__":
    handle, parent_pid = map(int, sys.argv[1:])
    # A service manager signals every process. The server drains first, and then ends this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the sandboxes.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends a process
    with suppress(*ENDED):
        fork_sandboxes(socket.socket(fileno=handle), parent_pid)
    os.killpg(0, signal.SIGKILL)
