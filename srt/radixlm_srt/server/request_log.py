"""Gives each request an id, and logs those that fail. No line holds a request's text."""

import logging
import re
import time
import uuid
from contextlib import suppress

import orjson
from starlette.types import ASGIApp, Message, Receive, Scope, Send

ID_HEADER = b"x-request-id"
ID_KEY = "radixlm.request_id"  # in a request's scope
USABLE_ID = re.compile(rb"[!-~]{1,128}")  # It goes into a header and a log line as it is.
# An error quotes what the client sent: in quotes, after a template's refusal, from a place in its
# schema on, or on later lines.
QUOTATION = re.compile(r"""(?<!\w)(['"`])(\\.|(?!\1)[^\\])*(?<! )\1(?!\w)""")
QUOTE_MARK = re.compile(r"""(?<!\w)['"`]|['"`](?!\w)""")  # and not an apostrophe
UNQUOTED = re.compile(r"(?<=refused the messages:).*|#/.*")
TYPE_NAME = re.compile(r"(Expected|got) `([a-z |]+)`")  # These quotes are msgspec's own.
LONGEST_CAUSE = 300  # characters
LONGEST_PATH = 200

logger = logging.getLogger("radixlm")
access_logger = logging.getLogger("radixlm.access")


def request_id(scope: Scope) -> str:
    return str(scope.get(ID_KEY, ""))


def log_failure(scope: Scope, status: int, message: str) -> None:
    level = logging.ERROR if status >= 500 else logging.WARNING
    cause = _printable(_without_quotations(message))
    logger.log(level, "%d %s id=%s: %s", status, _method_and_path(scope), request_id(scope), cause)


def _without_quotations(message: str) -> str:
    """The first line, less what it quotes. If its marks do not pair up, it ends at the first."""
    line, _, _ = message[:LONGEST_CAUSE].partition("\n")
    line = TYPE_NAME.sub(r"\1 \2", UNQUOTED.sub("…", line))
    cause = QUOTATION.sub("…", line)
    if QUOTE_MARK.search(cause):
        return QUOTE_MARK.split(line)[0] + "…"
    return cause


def _method_and_path(scope: Scope) -> str:
    return f"{scope['method']} {_printable(scope['path'][:LONGEST_PATH])}"


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


class LogRequests:
    """Takes the client's id or makes one, and returns it. With ``access``, logs every request."""

    def __init__(self, app: ASGIApp, access: bool) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        given = dict(scope["headers"]).get(ID_HEADER, b"")
        own_id = given if USABLE_ID.fullmatch(given) else uuid.uuid4().hex.encode()
        scope[ID_KEY] = own_id.decode()
        began = time.perf_counter()
        status = 500  # unless a reply begins

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                # A replica's reply has one already.
                headers = [pair for pair in message.get("headers", ()) if pair[0] != ID_HEADER]
                message["headers"] = [*headers, (ID_HEADER, own_id)]
            elif status >= 400 and not message.get("more_body"):
                log_failure(scope, status, _message_in(message.get("body", b"")))
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            log_failure(scope, 500, f"{type(error).__name__}: {error}")
            raise
        finally:
            if self._access:
                _log_access(scope, status, seconds=time.perf_counter() - began)


def _message_in(body: bytes) -> str:
    """The message of an error in any of the APIs' shapes, or else the body as it is."""
    with suppress(ValueError, LookupError, TypeError):
        return str(orjson.loads(body)["error"]["message"])
    return body.decode(errors="replace")


def _log_access(scope: Scope, status: int, seconds: float) -> None:
    client, _ = scope.get("client") or ("-", 0)
    request = _method_and_path(scope)
    access_logger.info("%s %s %d %.3f s id=%s", client, request, status, seconds, request_id(scope))
