"""Runs `radixlm serve` as a process, on a free loopback port."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import orjson
import psutil

COMMAND = [sys.executable, "-m", "radixlm_srt"]
KEY = "test-key"
START_SECONDS = 350


def eventually(condition, seconds=60):
    """Wait until a function returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def workers(pid):
    """The core and the other ranks of a process, which also has one that checks grammars."""
    children = psutil.Process(pid).children(recursive=True)
    return [child for child in children if "radixlm_srt.worker" in child.cmdline()]


def all_ended(processes):
    """Whether the processes have all ended. A zombie has: nothing may be there to reap it."""

    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


class Server:
    """A server's process and log, with a plain client and OpenAI's. It waits for the start."""

    def __init__(self, process, log_path):
        self.process = process
        self.log = log_path.read_text
        self.url = eventually(self._announced_url, START_SECONDS)
        self.port = int(self.url.rpartition(":")[2])
        headers = {"Authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)

    def _announced_url(self):
        assert self.process.poll() is None, self.log()
        found = re.search(r"Serving on (\S+)\n", self.log())
        return found[1] if found else None

    def post(self, path, **body):
        """The JSON reply to a request that must succeed."""
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        """The events of a streamed reply, which must end with [DONE]."""
        response = self.http.post(path, json=body | {"stream": True})
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        *events, done, rest = response.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [orjson.loads(event.removeprefix("data: ")) for event in events]

    def stats(self):
        return self.http.get("/server_info").json()["stats"]


def send(server, body, length=None, path="/v1/completions"):
    """Post a body, and return the open socket. ``length`` is a false Content-Length."""
    data = json.dumps(body)
    lines = [
        f"POST {path} HTTP/1.1",
        "Host: x",
        f"Authorization: Bearer {KEY}",
        f"Content-Length: {length or len(data)}",
        "",
        data,
    ]
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall("\r\n".join(lines).encode())
    return connection


@contextmanager
def serving(model, *flags, device="cpu"):
    """Serve a model under the name "m", and kill the server afterwards."""
    command = [*COMMAND, "serve", str(model), "--port", "0", "--device", device]
    command += ["--api-key", KEY, "--served-model-name", "m", *map(str, flags)]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stderr=log)
        try:
            server = Server(process, Path(log.name))
            with server.http, server.client:
                yield server
        finally:
            process.kill()
            process.wait()
