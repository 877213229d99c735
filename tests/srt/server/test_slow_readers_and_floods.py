"""A reader that stops, and more requests than the queue holds, against an app in this process."""

import asyncio
import json
import threading

import pytest

from radixlm_srt.server.app import create_app
from radixlm_srt.server.config import ServerConfig
from serving import eventually

SHORT = {"prompt": "the", "max_tokens": 5, "temperature": 0}
LONG_STREAM = {"prompt": "the", "max_tokens": 300, "ignore_eos": True, "stream": True}


def post_completion(app, body, send):
    """Call the app as a server would. ``send`` is given each message of the response."""
    scope = {
        "type": "http",
        "method": "POST",
        "path": "/v1/completions",
        "query_string": b"",
        "headers": [],
    }
    incoming = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    return app(scope, incoming.get, send)


@pytest.fixture
def frontend(tiny_engine, monkeypatch):
    monkeypatch.setattr(tiny_engine._frontend.core, "observer", None)  # An app sets it.
    return tiny_engine._frontend


def test_a_reader_that_stops_holds_up_no_one_and_then_gets_the_rest_in_one_event(frontend):
    app = create_app(frontend, ServerConfig())
    bodies = []
    other_response = asyncio.Queue()

    async def stall_at_first(message):
        bodies.append(message.get("body"))
        if len(bodies) == 1:
            await post_completion(app, SHORT, other_response.put)
            await asyncio.to_thread(eventually, lambda: not frontend.core.open_jobs)

    asyncio.run(post_completion(app, LONG_STREAM, stall_at_first))
    assert other_response.get_nowait()["status"] == 200
    assert [body.count(b"data: ") for body in bodies[1:]] == [1, 1]
    assert b'"length"' in bodies[1]


def test_requests_that_wait_to_be_tokenised_count_against_the_queue(frontend, monkeypatch):
    app = create_app(frontend, ServerConfig(max_queue=2))
    room = frontend.limits.max_running + 2
    statuses = []
    gate = threading.Event()
    encode = frontend.tokenizer.encode

    def encode_once_the_gate_opens(*given):
        gate.wait(10)
        return encode(*given)

    async def send(message):
        statuses.append(message.get("status"))
        if statuses.count(429) == 5:
            gate.set()

    async def flood():
        body = SHORT | {"max_tokens": 1, "user": "x" * 5000}
        await asyncio.gather(*(post_completion(app, body, send) for _ in range(room + 5)))

    monkeypatch.setattr(frontend.tokenizer, "encode", encode_once_the_gate_opens)
    asyncio.run(flood())
    assert statuses.count(200) == room
    assert statuses.count(429) == 5
