"""Starts the runtime's other processes, and says how one ended."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

# A stall is counted in ticks, not on a clock, so that a suspended machine is no stall.
TICK_SECONDS = 0.25
STALL_SECONDS = 3.5
EXIT_SECONDS = 2  # how long to wait for the status of a process that is ending

# Defaults that torch's CPU libraries read as they load.
CPU_SETTINGS = {
    # How many kernels oneDNN keeps. It makes one, with its buffers, for each size of step: at its
    # own limit of 1,024 they take over 500 MiB.
    "LRU_CACHE_CAPACITY": "128",
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128",
    # How long OpenMP's threads spin for one another. Its own 300,000 is no faster, and far slower
    # beside a busy processor.
    "GOMP_SPINCOUNT": "10000",
}


def child_environment() -> dict[str, str]:
    """The environment in which a child finds the same modules and programs as this process."""
    module_folders = [os.path.abspath(folder) for folder in sys.path]
    # FlashInfer runs ninja, which is not on the PATH unless the virtual environment is activated.
    program_folders = [*os.get_exec_path(), os.path.dirname(sys.executable)]
    return {
        **CPU_SETTINGS,
        **os.environ,
        "PYTHONPATH": os.pathsep.join(module_folders),
        "PATH": os.pathsep.join(program_folders),
    }


def spawn_worker(own_session: bool) -> "tuple[subprocess.Popen[bytes], Connection]":
    """Start a worker process, and return it with our end of its socket.

    A worker whose parent dies kills its process group, so the first of them must have a session of
    its own.
    """
    ours, theirs = socket.socketpair()
    with theirs:
        arguments = [str(theirs.fileno()), str(os.getpid())]
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "radixlm_srt.worker", *arguments],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            env=child_environment(),
            start_new_session=own_session,
        )
    return process, Connection(ours.detach())


def exit_cause(process: "subprocess.Popen[bytes]") -> str:
    """Say, for the user, how a worker ended."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(EXIT_SECONDS)
    cause = f"The core process ended with status {process.returncode}."
    if process.returncode == -signal.SIGKILL:
        cause += " It was killed, perhaps for using too much memory."
    return cause
