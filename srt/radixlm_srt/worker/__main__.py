"""A worker process: the core, or one of the ranks that follow it.

Its arguments are the socket that it inherits and its parent's process id.
"""

import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

ORPHAN_CHECK_SECONDS = 0.2


def end_with(parent: int) -> None:
    """Kill this process, the other ranks and any compiler once the parent has gone.

    The socket's closing is not enough: it would go unseen during a start or a long step, and a
    forked child may hold it open.
    """
    while os.getppid() == parent:
        time.sleep(ORPHAN_CHECK_SECONDS)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    socket, parent = map(int, sys.argv[1:])
    # A service manager signals every process. The server drains first, and then ends this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=end_with, args=[parent], daemon=True).start()
    from .process import run  # It loads torch, which takes seconds.

    run(Connection(socket))
