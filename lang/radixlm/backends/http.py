"""JSON over pooled connections, whole or as server-sent events."""

import asyncio
import random
import resource
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import aiohttp
import orjson

from ..errors import BackendError
from ..ir import Json
from .loop import LoopThread

CONNECTIONS = 512
CONNECT_SECONDS = 30
BUSY_SECONDS = 60  # for which a 429 is tried again


class HttpClient:
    def __init__(
        self, url: str, api_key: str | None, verify: str | None, timeout: float | None, loop: LoopThread
    ) -> None:
        if not isinstance(url, str) or not url.startswith(("http://", "https://")):
            raise ValueError(f"base_url must begin with http:// or https://, not be {url!r}")
        self.url, self._timeout = url.rstrip("/"), timeout
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self._tls = ssl.create_default_context(cafile=verify) if verify else None
        self._session: aiohttp.ClientSession | None = None
        loop.cleanups.append(self._close)

    async def post(self, url: str, fields: Json, on_event: Callable[[Json], None]) -> None:
        """Cancelling this closes the connection, which stops the request on the server."""
        deadline = time.monotonic() + BUSY_SECONDS
        try:
            data = orjson.dumps(fields, option=orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY)
            while True:
                async with self._connect().post(url, data=data) as response:
                    if response.status == 200:
                        return await _read(response, on_event)
                    body = await response.read()
                    if response.status != 429 or b"quota" in body or time.monotonic() > deadline:
                        raise BackendError(f"{url} answered {response.status}: {_message(body)}")
                await asyncio.sleep(random.uniform(0.5, 1.5))
        except TimeoutError as error:
            raise BackendError(f"{url} did not answer in time (timeout={self._timeout})") from error
        except (aiohttp.ClientError, OSError, orjson.JSONDecodeError, orjson.JSONEncodeError) as error:
            raise BackendError(f"The request to {url} failed: {error}") from error

    def _connect(self) -> aiohttp.ClientSession:
        if self._session is None:
            files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            limit = CONNECTIONS if files < 0 else min(CONNECTIONS, files // 2)
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=limit, ssl=self._tls or True),
                headers=self._headers,
                # No limit on the whole: a request may rightly wait for a connection, or stream for long.
                timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=self._timeout),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._session

    async def _close(self) -> None:
        if self._session:
            await self._session.close()


async def _read(response: aiohttp.ClientResponse, on_event: Callable[[Json], None]) -> None:
    if response.content_type != "text/event-stream":
        return on_event(orjson.loads(await response.read()))
    held = b""
    async for data in response.content.iter_any():  # Its own readline() refuses a long line.
        *lines, held = (held + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (line := line[5:].strip()) != b"[DONE]":
                if (event := orjson.loads(line)).get("error"):
                    raise BackendError(f"{response.url} failed in mid-stream: {_message(line)}")
                on_event(event)


def _message(body: bytes) -> Any:
    with suppress(ValueError, LookupError, TypeError):
        return orjson.loads(body)["error"]["message"]
    return body[:500].decode(errors="replace")
