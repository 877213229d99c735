"""Writes server-sent events as OpenAI does: one JSON value in each, and [DONE] at the end."""

from collections.abc import Iterable

from ..api.errors import ApiError
from ..api.json_pieces import encode
from ..api.service import Json

HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # keeps nginx from collecting the events
)
DONE = b"data: [DONE]\n\n"


def event_pieces(events: Iterable[Json]) -> list[bytes]:
    pieces = []
    for event in events:
        pieces += [b"data: ", *encode(event), b"\n\n"]
    return pieces


def encode_events(events: Iterable[Json]) -> bytes:
    return b"".join(event_pieces(events))


def error_events(error: Exception) -> bytes:
    """The end of a stream that fails after its status has been sent."""
    return encode_events([ApiError.of(error).body()]) + DONE
