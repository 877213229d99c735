"""The order in which waiting requests are admitted."""

from bisect import bisect_left, insort
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from math import inf
from operator import attrgetter

from .request import Request

WINDOW = 256  # requests matched against the tree in one round, so that a long queue costs little
PATIENCE = 32  # admissions that may pass the oldest request before it goes first
OVERDUE = 2  # times its line's peak length: after so many admissions, a request outranks any cached prefix
ORDER = attrgetter("order")


class Line:
    """Counts the waiting requests of one priority."""

    def __init__(self) -> None:
        self.length = self.admissions = 0
        self._peak = self._peak_at = 0

    def join(self) -> None:
        self.length += 1
        # Under overload the line never empties, so an old peak must lapse.
        if self.length > self._peak or self.is_overdue(self._peak_at):
            self._peak, self._peak_at = self.length, self.admissions

    def is_overdue(self, since: int) -> bool:
        """Only a stream of newcomers brings this about, so a batch that arrives at once keeps its best order."""
        return self.admissions - since >= OVERDUE * self._peak


class WaitingQueue:
    """By priority, then longest cached prefix, then arrival; but a request is passed only so often."""

    def __init__(self, match_length: Callable[[Request], int]) -> None:
        self._match_length = match_length
        # The longest waiting first, each with its line's count of admissions at its arrival.
        self._requests: OrderedDict[Request, int] = OrderedDict()
        self._ranked: list[Request] = []  # by priority and arrival
        self._lines: defaultdict[int, Line] = defaultdict(Line)
        self._passed = 0

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, request: Request) -> None:
        line = self._lines[request.job.priority]
        line.join()
        self._requests[request] = line.admissions
        insort(self._ranked, request, key=ORDER)

    def remove(self, request: Request, admitted: bool) -> None:
        self._passed = 0 if request is self._oldest() else self._passed + admitted
        del self._requests[request], self._ranked[bisect_left(self._ranked, request.order, key=ORDER)]
        line = self._lines[request.job.priority]
        line.length -= 1
        line.admissions += admitted and request.cached_tokens is None  # A preempted request is no newcomer.
        if not line.length:
            del self._lines[request.job.priority]

    def candidates(self) -> Iterator[Request]:
        """The caller removes each before it takes the next. It stops at one that does not fit, never skips it."""
        for request in sorted(self._ranked[:WINDOW], key=self._rank):
            if self._passed >= PATIENCE:
                yield self._oldest()
            if request in self._requests:
                yield request

    def _rank(self, request: Request) -> tuple[int, float]:
        priority = request.job.priority
        overdue = self._lines[priority].is_overdue(self._requests[request])
        return priority, -(inf if overdue else self._match_length(request))

    def _oldest(self) -> Request:
        return next(iter(self._requests))
