"""Decides the order in which waiting requests are admitted."""

from bisect import bisect_left, insort
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from math import inf

from .request import BY_ORDER, Request

CONSIDERED = 256  # requests matched against the tree in a round, so that a long queue costs little
PATIENCE = 32  # admissions that may pass the oldest request before it goes first
# A request outranks any cached prefix after this many times its line's peak length in admissions.
OVERDUE = 2


class Line:
    """Counts the waiting requests of one priority, to tell when one of them has waited too long.

    Its clock is `admissions`: the newcomers that have been admitted from it.
    """

    def __init__(self) -> None:
        self.length = 0
        self.admissions = 0
        self._peak = 0
        self._peak_at = 0

    def join(self) -> None:
        self.length += 1
        # Under overload the line never empties, so an old peak must lapse.
        if self.length > self._peak or self.is_overdue(self._peak_at):
            self._peak = self.length
            self._peak_at = self.admissions

    def is_overdue(self, since: int) -> bool:
        """Whether a request that joined when `admissions` was ``since`` has waited too long.

        Only a stream of newcomers brings this about, so a batch that arrives at once keeps its
        best order.
        """
        return self.admissions - since >= OVERDUE * self._peak


class WaitingQueue:
    """Orders requests by priority, then longest cached prefix, then arrival.

    So that none starves, a request is passed only so often: see `PATIENCE` and `OVERDUE`.
    """

    def __init__(self, match_length: Callable[[Request], int]) -> None:
        self._match_length = match_length
        # The longest waiting first, each with its line's count of admissions at its arrival.
        self._requests: OrderedDict[Request, int] = OrderedDict()
        self._ranked: list[Request] = []  # by priority and arrival
        self._lines: defaultdict[int, Line] = defaultdict(Line)  # by priority
        self._passed = 0  # admissions that have passed the oldest request

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, request: Request) -> None:
        line = self._lines[request.job.priority]
        line.join()
        self._requests[request] = line.admissions
        insort(self._ranked, request, key=BY_ORDER)

    def remove(self, request: Request, admitted: bool) -> None:
        """Take out a request that is admitted, or else is parked or has ended."""
        if request is self._oldest():
            self._passed = 0
        elif admitted:
            self._passed += 1
        del self._requests[request]
        del self._ranked[bisect_left(self._ranked, request.order, key=BY_ORDER)]

        line = self._lines[request.job.priority]
        line.length -= 1
        is_newcomer = request.report.cached_tokens is None  # A preempted request is not.
        if admitted and is_newcomer:
            line.admissions += 1
        if not line.length:
            del self._lines[request.job.priority]

    def candidates(self) -> Iterator[Request]:
        """Yield the requests to admit, the best first.

        The caller stops at one that does not fit. One that it leaves in the queue and passes may
        come again, as the oldest.
        """
        for request in sorted(self.first(), key=self._rank):
            if self._passed >= PATIENCE:
                yield self._oldest()
            if request in self._requests:  # It may have gone already, as the oldest.
                yield request

    def first(self) -> list[Request]:
        """The requests that may be admitted next."""
        return self._ranked[:CONSIDERED]

    def _rank(self, request: Request) -> tuple[int, float]:
        """A sort key, the lowest first. The sort is stable, so arrival breaks ties."""
        priority = request.job.priority
        if self._lines[priority].is_overdue(self._requests[request]):
            return priority, -inf
        return priority, -self._match_length(request)

    def _oldest(self) -> Request:
        return next(iter(self._requests))
