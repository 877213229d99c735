"""Breaks a server's core under an open stream, and times the error and the restart.

python bench/faults.py MODEL [the server's flags]
"""

import os
import subprocess
import sys
import tempfile
import time
from collections import namedtuple
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from local_server import local_server

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": "the", "max_tokens": 8000, "ignore_eos": True, "stream": True}

# Code for the core to run in a step, and words that the error must then hold.
Fault = namedtuple("Fault", ["code", "words"])
FAULTS = {
    "killed": Fault("os.kill(os.getpid(), signal.SIGKILL)", "killed"),
    "stopped": Fault("os.kill(os.getpid(), signal.SIGSTOP)", "stalled"),
}
GPU_FAULTS = {
    "out of memory": Fault("torch.empty(2**40, device='cuda')", "out of memory"),
    "CUDA error": Fault("self.slots[self.slots[0, :1] + 2**20]", "CUDA"),
    # These cycles take about 10 s.
    "hung GPU": Fault("torch.cuda._sleep(2 * 10**10)", "The GPU has stalled"),
}
# A sitecustomize module. Before each step, the core runs the file "fault" if there is one.
HOOK = """
import os, pathlib, signal, sys
if "radixlm_srt.worker" in sys.orig_argv:
    import torch
    from radixlm_srt.worker.runner import ModelRunner

    def run(self, plan, run=ModelRunner.run, fault=pathlib.Path(__file__).with_name("fault")):
        if fault.exists():
            code = fault.read_text()
            fault.unlink()
            exec(code)
        return run(self, plan)

    ModelRunner.run = run
"""


@contextmanager
def open_stream(http):
    """Start a long stream, and give the rest of its lines once the first has come."""
    with http.stream("POST", COMPLETIONS, json=ENDLESS) as response:
        lines = response.raise_for_status().iter_lines()
        next(lines)
        yield lines


def break_core(http, folder, fault):
    """Cause a fault, and report how soon the stream fails and the server serves again."""
    with open_stream(http) as lines:
        # By a rename, so that the core cannot read half of it.
        (folder / "next").write_text(fault.code)
        (folder / "next").rename(folder / "fault")
        start = time.monotonic()
        *_, error, _done = [line for line in lines if line]
    failed = time.monotonic() - start
    health = http.get("/health")
    assert fault.words in error, error
    assert health.status_code == 503 and fault.words in health.text, health.text

    while http.get("/health").status_code != 200:
        time.sleep(0.1)
    http.post(COMPLETIONS, json={"prompt": "the"}).raise_for_status()
    serving = time.monotonic() - start
    return f"an error after {failed:.1f} s, serving after {serving:.0f} s. {error[:160]}"


def gpu_memory():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader"]
    return subprocess.check_output(query, text=True).strip()


def kill_server(http, process):
    """Kill the server's process, and report how soon its core ends."""
    (core,) = [child for child in process.children() if "radixlm_srt.worker" in child.cmdline()]
    with open_stream(http):
        process.kill()
        start = time.monotonic()
    with suppress(psutil.NoSuchProcess):
        while core.status() != psutil.STATUS_ZOMBIE or core.num_threads() > 1:
            time.sleep(0.01)
    return f"the core is gone after {time.monotonic() - start:.1f} s"


def main(folder):
    (folder / "sitecustomize.py").write_text(HOOK)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), *sys.path])
    flags = ["--kv-tokens", 8192, "--max-restarts", len(FAULTS | GPU_FAULTS)]
    with (
        local_server(*sys.argv[1:], *flags) as server,
        httpx.Client(base_url=server.url, timeout=60) as http,
    ):
        on_gpu = http.get("/server_info").json()["device"].startswith("cuda")
        faults = (FAULTS | GPU_FAULTS) if on_gpu else FAULTS
        for name, fault in faults.items():
            print(f"{name}: {break_core(http, folder, fault)}", flush=True)
        print(f"server killed: {kill_server(http, server.process)}")
    if on_gpu:
        print("GPU memory in use:", gpu_memory())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
