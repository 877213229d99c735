"""Writes server-sent events and errors, in the dialect of the API that a path belongs to."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..api.anthropic.errors import error_body as anthropic_error
from ..api.errors import ApiError
from ..api.json_pieces import encode
from ..api.responses.writer import error_event as responses_error
from ..api.service import Json

HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # keeps nginx from collecting the events
)


class Dialect(NamedTuple):
    """What the APIs do differently on the wire. In all, an event's data is one JSON value."""

    error_body: Callable[[ApiError], Json]
    error_event: Callable[[ApiError], Json]
    names_events: bool  # by their `type`
    done: bytes  # follows a stream's last event

    def event_pieces(self, events: Iterable[Json]) -> list[bytes]:
        pieces = []
        for event in events:
            if self.names_events:
                pieces.append(b"event: %b\n" % event["type"].encode())
            pieces += [b"data: ", *encode(event), b"\n\n"]
        return pieces

    def ending(self, last_events: Iterable[Json]) -> bytes:
        return b"".join(self.event_pieces(last_events)) + self.done


OPENAI = Dialect(ApiError.body, ApiError.body, names_events=False, done=b"data: [DONE]\n\n")
RESPONSES = Dialect(ApiError.body, responses_error, names_events=True, done=b"")
ANTHROPIC = Dialect(anthropic_error, anthropic_error, names_events=True, done=b"")


def dialect_of(path: str) -> Dialect:
    if path.startswith("/v1/messages"):
        return ANTHROPIC
    return RESPONSES if path.startswith("/v1/responses") else OPENAI


def error_events(error: Exception, path: str) -> bytes:
    """The end of a stream that fails after its status has been sent."""
    dialect = dialect_of(path)
    return dialect.ending([dialect.error_event(ApiError.of(error))])
