"""The caller's handle on requests whose outputs come in parts."""

import weakref
from collections.abc import AsyncIterator, Iterator
from typing import Self

from ..common.outputs import Output
from .mailbox import Mailbox


class Stream:
    """Iterate over it, with ``for`` or ``async for``, to get each choice's `Output` in parts.

    Leaving the loop or a ``with`` block early, or dropping it, aborts the requests. It has one
    reader; `abort` may be called from anywhere.
    """

    def __init__(self, mailbox: Mailbox, owner: object) -> None:
        self._mailbox = mailbox
        self._owner = owner  # Keeps the engine alive: it ends when nothing refers to it.
        weakref.finalize(self, mailbox.abort)

    def abort(self) -> None:
        """Stop what is still running. Those choices end with the finish reason ``abort``."""
        self._mailbox.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()

    def __iter__(self) -> Iterator[Output]:
        with self:
            while outputs := self._mailbox.get(whole=False):
                yield from outputs

    async def __aiter__(self) -> AsyncIterator[Output]:
        with self:
            while outputs := await self._mailbox.get_async(whole=False):
                for output in outputs:
                    yield output
