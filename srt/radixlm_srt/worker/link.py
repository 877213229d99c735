"""A worker's end of the socket to the process that started it."""

import os
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

import msgspec

from ..common.messages import Failed, FromCore


class Link:
    """The core's end of its socket to the frontend. Any thread may send."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._lock = threading.Lock()

    def send(self, message: FromCore) -> None:
        with self._lock:
            self.connection.send_bytes(msgspec.msgpack.encode(message))

    def fail(self, cause: str) -> NoReturn:
        """Send the cause, and end the process at once.

        Nothing is unwound, since the main thread may be stuck in the device or in a collective.
        """
        with suppress(OSError):
            self.send(Failed(cause))
        os._exit(1)
