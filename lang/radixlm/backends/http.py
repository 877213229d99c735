"""Posts JSON over pooled connections, and reads the reply whole or as server-sent events."""

import asyncio
import random
import resource
import ssl
import time
from contextlib import aclosing, suppress
from http import HTTPStatus
from typing import Any

import aiohttp
import orjson

from .. import bridge
from ..bridge import OnEvent
from ..errors import BackendError
from ..ir import Json
from .loop import LoopThread

CONNECTIONS = 512
CONNECT_SECONDS = 30
BUSY_SECONDS = 60  # for which a 429 is tried again
RETRY_SECONDS = (0.5, 1.5)  # the range of the pause before each new try
QUOTED_BYTES = 500  # of an error's body that is not in OpenAI's format
JSON_OPTIONS = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY


class HttpClient:
    """One pool of connections, which lives on ``loop`` and closes with it.

    ``verify`` is a file of CA certificates. ``timeout`` is the longest silence on a request.
    """

    def __init__(
        self,
        url: str,
        loop: LoopThread,
        *,
        api_key: str | None,
        timeout: float | None,
        verify: str | None = None,
    ) -> None:
        if not isinstance(url, str) or not url.startswith(("http://", "https://")):
            raise ValueError(f"base_url must begin with http:// or https://, not be {url!r}")
        self.url = url.rstrip("/")
        self._timeout = timeout
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._tls = ssl.create_default_context(cafile=verify) if verify else None
        self._session: aiohttp.ClientSession | None = None
        loop.cleanups.append(self._close)

    async def post(self, url: str, fields: Json, on_event: OnEvent) -> None:
        """Send a request, and hand ``on_event`` its reply, or each event of that.

        Cancelling this closes the connection, which stops the request on the server.
        """
        try:
            await self._post_until_taken(url, orjson.dumps(fields, option=JSON_OPTIONS), on_event)
        except TimeoutError as error:
            raise BackendError(f"{url} did not answer in time (timeout={self._timeout})") from error
        except (
            aiohttp.ClientError,
            OSError,
            orjson.JSONDecodeError,
            orjson.JSONEncodeError,
        ) as error:
            raise BackendError(f"The request to {url} failed: {error}") from error

    async def _post_until_taken(self, url: str, data: bytes, on_event: OnEvent) -> None:
        """Try again while the server is busy. A spent quota is a 429 too, but does not pass."""
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            async with self._connect().post(url, data=data) as response:
                if response.status == HTTPStatus.OK:
                    await _read_reply(response, on_event)
                    return
                body = await response.read()
                is_busy = response.status == HTTPStatus.TOO_MANY_REQUESTS and b"quota" not in body
                if not is_busy or time.monotonic() > deadline:
                    raise BackendError(f"{url} answered {response.status}: {_error_message(body)}")
            await asyncio.sleep(random.uniform(*RETRY_SECONDS))

    def _connect(self) -> aiohttp.ClientSession:
        """The session, made at its first use because that must happen on the loop."""
        if self._session is None:
            # No limit on the whole request: it may rightly wait for a connection, or stream long.
            timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=self._timeout)
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=_connection_limit(), ssl=self._tls or True),
                headers=self._headers,
                timeout=timeout,
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._session

    async def _close(self) -> None:
        if self._session:
            await self._session.close()


def _connection_limit() -> int:
    """The pool's size, which takes at most half of the files that the process may open."""
    open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if open_files < 0:  # unlimited
        return CONNECTIONS
    return min(CONNECTIONS, open_files // 2)


async def _read_reply(response: aiohttp.ClientResponse, on_event: OnEvent) -> None:
    if response.content_type != "text/event-stream":
        on_event(orjson.loads(await response.read()))
        return
    async with aclosing(bridge.read_events(response.content)) as events:
        async for event in events:
            if event.get("error"):
                message = _error_message(orjson.dumps(event))
                raise BackendError(f"{response.url} failed in mid-stream: {message}")
            on_event(event)


def _error_message(body: bytes) -> Any:
    """The message of an error in OpenAI's format, or else the beginning of the body."""
    with suppress(ValueError, LookupError, TypeError):
        return orjson.loads(body)["error"]["message"]
    return body[:QUOTED_BYTES].decode(errors="replace")
