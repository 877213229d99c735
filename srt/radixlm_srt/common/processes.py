"""Starting the package's other processes, and saying how one ended."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

TICK_SECONDS = 0.25  # A stall is counted in ticks, not on a clock, so that a suspended machine is no stall.
STALL_SECONDS = 3.5
# Defaults that torch's CPU libraries read as they load.
CPU_SETTINGS = {
    # oneDNN keeps a kernel and its buffers for each size of step: at its own limit of 1,024, over 500 MiB.
    "LRU_CACHE_CAPACITY": "128",
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128",
    # How long OpenMP's threads spin for one another. Its own 300,000 is no faster, and far slower beside a busy core.
    "GOMP_SPINCOUNT": "10000",
}


def child_environment() -> dict[str, str]:
    return {
        **CPU_SETTINGS,
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        # FlashInfer runs ninja, which is not on the PATH where the virtual environment is not activated.
        "PATH": os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)]),
    }


def spawn_worker(own_session: bool) -> "tuple[subprocess.Popen[bytes], Connection]":
    """A worker whose parent dies kills its process group, so the first of them must have a session of its own."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "radixlm_srt.worker", str(theirs.fileno()), str(os.getpid())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            env=child_environment(),
            start_new_session=own_session,
        )
    return process, Connection(ours.detach())


def exit_cause(process: "subprocess.Popen[bytes]") -> str:
    with suppress(subprocess.TimeoutExpired):
        process.wait(2)
    hint = " It was killed, perhaps for using too much memory." if process.returncode == -signal.SIGKILL else ""
    return f"The core process ended with status {process.returncode}.{hint}"
