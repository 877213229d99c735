"""The OpenAI backend, servers that fail, and the executor at scale on a fake backend."""

import asyncio
import json
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from short_programs import Pet, run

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
    turns = (
        rl.user("What is the capital of France?"),
        rl.assistant(rl.gen("city", 7)),
        rl.user("A pet, in JSON."),
        rl.assistant(rl.gen("pet", dtype=Pet)),
    )
    state = run(api, *turns, temperature=0, top_k=-1, stream=stream)
    assert "".join(state.text_iter("city")) == "The capital of France is Paris."
    assert isinstance(state.value("pet"), Pet)
    assert state.get_meta_info("pet")["cached_tokens"] > 30
    assert "".join(state.text_iter()) == state.text()
    assert len(state.messages()) == 4

    completion = "The capital of France is" + rl.gen("x", stop_regex=r"[^\w ]")
    assert run(api, completion, temperature=0, stream=stream)["x"] == " Paris"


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
    error = run(api, expression).error()
    assert isinstance(error, rl.BackendError)
    assert cause in str(error)


def test_a_wrong_key(tiny_server):
    with (
        rl.RuntimeEndpoint(tiny_server.url, "wrong") as backend,
        pytest.raises(rl.BackendError, match=r"401.*API key"),
    ):
        run(backend, rl.user("a")).text()


@contextmanager
def mock_server(answer):
    """Serve ``answer(handler)`` to all but releases. Gives the URL, and each request's port."""
    ports = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if self.path.endswith("release"):
                self.reply(200, b"{}")
                return
            _host, port = self.client_address
            ports.append(port)
            answer(self)

        def reply(self, status, body, kind="application/json", missing_bytes=0):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body) + missing_bytes))
            self.end_headers()
            self.wfile.write(body)
            self.close_connection = missing_bytes > 0

        def stream(self, body, missing_bytes=0):
            self.reply(200, body, "text/event-stream", missing_bytes)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", ports
        finally:
            server.shutdown()


ERROR = b'{"error": {"message": "on fire"}}'
ERROR_EVENT = b"data: " + ERROR + b"\n\n"
# Either backend can read this one.
TEXT_EVENT = b'data: {"text": "a", "meta_info": {}, "choices": [{"text": "a"}]}\n\n'
# How the server answers, and what the error must say.
FAULTS = {
    "500": (lambda handler: handler.reply(500, ERROR), "500: on fire"),
    "dropped": (lambda handler: handler.stream(TEXT_EVENT, missing_bytes=99), "failed"),
    "ended early": (lambda handler: handler.stream(TEXT_EVENT), "ended"),
    "error event": (lambda handler: handler.stream(TEXT_EVENT + ERROR_EVENT), "on fire"),
    "not JSON": (lambda handler: handler.reply(200, b"<html>"), "failed"),
    "silent": (lambda handler: handler.rfile.read(1), "in time"),
}


def connect(kind, url, **options):
    if kind == "runtime":
        return rl.RuntimeEndpoint(url, api_key="none", **options)
    return rl.OpenAI("m", base_url=url, api_key="none", **options)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", ["runtime", "openai"])
def test_a_failing_server_ends_every_variable_and_leaves_no_thread(fault, kind):
    answer, cause = FAULTS[fault]
    errors = []

    @rl.function
    def program(s):
        s += "the" + rl.gen("x") + rl.gen("queued")
        forks = s.fork(2)
        forks += rl.gen("y")
        for read in (
            lambda: s["x"],
            lambda: s["queued"],
            forks.join,
            lambda: list(s.text_iter("x")),
        ):
            with pytest.raises(rl.BackendError, match=cause) as caught:
                read()
            errors.append(caught.value)

    threads_before = set(threading.enumerate())
    timeout = 0.5 if fault == "silent" else 60
    with mock_server(answer) as (url, ports), connect(kind, url, timeout=timeout) as backend:
        state = program.run(backend=backend, stream=True)
        assert {state.error()} == set(errors)
        assert len(errors) == 4
        assert len(ports) == 1
    eventually(lambda: set(threading.enumerate()) <= threads_before)


def test_connections_are_reused_a_429_is_tried_again_and_an_ignored_schema_is_noticed():
    statuses = iter([200, 429])

    def answer(handler):
        reply = {"choices": [{"text": "prose", "finish_reason": "stop"}]}
        handler.reply(next(statuses, 200), json.dumps(reply).encode())

    with mock_server(answer) as (url, ports), connect("openai", url) as backend:
        for _ in range(3):
            assert run(backend, "a" + rl.gen("x"))["x"] == "prose"
        assert "did not hold its reply" in str(run(backend, "a" + rl.gen(dtype=Pet)).error())
    assert len(ports) == 5
    assert len(set(ports)) == 1


class Echo(Backend):
    """Answers with the prompt, once ``together`` requests are open."""

    _template = _score = flush_cache = None

    def __init__(self, together=1):
        super().__init__()
        self.barrier = asyncio.Barrier(together)
        self.most_threads = 0

    async def _generate(self, source, options, on_text):
        self.most_threads = max(self.most_threads, threading.active_count())
        await self.barrier.wait()
        return Result(source.text, meta={})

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


@pytest.mark.parametrize(("kind", "new_threads"), [("plain", 256), ("async", 0)])
def test_ten_thousand_programs_use_few_threads_and_each_runs_once(kind, new_threads):
    numbers = range(10_000)
    ran = []

    def plain(s, i):
        ran.append(i)
        s += str(i) + rl.gen("x")
        return s["x"]

    async def awaited(s, i):
        return await plain(s, i)

    program = rl.function(plain if kind == "plain" else awaited)
    with Echo() as backend:
        threads = threading.active_count()
        states = program.run_batch(zip(numbers), backend=backend)
    assert [state.ret_value for state in states] == list(map(str, numbers))
    assert Counter(ran) == Counter(numbers)
    assert backend.most_threads <= threads + new_threads
