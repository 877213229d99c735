"""Runs `radixlm serve` on a free loopback port, for benchmarks that need a server of their own."""

import re
import subprocess
import sys
import tempfile
import time
from collections import namedtuple
from contextlib import contextmanager
from pathlib import Path

import psutil

LocalServer = namedtuple("LocalServer", ["url", "process", "read_log"])


@contextmanager
def local_server(model, *flags):
    """Give a `LocalServer` once it serves, and end it afterwards. Exit if it cannot start."""
    command = [sys.executable, "-m", "radixlm_srt", "serve", str(model), "--port", "0"]
    command += map(str, flags)
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        read_log = Path(log.name).read_text
        try:
            url = await_url(process, read_log)
            yield LocalServer(url, psutil.Process(process.pid), read_log)
        finally:
            process.terminate()


def await_url(process, read_log):
    while not (found := re.search(r"Serving on (\S+)\n", read_log())):
        if process.poll() is not None:
            sys.exit(read_log())
        time.sleep(0.1)
    return found[1]


def mebibytes(process):
    """A process's resident memory."""
    return process.memory_info().rss / 2**20
