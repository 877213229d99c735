"""The parser of server-sent events."""

import asyncio

import pytest

from radixlm_srt.common.event_stream import read_events


class Content:
    """A response's body, which arrives in the given chunks."""

    def __init__(self, chunks):
        self.unread = list(chunks)

    async def iter_any(self):
        while self.unread:
            yield self.unread.pop(0)


def events_in(*chunks):
    async def collect():
        return [event async for event in read_events(Content(chunks))]

    return asyncio.run(collect())


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_events_do_not_depend_on_where_the_body_is_cut(newline):
    lines = [
        *(": a comment", ""),
        *("event: text", 'data: {"text": "🦉"}', ""),
        *('data:{"error": "data: [DONE]"}', ""),
        *("data: [DONE]", ""),
    ]
    body = "".join(line + newline for line in lines).encode()
    for cut in range(len(body) + 1):
        assert events_in(body[:cut], body[cut:]) == [{"text": "🦉"}, {"error": "data: [DONE]"}]


def test_an_event_is_given_before_more_is_read():
    content = Content([b"data: 1\n\n", b"data: 2\n\n"])

    async def first():
        return await anext(read_events(content))

    assert asyncio.run(first()) == 1
    assert content.unread == [b"data: 2\n\n"]


def test_a_line_may_be_long():
    chunks = [b"x" * 100_000] * 10
    assert events_in(b'data: "', *chunks, b'"\n\n') == ["x" * 1_000_000]


def test_a_line_that_never_ends_is_dropped():
    assert events_in(b"data: 1\n\ndata: 2") == [1]


def test_data_that_is_not_json_is_an_error():
    with pytest.raises(ValueError):
        events_in(b"data: <html>\n\n")
