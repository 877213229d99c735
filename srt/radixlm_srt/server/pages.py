"""Keeps web pages from using a server that has no key and listens on loopback.

Any page can make its browser send requests to 127.0.0.1. CORS only hides the replies, and not even
those from a page whose own name has been made to resolve there (DNS rebinding). The Host header
alone cannot decide, since a reverse proxy passes on a public one too. So this goes by the headers
that a browser adds, and that a page cannot take away.
"""

import ipaddress
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ..api.errors import ApiError
from .http import error_response, route_path

EVERY_ADDRESS = ("", "0.0.0.0", "::")
# A browser sends one of these with any request but a GET or a HEAD.
BROWSER_HEADERS = frozenset({b"origin", b"sec-fetch-site"})
NOT_BROWSERS = ("PowerShell", "compatible;")  # Their User-Agent begins as a browser's does.
UNNAMED_PAGE = "null"  # as browsers write an origin that they withhold


class RefusePages:
    """Answers 403 to what a browser sends for a page whose origin is not allowed."""

    def __init__(self, app: ASGIApp, allowed: Sequence[str]) -> None:
        self._app = app
        self._allowed = frozenset(allowed)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        page = self._foreign_page(scope) if scope["type"] == "http" else None
        if page is None:
            await self._app(scope, receive, send)
            return
        message = (
            "This server has no API key, so it refuses web pages. This one's origin is "
            f"{page!r:.200}. Name it with --allow-origin, or set --api-key."
        )
        refusal = error_response(
            ApiError(403, message, code="origin_not_allowed"), route_path(scope)
        )
        await refusal(scope, receive, send)

    def _foreign_page(self, scope: Scope) -> str | None:
        """The origin of the page that sent a request, if there is one and it must be refused."""
        may_lack_origin = scope["method"] in ("GET", "HEAD")
        if not may_lack_origin and BROWSER_HEADERS.isdisjoint(dict(scope["headers"])):
            return None
        # Ray's proxy may listen on other addresses, whatever our own settings say.
        address, port = scope.get("server") or ("localhost", None)
        if not _is_loopback(address):
            return None

        headers = Headers(scope=scope)
        host = headers.get("host", "localhost")
        own = [f"http://{host}", f"https://{host}"]
        origins = _possible_origins(headers, own, port)
        if not origins or not self._allowed.isdisjoint(origins):
            return None
        origin = origins[0]
        name, _ = _split(origin)
        is_own_page = origin in own and _is_loopback(name)
        return None if is_own_page else origin


def _possible_origins(headers: Headers, own: list[str], port: int | None) -> list[str]:
    """Where the page that sent a request is from. Empty if no page did."""
    if "origin" in headers:
        return [headers["origin"]]
    site = headers.get("sec-fetch-site")
    if site == "none":  # The user typed the address.
        return []
    if site == "same-origin":
        return own
    if site is not None:
        return [_referring_origin(headers)]

    # Over plain HTTP, browsers send Sec-Fetch-Site only to names that they know to be loopback.
    name, named_port = _split(own[0])
    if _is_loopback(name):  # Then only an old browser leaves it out.
        is_from_page = "referer" in headers and _names_a_browser(headers)
        return [_referring_origin(headers)] if is_from_page else []
    # Firefox lets a page change User-Agent, but Accept-Language stays. Some other clients send
    # that too: Node's comes with Sec-Fetch-Mode, and through a proxy the port is another.
    has_language = "accept-language" in headers and "sec-fetch-mode" not in headers
    if _names_a_browser(headers) or (has_language and (named_port or 80) == port):
        return [_referring_origin(headers)] if "referer" in headers else own
    return []


def _names_a_browser(headers: Headers) -> bool:
    agent = headers.get("user-agent", "")
    return agent.startswith("Mozilla/") and not any(word in agent for word in NOT_BROWSERS)


def _referring_origin(headers: Headers) -> str:
    scheme, found, rest = headers.get("referer", "").partition("://")
    return f"{scheme}://{rest.partition('/')[0]}" if found else UNNAMED_PAGE


def _split(origin: str) -> tuple[str, int | None]:
    """An origin's host name and port. One that is malformed has neither."""
    try:
        parts = urlsplit(origin)
        return parts.hostname or "", parts.port
    except ValueError:
        return "", None


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
