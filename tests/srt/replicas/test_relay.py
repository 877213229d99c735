"""The front's relay, with a fake in place of Ray's handle."""

import asyncio
import itertools
from collections import Counter
from unittest import mock

import httpx
import pytest

pytest.importorskip("ray.serve")

from radixlm_srt.replicas import relay
from radixlm_srt.replicas.forwarding import Forwarded, ReplyChunk
from radixlm_srt.replicas.front import Front
from radixlm_srt.replicas.routing_key import RoutingKey
from radixlm_srt.server.config import ServerConfig


class Replies:
    """Gives the chunks, and then nothing."""

    def __init__(self, chunks):
        self.chunks = iter(chunks)
        self.cancelled = asyncio.Event()
        self.cancel = self.cancelled.set

    async def __anext__(self):
        await asyncio.sleep(0)
        chunk = next(self.chunks, None)
        if chunk is None:
            await asyncio.Future()  # for ever
        return chunk


def relayed(tries):
    """What a client is sent if it reads nothing until every try has been cancelled."""
    sent = []
    handle = mock.Mock()
    handle.options().remote.side_effect = tries

    async def send(message):
        for replies in tries:
            await replies.cancelled.wait()
        sent.append(message)

    async def run():
        traffic = relay.Traffic(handle)
        response = relay.Relay(traffic, Forwarded("POST", "/generate"), RoutingKey())
        await response(scope={}, receive=asyncio.Future, send=send)  # The client never hangs up.
        assert not traffic.relays and not traffic.waiting and not traffic.unanswered

    asyncio.run(run())
    head, *rest = sent
    return head["status"], b"".join(message["body"] for message in rest)


def test_a_reader_that_is_far_behind_is_cut_off_with_an_error_and_its_request_ended():
    chunk = ReplyChunk(b"data: %b\n\n" % (b"1" * 2**20), more=True, status=200)
    status, body = relayed([Replies(itertools.repeat(chunk))])
    assert status == 200
    assert relay.MOST_UNSENT < len(body) < relay.MOST_UNSENT + 2 * len(chunk.body)
    *_, error, done, _ = body.split(b"\n\n")
    assert b"The client is over 16 MiB behind" in error and done == b"data: [DONE]"


def test_with_no_replica_up_a_request_is_tried_twice_and_gets_a_503(monkeypatch):
    monkeypatch.setattr(relay, "ANSWER_SECONDS", 0.01)
    status, body = relayed([Replies([]), Replies([])])
    assert status == 503 and b"No replica answered in time" in body


def test_a_burst_in_one_turn_of_the_loop_fills_the_queue_and_the_rest_get_429s():
    handle = mock.Mock()
    whole_reply = ReplyChunk(b"{}", more=False, status=200)
    handle.options().remote.side_effect = lambda *_: Replies([whole_reply])

    async def run():
        transport = httpx.ASGITransport(Front(handle, ServerConfig(max_queue=4)).app)
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            for _ in range(2):  # The first must leave all its room to the second.
                burst = [client.post("/generate", json={}) for _ in range(100)]
                replies = await asyncio.gather(*burst)
                assert Counter(reply.status_code for reply in replies) == {200: 68, 429: 32}

    asyncio.run(run())


def test_the_front_takes_anthropic_s_key_and_fails_in_its_shape():
    handle = mock.Mock()
    handle.options().remote.side_effect = TimeoutError

    async def post(key):
        front = Front(handle, ServerConfig(api_key="right"))
        transport = httpx.ASGITransport(front.app)
        async with httpx.AsyncClient(transport=transport, base_url="http://front") as http:
            reply = await http.post("/v1/messages", json={}, headers={"x-api-key": key})
        assert reply.json()["type"] == "error"
        return reply.status_code, reply.json()["error"]["type"]

    assert asyncio.run(post("wrong")) == (401, "authentication_error")
    assert asyncio.run(post("right")) == (503, "overloaded_error")
