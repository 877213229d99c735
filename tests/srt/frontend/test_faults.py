"""A core that dies or stalls, a parent that is killed, a reader that stops, and overload."""

import asyncio
import json
import subprocess
import sys
import threading
from array import array
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from driver import job
from harness import read_shape
from radixlm_srt import Engine, EngineError
from radixlm_srt.common.config import EngineConfig
from radixlm_srt.frontend import core_process
from radixlm_srt.scheduler.step import Span, Step
from radixlm_srt.server.app import create_app
from radixlm_srt.server.config import ServerConfig
from radixlm_srt.worker import process
from radixlm_srt.worker.inputs import step_inputs
from radixlm_srt.worker.start import Start
from serving import COMMAND, all_ended, eventually, serving

BENCH = Path(__file__).parents[3] / "bench"
COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "the", "max_tokens": 5, "temperature": 0}
ENDLESS = {"prompt": "the", "max_tokens": 8000, "ignore_eos": True}
ONE_STEP = round((process.STALL_SECONDS + 1) / process.TICK_SECONDS)  # the ticks that `watch` allows it
OUT_OF_MEMORY = """
import torch
from radixlm_srt.worker.runner import ModelRunner
def run(self, plan):
    raise torch.OutOfMemoryError("no room")
ModelRunner.run = run
"""


def test_a_killed_core_is_restarted_and_a_stalled_one_past_the_limit_ends_the_server(tiny_model):
    with serving(tiny_model, "--kv-tokens", 8192, "--max-restarts", 1) as server:
        wanted, parent = server.post(COMPLETIONS, **SHORT)["choices"], psutil.Process(server.process.pid)
        with server.http.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True}) as response:
            parent.children()[0].kill()
            assert '{"error":{"message":"The core process ended' in response.read().decode()
        for response in (server.http.get("/health"), server.http.post(COMPLETIONS, json=SHORT)):
            assert response.status_code == 503 and "killed" in response.text
        eventually(lambda: server.http.get("/health").status_code == 200)
        assert server.post(COMPLETIONS, **SHORT)["choices"] == wanted
        assert "radixlm_core_restarts_total 1.0" in server.http.get("/metrics").text

        (core,) = parent.children()
        core.suspend()
        response = server.http.post(COMPLETIONS, json=SHORT)
        assert response.status_code == 503 and "stalled" in response.text
        assert server.process.wait(30) == 1 and "--max-restarts is 1" in server.log()
        assert all_ended([core]) and "Traceback" not in server.log()


