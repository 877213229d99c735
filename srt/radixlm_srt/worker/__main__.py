"""A worker process: the core, or one of the ranks that follow it. It talks over the socket that it inherits."""

import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

ORPHAN_CHECK_SECONDS = 0.2


def end_with(parent: int) -> None:
    """The socket's closing would go unseen during a start or a long step, and a forked child may hold it open."""
    while os.getppid() == parent:
        time.sleep(ORPHAN_CHECK_SECONDS)
    os.killpg(0, signal.SIGKILL)  # With the other ranks, and any compiler.


if __name__ == "__main__":
    # A service manager signals every process. The server drains first, and then ends this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=end_with, args=[int(sys.argv[2])], daemon=True).start()
    from .process import run

    run(Connection(int(sys.argv[1])))
