"""Reads server-sent events whose data is JSON, as OpenAI's API and radixlm's own send them."""

from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any

import orjson

if TYPE_CHECKING:
    import aiohttp

DATA_FIELD = b"data:"
END_MARK = b"[DONE]"


async def read_events(content: "aiohttp.StreamReader") -> AsyncGenerator[Any, None]:
    """Yield the parsed data of each event as it arrives, until the response ends.

    Each event's data must be one line. Data that is not JSON raises `orjson.JSONDecodeError`,
    which is a `ValueError`. An event that reports an error is yielded like any other.
    """
    unfinished_line = b""
    # The lines are split here because the reader's own readline() refuses a long one.
    async for received in content.iter_any():
        *lines, unfinished_line = (unfinished_line + received).split(b"\n")
        for line in lines:
            if line.startswith(DATA_FIELD):
                data = line.removeprefix(DATA_FIELD).strip()
                if data != END_MARK:
                    yield orjson.loads(data)
