"""Sends the runtime an image's file only when it says that it lacks it.

A call names its images by their hashes. So forks, later turns and other runs send no file again,
and a server that has restarted or forgotten one gets it anew.
"""

import asyncio
import time
from collections import OrderedDict

from .. import bridge
from ..bridge import OnEvent
from ..errors import BackendError
from ..ir import Json, Picture
from .base import Post

TRIES = 3  # A replica may start, or forget a file, between an upload and the call.
REMEMBERED = 1024  # uploads, so that calls which were refused together make only one


class Uploads:
    """Wraps a backend's `Post`. All of it runs on the backend's loop."""

    def __init__(self, post: Post) -> None:
        self._post = post
        self._lock = asyncio.Lock()
        self._sent_at: OrderedDict[tuple[str, str], float] = OrderedDict()  # by salt and image

    async def post(self, name: str, fields: Json, on_event: OnEvent) -> None:
        # A chain's later links are not tried again: each is then sent by itself.
        first_call = fields["links"][0]["fields"] if name == "chain" else fields
        pictures: list[Picture] = first_call.get("images", [])
        if not pictures:
            return await self._post(name, fields, on_event)
        has_begun = False

        def on_own_event(event: Json) -> None:
            nonlocal has_begun
            has_begun = True
            on_event(event)

        for _ in range(TRIES - 1):
            asked_at = time.monotonic()
            try:
                return await self._post(name, fields, on_own_event)
            except BackendError as error:
                lacking = [each for each in pictures if bridge.says_lacking(str(error), each)]
                if has_begun or not lacking:
                    raise
            for picture in dict.fromkeys(lacking):
                await self._send(picture, fields.get("cache_salt", ""), asked_at)
        return await self._post(name, fields, on_event)

    async def _send(self, picture: Picture, salt: str, unless_sent_after: float) -> None:
        key = (salt, str(picture))
        async with self._lock:
            if self._sent_at.get(key, 0) > unless_sent_after:
                return
            await self._post(
                "image", {"file": picture.file, "cache_salt": salt}, lambda reply: None
            )
            self._sent_at[key] = time.monotonic()
            self._sent_at.move_to_end(key)
            if len(self._sent_at) > REMEMBERED:
                self._sent_at.popitem(last=False)
