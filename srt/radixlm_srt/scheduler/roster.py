"""Tracks which requests wait, run or leave, and moves them between the three.

    add -> waiting -> start -> running -> stop -> leaving -> release -> gone, if finished
              ^                                                 |
              +---------------- if preempted or rewound --------+

A request is leaving while its row and slots are held for a step in flight. Finish, abort and
preemption all take this one path, so `release` runs once, after the last such step has committed.
One that would wait is parked instead, until its grammar's sandbox has answered and its turn among
the requests with slow grammars has come, or until its text has been loaded from the host, or its
images decoded.
"""

from bisect import insort

from .host_tier import HostTier
from .kv_cache import KVCache
from .leases import Leases
from .request import BY_ORDER, NO_ROW, Request
from .sharing import Sharing
from .waiting import WaitingQueue


class Roster:
    """Every open request, and the rows of the device's tables."""

    def __init__(
        self,
        row_count: int,
        cache: KVCache,
        host: HostTier | None,
        leases: Leases,
        sharing: Sharing,
    ) -> None:
        self.requests: dict[int, Request] = {}  # by job id; each is in one of the next four
        self.waiting = WaitingQueue(cache.match_length)
        self.running: list[Request] = []  # the last is the first to be preempted
        self.leaving: set[Request] = set()
        self.parked: set[Request] = set()
        self.free_rows = list(reversed(range(row_count)))
        self.blocked = False  # admission found no room, and nothing has changed since
        # Requests with slow grammars keep a row while they sit out steps, so they get only half.
        self._most_slow = max(row_count // 2, 1)
        self._slow: set[Request] = set()
        self._deferred: dict[Request, None] = {}  # the others that are slow, the oldest first
        self._cache = cache
        self._host = host
        self._leases = leases
        self._sharing = sharing

    def add(self, request: Request) -> None:
        self.requests[request.job.id] = request
        self._queue(request)

    def unpark(self, request: Request) -> None:
        if request in self.parked:
            self.parked.remove(request)
            self._queue(request)

    def park_for_load(self, request: Request) -> None:
        self.waiting.remove(request, admitted=False)
        request.awaits_load = True
        self.parked.add(request)

    def end_load(self, request: Request) -> None:
        request.awaits_load = False
        self.unpark(request)

    def ration(self, request: Request) -> None:
        """Count a request among those with slow grammars. If they are too many, it must wait."""
        if request in self._slow or request in self._deferred:
            return
        if len(self._slow) < self._most_slow:
            self._slow.add(request)
            return
        self._deferred[request] = None
        if request.row.index != NO_ROW and request not in self.leaving:
            self.stop(request)

    def start(self, request: Request) -> None:
        """Give a waiting request a row."""
        self.waiting.remove(request, admitted=True)
        insort(self.running, request, key=BY_ORDER)
        row = request.row
        row.index = self.free_rows.pop()
        row.prefill_end = len(request.tokens.known)
        row.forced_from = None  # A new row is sent every known token.
        request.kv.valid_end = request.tokens.max_length

    def finish(self, request: Request) -> None:
        """End a request for good, wherever it is. The caller sends its terminal update."""
        request.finished = True
        if request.grammar:
            self._end_ration(request)
        if request.row.index == NO_ROW:
            if request in self.parked:
                self.parked.remove(request)
            else:
                self.waiting.remove(request, admitted=False)
            del self.requests[request.job.id]
            self.blocked = False
        elif request not in self.leaving:
            self.stop(request)

    def rewind(self, request: Request) -> None:
        """Disown the request's step in flight, and queue it to go on from its known tokens."""
        request.row.stale = request.row.index != NO_ROW
        request.tokens.length = len(request.tokens.known)
        if request.row.stale and request not in self.leaving:
            self.stop(request)

    def stop(self, request: Request) -> None:
        """Plan no more spans for a running request. Unless it has finished, this preempts it."""
        self.running.remove(request)
        self.leaving.add(request)
        self._sharing.leave(request.row.index, request.kv.node)
        # Its tokens enter the tree here, not at release: the next turn may arrive before that.
        node = self._cache.publish(request)
        if self._cache.states:
            self._cache.states.keep_last(request.kv)
        if self._host:
            self._host.store(request)
        if request.lease and request.finished and not request.kv.bypasses_cache:
            self._leases.hold(request.lease, node)
        if not request.row.in_flight:
            self.release(request)

    def release(self, request: Request) -> None:
        """Take back the row and the slots of a leaving request that has no step in flight."""
        self.leaving.remove(request)
        self._cache.release(request)
        row = request.row
        self.free_rows.append(row.index)
        row.index = NO_ROW
        row.stale = False
        self.blocked = False
        if request.finished:
            del self.requests[request.job.id]
        else:
            self._queue(request)

    def _end_ration(self, request: Request) -> None:
        self._deferred.pop(request, None)
        self._slow.discard(request)
        if self._deferred and len(self._slow) < self._most_slow:
            oldest = next(iter(self._deferred))
            del self._deferred[oldest]
            self._slow.add(oldest)
            self.unpark(oldest)

    def _queue(self, request: Request) -> None:
        if request.awaits_answer or request.awaits_load or request in self._deferred:
            self.parked.add(request)
        else:
            self.waiting.add(request)
            self.blocked = False
