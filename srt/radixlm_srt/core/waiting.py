"""The order in which waiting requests are admitted."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterator
from math import inf
from operator import attrgetter

from .request import Request

WINDOW = 256  # requests matched against the tree in one round, so that a long queue costs little
PATIENCE = 32  # admissions that may pass the oldest request before it goes first
OVERDUE = 2  # times the queue's peak length: after so many admissions, a request outranks any cached prefix
ORDER = attrgetter("order")


class WaitingQueue:
    """By priority, then longest cached prefix, then arrival; but a request is passed only so often."""

    def __init__(self, match_length: Callable[[Request], int]) -> None:
        self._match_length = match_length
        # The longest waiting first, each with the count of admissions at its arrival.
        self._requests: OrderedDict[Request, int] = OrderedDict()
        self._ranked: list[Request] = []  # by priority and arrival
        self._passed = self._admissions = 0
        self._peak = 0  # length, since the queue was last empty

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, request: Request) -> None:
        self._peak = max(self._peak, len(self) + 1) if self._requests else 1
        self._requests[request] = self._admissions
        insort(self._ranked, request, key=ORDER)

    def remove(self, request: Request, admitted: bool) -> None:
        self._passed = 0 if request is self._oldest() else self._passed + admitted
        self._admissions += admitted
        del self._requests[request], self._ranked[bisect_left(self._ranked, request.order, key=ORDER)]

    def candidates(self) -> Iterator[Request]:
        """The caller removes each before it takes the next. It stops at one that does not fit, never skips it."""
        for request in sorted(self._ranked[:WINDOW], key=self._rank):
            if self._passed >= PATIENCE:
                yield self._oldest()
            if request in self._requests:
                yield request

    def _rank(self, request: Request) -> tuple[int, float]:
        # Only a stream of newcomers makes a request overdue, so a batch that arrives at once keeps its best order.
        overdue = self._admissions - self._requests[request] >= OVERDUE * self._peak
        return request.job.priority, -(inf if overdue else self._match_length(request))

    def _oldest(self) -> Request:
        return next(iter(self._requests))
