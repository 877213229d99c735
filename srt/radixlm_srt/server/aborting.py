"""Finds running requests by their ids, for /abort_request."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from ..api.body import Body
from ..api.service import Json, Service
from ..common.errors import RequestError
from ..frontend.choice import Choice
from ..frontend.mailbox import Mailbox

Named = Mapping[str, Sequence[Choice]]  # a request's choices, by each id that stands for them


class AbortBody(Body, kw_only=True):
    rid: str | None = None
    abort_all: bool = False


class OpenRequests:
    """The requests that are being answered. Only the event loop may call it."""

    def __init__(self) -> None:
        self._named: dict[Mailbox, Named] = {}

    @contextmanager
    def listing(self, mailbox: Mailbox, named: Named) -> Iterator[None]:
        self._named[mailbox] = named
        try:
            yield
        finally:
            del self._named[mailbox]

    def abort_request(self, service: Service, fields: Json) -> Json:
        """End the requests that have an id, or all. One that has ended already is no error."""
        body = service.read(fields, AbortBody)
        if bool(body.rid) == body.abort_all:
            raise RequestError("Give either rid, or abort_all: true", "rid")
        count = 0
        for mailbox, named in self._named.items():
            choices = named.get(body.rid, ()) if body.rid else mailbox.choices
            running = [choice for choice in choices if not choice.finish_reason]
            if running:
                mailbox.abort_some(running)
                count += 1
        return {"aborted": count}
