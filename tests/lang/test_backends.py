"""The OpenAI backend, servers that fail, and the executor at scale on a fake backend."""

import asyncio
import json
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from test_language import Pet, run

import radixlm as rl
from radixlm.backends.base import Backend
from radixlm.ir import Result
from serving import KEY, eventually


@pytest.fixture(scope="module")
def api(real_server):
    with rl.OpenAI("m", base_url=f"{real_server.url}/v1", api_key=KEY) as backend:
        yield backend


@pytest.mark.parametrize("stream", [False, True])
def test_openai_chats_and_completes(api, stream):
    turns = (rl.user("What is the capital of France?"), rl.assistant(rl.gen("city", 7)), rl.user("A pet, in JSON."))
    state = run(api, *turns, rl.assistant(rl.gen("pet", dtype=Pet)), temperature=0, top_k=-1, stream=stream)
    assert "".join(state.text_iter("city")) == "The capital of France is Paris."
    assert isinstance(state.value("pet"), Pet) and state.get_meta_info("pet")["cached_tokens"] > 30
    assert "".join(state.text_iter()) == state.text() and len(state.messages()) == 4
    state = run(api, "The capital of France is" + rl.gen("x", stop_regex=r"[^\w ]"), temperature=0, stream=stream)
    assert state["x"] == " Paris"


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("a" + rl.gen(regex="a"), "regex"),
        ("a" + rl.gen(top_k=3), "top_k"),
        ("a" + rl.gen(return_logprob=True), "return_logprob"),
        (rl.user("a") + rl.assistant("b" + rl.gen()), "continue a message"),
        (rl.user("a") + rl.gen(), "continue a message"),
        (rl.user("a") + rl.assistant(rl.select("x", ["a", "b"])), "select in a conversation"),
    ],
    ids=range(6),
)
def test_what_openai_cannot_do_is_an_error(api, expression, cause):
    assert isinstance(error := run(api, expression).error(), rl.BackendError) and cause in str(error)


def test_a_wrong_key(tiny_server):
    with rl.RuntimeEndpoint(tiny_server.url, "wrong") as backend, pytest.raises(rl.BackendError, match=r"401.*API key"):
        run(backend, rl.user("a")).text()


@contextmanager
def mock_server(answer):
    ports = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if self.path.endswith("release"):
                return self.reply(200, b"{}")
            ports.append(self.client_address[1])
            answer(self, len(ports))

        def reply(self, status, body, kind="application/json", missing=0):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body) + missing))
            self.end_headers()
            self.wfile.write(body)
            self.close_connection = bool(missing)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", ports
        finally:
            server.shutdown()


PART = b'data: {"text": "a", "meta_info": {}, "choices": [{"text": "a"}]}\n\n'
FAULTS = {
    "500": (lambda h, _: h.reply(500, b'{"error": {"message": "on fire"}}'), "500: on fire"),
    "dropped": (lambda h, _: h.reply(200, PART, "text/event-stream", missing=99), "failed"),
    "ended early": (lambda h, _: h.reply(200, PART, "text/event-stream"), "ended"),
    "error event": (
        lambda h, _: h.reply(200, PART + b'data: {"error": {"message": "on fire"}}\n\n', "text/event-stream"),
        "on fire",
    ),
    "not JSON": (lambda h, _: h.reply(200, b"<html>"), "failed"),
    "silent": (lambda h, _: h.rfile.read(1), "in time"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", ["runtime", "openai"])
def test_a_failing_server_ends_every_variable_and_leaves_no_thread(fault, kind):
    answer, cause = FAULTS[fault]
    seen, before = [], set(threading.enumerate())

    @rl.function
    def program(s):
        s += "the" + rl.gen("x") + rl.gen("queued")
        forks = s.fork(2)
        forks += rl.gen("y")
        for read in (lambda: s["x"], lambda: s["queued"], forks.join, lambda: list(s.text_iter("x"))):
            with pytest.raises(rl.BackendError, match=cause) as caught:
                read()
            seen.append(caught.value)

    with mock_server(answer) as (url, ports):
        options = {"api_key": "none", "timeout": 0.5 if fault == "silent" else 60}
        with (
            rl.RuntimeEndpoint(url, **options)
            if kind == "runtime"
            else rl.OpenAI("m", base_url=url, **options) as backend
        ):
            state = program.run(backend=backend, stream=True)
            assert {state.error()} == set(seen) and len(seen) == 4 and len(ports) == 1
    eventually(lambda: set(threading.enumerate()) <= before)


def test_connections_are_reused_a_429_is_tried_again_and_an_ignored_schema_is_noticed():
    def answer(handler, count):
        reply = {"choices": [{"text": "prose", "finish_reason": "stop"}]}
        handler.reply(429 if count == 2 else 200, json.dumps(reply).encode())

    with mock_server(answer) as (url, ports), rl.OpenAI("m", base_url=url, api_key="none") as backend:
        assert [run(backend, "a" + rl.gen("x"))["x"] for _ in range(3)] == ["prose"] * 3
        assert "did not hold its reply" in str(run(backend, "a" + rl.gen(dtype=Pet)).error())
    assert (len(ports), len(set(ports))) == (5, 1)


class Echo(Backend):
    """Answers with the prompt, once ``together`` requests are open."""

    _template = _score = flush_cache = None

    def __init__(self, together=1):
        super().__init__()
        self.barrier, self.most_threads = asyncio.Barrier(together), 0

    async def _generate(self, prompt, options, on_text):
        self.most_threads = max(self.most_threads, threading.active_count())
        await self.barrier.wait()
        return Result(prompt.text, {})

    def _release(self, lease):
        pass


def test_a_thousand_forks_go_out_together_without_threads():
    @rl.function
    def program(s):
        forks = s.fork(1000)
        forks += lambda i: str(i) + rl.gen("x")
        forks.join()

    with Echo(together=1000) as backend:
        threads = threading.active_count()
        assert program.run(backend=backend, timeout=60)["x"] == list(map(str, range(1000)))
    assert backend.most_threads <= threads


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_ten_thousand_programs_use_few_threads_and_each_runs_once(kind):
    ran = []

    def plain(s, i):
        ran.append(i)
        s += str(i) + rl.gen("x")
        return s["x"]

    async def awaited(s, i):
        return await plain(s, i)

    with Echo() as backend:
        threads = threading.active_count()
        states = rl.function(plain if kind == "plain" else awaited).run_batch(zip(range(10_000)), backend=backend)
    assert [state.ret_value for state in states] == list(map(str, range(10_000)))
    assert Counter(ran) == Counter(range(10_000)) and backend.most_threads <= threads + 256 * (kind == "plain")