def test_an_error_in_a_step_reaches_every_caller_with_its_cause(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(OUT_OF_MEMORY)
    monkeypatch.syspath_prepend(tmp_path)
    with Engine(tiny_model, device="cpu", kv_tokens=512, quiet=True) as engine:
        for _ in range(2):
            with pytest.raises(EngineError, match="failed with OutOfMemoryError: no room"):
                engine.generate("the")


def test_a_silent_core_has_stalled_only_if_it_is_awaited_and_does_no_work(monkeypatch):
    """A core that is still importing torch is silent and busy. Then it sleeps until it is told what to start."""
    monkeypatch.setattr(core_process, "STALL_SECONDS", 0.5)
    core = core_process.CoreProcess()
    try:
        with pytest.raises(EngineError, match="has done no work"):
            while True:
                core.receive(expected=True)
        assert any("libtorch" in each.path for each in psutil.Process(core.child.pid).memory_maps())
        assert [core.receive(expected=False) for _ in range(4)] == [None] * 4
    finally:
        core.close()


def watch(model, monkeypatch, ticks):
    """At each tick: how many steps were launched, and whether the device is idle, or the error that it gives."""
    span = Span(job(0, [1], 1), 0, 0, 1, array("i", [1]), True, None)
    plan, config = step_inputs(Step((), (span,), ())), read_shape(model, False)
    monkeypatch.setattr(process, "SLOWEST_FLOPS", plan.flops(config))  # So each step is allowed a second more.
    runner, launched = mock.Mock(**{"model.config": config}), {count: (plan,) * count for count in (1, 2)}

    def tick(seconds):
        count, idle = ticks.pop(0)
        runner.latest, runner.is_idle.side_effect = launched[count], [idle]

    monkeypatch.setattr(process, "time", SimpleNamespace(sleep=tick))
    process.watch_device(SimpleNamespace(fail=sys.exit), runner)


def test_a_gpu_has_stalled_when_one_step_outlasts_what_its_size_allows(tiny_model, monkeypatch):
    ticks = [(2, True)] * 99 + [(1, False)] * ONE_STEP + [(2, False)] * (ONE_STEP + 6)  # Idle while the host compiles.
    with pytest.raises(SystemExit, match=r"The GPU has stalled: it has not ended a step in 5\.5 s"):
        watch(tiny_model, monkeypatch, ticks)
    assert len(ticks) == 1


def test_a_cuda_error_late_in_a_long_step_is_not_called_a_stall(tiny_model, monkeypatch):
    ticks = [(2, False)] * ONE_STEP + [(2, RuntimeError("CUDA error"))]
    watch(tiny_model, monkeypatch, ticks)
    assert not ticks


def test_a_start_that_outlasts_its_limit_is_ended():
    core = core_process.CoreProcess()
    with pytest.raises(EngineError, match="not ready in 0 s"):
        core.start(Start(EngineConfig(model="m"), None, "", [], "", frozenset()), seconds=0)
    assert core.child.poll() is not None


def test_a_parent_killed_during_the_start_leaves_no_rank_behind(tiny_model):
    command = [*COMMAND, "serve", tiny_model, "--port", "0", "--device", "cpu", "--tp", "2", "--quiet"]
    with subprocess.Popen(command) as parent:
        ranks = eventually(lambda: len(found := psutil.Process(parent.pid).children(recursive=True)) == 2 and found)
        parent.kill()
    eventually(lambda: all_ended(ranks))


def post_in_process(app, body, send):
    incoming = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    return app(
        {"type": "http", "method": "POST", "path": COMPLETIONS, "query_string": b"", "headers": []}, incoming.get, send
    )


@pytest.fixture
def frontend(tiny_engine, monkeypatch):
    monkeypatch.setattr(tiny_engine._frontend.core, "on_token", None)  # An app sets it.
    return tiny_engine._frontend


def test_a_reader_that_stops_holds_up_no_one_and_then_gets_the_rest_in_one_event(frontend):
    app, bodies, others = create_app(frontend, ServerConfig()), [], asyncio.Queue()

    async def stalled(message):
        bodies.append(message.get("body"))
        if len(bodies) == 1:
            await post_in_process(app, SHORT, others.put)
            await asyncio.to_thread(eventually, lambda: not frontend.core.open_jobs)

    asyncio.run(post_in_process(app, ENDLESS | {"max_tokens": 300, "stream": True}, stalled))
    assert others.get_nowait()["status"] == 200
    assert [body.count(b"data: ") for body in bodies[1:]] == [1, 1] and b'"length"' in bodies[1]


def test_requests_that_wait_to_be_tokenised_count_against_the_queue(frontend, monkeypatch):
    app, room = create_app(frontend, ServerConfig(max_queue=2)), frontend.limits.max_running + 2
    gate, encode, messages = threading.Event(), frontend.tokenizer.encode, []
    monkeypatch.setattr(frontend.tokenizer, "encode", lambda *given: (gate.wait(10), encode(*given))[1])

    async def send(message):
        messages.append(message.get("status"))
        if messages.count(429) == 5:
            gate.set()

    async def flood():
        body = SHORT | {"max_tokens": 1, "user": "x" * 5000}
        await asyncio.gather(*(post_in_process(app, body, send) for _ in range(room + 5)))

    asyncio.run(flood())
    assert (messages.count(200), messages.count(429)) == (room, 5)


def test_a_short_soak(tiny_model):
    command = [sys.executable, BENCH / "soak.py", tiny_model, "--requests", "200", "--kv-tokens", "2048"]
    result = subprocess.run([*command, "--device", "cpu"], capture_output=True, text=True)
    # So few requests do not fill the caches, whose growth ends only then.
    assert result.stderr in ("", "Broken: memory is flat\n"), result.stdout + result.stderr
    assert "200 requests" in result.stdout
