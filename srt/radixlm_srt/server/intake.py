"""Takes requests in: refuses them when the queue is full, and keeps slow work off the loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from ..api.body import parse_json
from ..api.errors import queue_full
from ..api.service import Json, Prepared, Service
from .http import read_body
from .inline import Inline

# Far more than there are processors, since a thread may only be waiting for a grammar's verdict.
THREADS = 64

T = TypeVar("T")


class Intake:
    """The way in for every request with a body. Only the event loop may call it."""

    def __init__(self, service: Service, max_queue: int) -> None:
        self.core = service.frontend.core
        self._service = service
        self._max_queue = max_queue
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="radixlm-intake")
        self._in_threads = 0

    def check_room(self, choices: int) -> None:
        """Refuse a request of so many choices if the queue cannot hold them."""
        # Requests that wait for a thread are in the queue too, or overload would pile up there.
        taken = self.core.open_jobs + self._in_threads
        if taken == 0:  # An idle server takes any valid request, or a large one could never run.
            return
        if taken + choices > self.core.ready.limits.max_running + self._max_queue:
            raise queue_full()

    def admit(self, call: Prepared, arrival: float) -> None:
        """Refuse a prepared request that the queue cannot hold, or else start its clock."""
        self.check_room(len(call.choices))
        for choice in call.choices:
            choice.arrival = choice.waiting_since = arrival

    async def handle(
        self, request: Request, handler: Callable[[Service, Json], T], inline: Inline
    ) -> T:
        """Read a request's body, and run the handler on its fields."""
        data = await read_body(request)
        if len(data) > inline.most_bytes:
            return await self.in_thread(lambda: handler(self._service, parse_json(data)))
        fields = parse_json(data)
        if inline.is_quick(fields):
            return handler(self._service, fields)
        return await self.in_thread(lambda: handler(self._service, fields))

    async def in_thread(self, work: Callable[[], T]) -> T:
        self.check_room(choices=1)
        self._in_threads += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        finally:
            self._in_threads -= 1
