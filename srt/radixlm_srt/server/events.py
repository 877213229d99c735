"""Writes server-sent events as OpenAI does: one JSON value in each, and [DONE] at the end."""

from collections.abc import Iterable

import orjson

from ..api.errors import ApiError
from ..api.service import Json

HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # keeps nginx from collecting the events
)
DONE = b"data: [DONE]\n\n"


def encode_events(events: Iterable[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % orjson.dumps(event) for event in events)


def error_events(error: Exception) -> bytes:
    """The end of a stream that fails after its status has been sent."""
    return encode_events([ApiError.of(error).body()]) + DONE
