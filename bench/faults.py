"""Breaks a server's core under an open stream, and times the error and the restart.

python bench/faults.py MODEL [the server's flags]
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from local_server import local_server

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": "the", "max_tokens": 8000, "ignore_eos": True, "stream": True}
# Each is code for the core to run in a step, and words that the error must hold.
FAULTS = {
    "killed": ("os.kill(os.getpid(), signal.SIGKILL)", "killed"),
    "stopped": ("os.kill(os.getpid(), signal.SIGSTOP)", "stalled"),
}
GPU_FAULTS = {
    "out of memory": ("torch.empty(2**40, device='cuda')", "out of memory"),
    "CUDA error": ("self.slots[self.slots[0, :1] + 2**20]", "CUDA"),
    "hung GPU": ("torch.cuda._sleep(2 * 10**10)", "The GPU has stalled"),  # about 10 s of cycles
}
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
    with http.stream("POST", COMPLETIONS, json=ENDLESS) as response:
        next(lines := response.raise_for_status().iter_lines())
        yield lines


def break_core(http, folder, code, words):
    with open_stream(http) as lines:
        (folder / "next").write_text(code)
        (folder / "next").rename(folder / "fault")
        start = time.monotonic()
        error = [line for line in lines if line][-2]
    failed, health = time.monotonic() - start, http.get("/health")
    assert words in error and health.status_code == 503 and words in health.text, (error, health.text)
    while http.get("/health").status_code != 200:
        time.sleep(0.1)
    http.post(COMPLETIONS, json={"prompt": "the"}).raise_for_status()
    return f"an error after {failed:.1f} s, serving after {time.monotonic() - start:.0f} s. {error[:160]}"


def gpu_memory():
    return subprocess.check_output(["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader"], text=True)


def kill_server(http, server):
    (core,) = server.children()
    with open_stream(http):
        server.kill()
        start = time.monotonic()
    with suppress(psutil.NoSuchProcess):
        while core.status() != psutil.STATUS_ZOMBIE or core.num_threads() > 1:
            time.sleep(0.01)
    return f"the core is gone after {time.monotonic() - start:.1f} s"


def main(folder):
    (folder / "sitecustomize.py").write_text(HOOK)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), *sys.path])
    flags = ["--kv-tokens", 8192, "--max-restarts", len(FAULTS | GPU_FAULTS)]
    with local_server(*sys.argv[1:], *flags) as (url, server, _), httpx.Client(base_url=url, timeout=60) as http:
        on_gpu = http.get("/server_info").json()["device"].startswith("cuda")
        for name, fault in (FAULTS | GPU_FAULTS if on_gpu else FAULTS).items():
            print(f"{name}: {break_core(http, folder, *fault)}", flush=True)
        print(f"server killed: {kill_server(http, server)}")
    if on_gpu:
        print("GPU memory in use:", gpu_memory().strip())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
