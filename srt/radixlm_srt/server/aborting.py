"""Finds running requests by their ids, for /abort_request."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..api.body import Body
from ..api.errors import ApiError
from ..api.service import Json, Service
from ..common.errors import RequestError

# Ends what an id stands for in one request, or with None all of it. Says whether anything ran.
Abort = Callable[[str | None], bool]


class AbortBody(Body, kw_only=True):
    rid: str | None = None
    abort_all: bool = False


class OpenRequests:
    """The requests that are being answered. Only the event loop may call it."""

    def __init__(self) -> None:
        self._aborts: set[Abort] = set()

    @contextmanager
    def listing(self, abort: Abort) -> Iterator[None]:
        self._aborts.add(abort)
        try:
            yield
        finally:
            self._aborts.remove(abort)

    def abort_request(self, service: Service, fields: Json) -> Json:
        """End the requests that have an id, or all. One that has ended already is no error."""
        body = service.read(fields, AbortBody)
        if bool(body.rid) == body.abort_all:
            raise RequestError("Give either rid, or abort_all: true", "rid")
        return {"aborted": sum(abort(body.rid or None) for abort in self._aborts)}


def aborted_error() -> ApiError:
    """For an API that has no other way to say so. It is not a 5xx, which clients try again."""
    return ApiError(400, "The request was ended by /abort_request", code="request_aborted")
