"""Lets waiting requests into a step, while there are rows, slots and budget for them."""

import time
from collections import Counter

from .host_tier import HostTier
from .image_pool import ImagePool
from .image_spans import uncut_length
from .kv_cache import KVCache
from .leases import Leases
from .radix_tree import common_length
from .request import Request
from .roster import Roster
from .states import LEAST_GAIN
from .step_builder import StepBuilder

HEADROOM = 8  # decode steps that the running requests keep room for when another is admitted
# Beside running requests, a prompt starts only if its chunks can take this share of the windows.
CHUNK_SHARE = 1 / 8
MOST_BRANCHES = 8  # that are foreseen in one prompt


class Admission:
    """Decides whether the next waiting request fits. `WaitingQueue` decides which is next.

    A request needs room for its prompt, not for max_tokens: if the pool runs out later, someone
    is preempted.
    """

    def __init__(
        self,
        roster: Roster,
        cache: KVCache,
        host: HostTier | None,
        leases: Leases,
        images: ImagePool | None,
    ) -> None:
        self._roster = roster
        self._cache = cache
        self._host = host
        self._leases = leases
        self._images = images
        self.queue_seconds: list[float] = []  # of those admitted, until they are reported
        # Totals since the start.
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.host_cached_tokens = 0  # of those, loaded from the host

    def admit_waiting(self, step: StepBuilder) -> None:
        """Spend what is left of the step's budget on waiting requests.

        Budget is left only once every earlier prompt is planned, and so in the tree. That is why
        requests that arrive together compute their common prefix once.
        """
        roster = self._roster
        if roster.blocked or not (step.budget and roster.free_rows and roster.waiting):
            return
        put_off: set[Request] = set()  # to the next step, since this one writes their checkpoints
        for request in roster.waiting.candidates():
            self._cache.attach(request)
            if self._cache.states and self._cache.states.is_unwritten(request.kv):
                self._cache.release(request)
                put_off.add(request)
                continue
            if put_off and not self._may_pass(request, len(put_off), step.budget):
                self._cache.release(request)
                return
            if not (self._second_pool_has_room(request) and self._find_room(request)):
                self._cache.release(request)
                roster.blocked = True
                return
            if self._host and self._host.loads.fetch(request):
                self._cache.release(request)
                roster.park_for_load(request)
                continue
            if self._images and request.job.images:
                if self._images.fetch(request):
                    self._cache.release(request)
                    roster.park_for_load(request)
                    continue
                if not uncut_length(request, min(step.budget, self._cache.room)):
                    self._cache.release(request)  # A later step has room for its next image.
                    return
                self._images.start(request)
            roster.start(request)
            if request.report.cached_tokens is None:  # A preempted request is not counted again.
                self._count_prompt(request)
            request.kv.loaded = None
            self._plan_resume_points(request)
            step.add_admitted(request)
            if not step.budget or not roster.free_rows:
                return

    def _may_pass(self, request: Request, put_off: int, budget: int) -> bool:
        """Whether so many requests could still start in the next step, if this one starts now."""
        assert self._cache.states is not None
        places = min(len(self._roster.free_rows), self._cache.states.available)
        return places > put_off and request.gap() <= budget

    def _second_pool_has_room(self, request: Request) -> bool:
        states = self._cache.states
        running = self._roster.running
        if states:
            if states.available == 1 and running:
                # It could save nothing, so all who share its text would compute that again.
                return not self._has_branch_ahead(request)
            return states.available > 0
        windows = self._cache.windows
        if not windows:
            return True
        if not running:
            return windows.available > 0
        chunk = max(int(windows.size * CHUNK_SHARE), windows.window)
        return min(request.gap(), chunk) + HEADROOM * len(running) <= windows.available

    def _has_branch_ahead(self, request: Request) -> bool:
        furthest = max(request.kv.resume_points.union(self._branches(request)))
        return furthest >= len(request.kv.slots) + LEAST_GAIN

    def _plan_resume_points(self, request: Request) -> None:
        """Say where others may go on from a request's text, in a model with windows or states."""
        kv = request.kv
        if len(kv.slots) < request.job.fork_point < request.tokens.prompt_length:
            kv.resume_points.add(request.job.fork_point)
        if self._cache.windows:
            kv.resume_points.add(request.tokens.prompt_length)
            if request.gap() > self._cache.windows.window:
                kv.resume_points.update(self._branches(request))
        elif self._cache.states:
            kv.resume_points.update(self._branches(request))
            self._cache.states.start(kv, _exact_points(request), request.tokens.prompt_length)

    def _branches(self, request: Request) -> list[int]:
        """Where most waiting requests part from this one, so that none of them has to miss."""
        tokens = request.tokens.known
        start = len(request.kv.slots)
        next_token = tokens[start : start + 1]
        branches: Counter[int] = Counter()
        for other in self._roster.waiting.first():
            if other is not request and other.tokens.known[start : start + 1] == next_token:
                branches[common_length(tokens, other.reusable()[: len(tokens)])] += 1
        return [position for position, _ in branches.most_common(MOST_BRANCHES)]

    def _find_room(self, request: Request) -> bool:
        """Whether the rest of an attached request's prompt fits, breaking leases if it must.

        It waits for running requests sooner than break a lease, unless even their slots would
        not do, or the host keeps what the lease held.
        """
        needed = request.gap() + HEADROOM * len(self._roster.running)
        while needed > self._cache.available:
            if not self._leases.deadlines:
                return False
            if not self._host and self._fits_beside_leases(request):
                return False
            self._leases.drop_oldest()
        return True

    def _fits_beside_leases(self, request: Request) -> bool:
        """Whether the request would fit if only the leases held slots."""
        unleased_prefix = sum(len(node.slots) for node in request.kv.node.path() if not node.leases)
        return unleased_prefix + request.gap() <= self._cache.size - self._leases.tokens

    def _count_prompt(self, request: Request) -> None:
        prompt_length = request.tokens.prompt_length
        cached_tokens = min(len(request.kv.slots), prompt_length)
        request.report.cached_tokens = cached_tokens
        self.queue_seconds.append(time.monotonic() - request.queued_at)
        self.prompt_tokens += prompt_length
        self.cached_tokens += cached_tokens
        if loaded := request.kv.loaded:
            self.host_cached_tokens += len(range(loaded.start, min(loaded.stop, cached_tokens)))


def _exact_points(request: Request) -> list[int]:
    """Where a request saves its state before its end, whoever else is waiting."""
    score_from = request.report.score_from
    if score_from is not None and not request.job.max_tokens:
        return [score_from]  # A select's choices all go on from there.
    prompt_length = request.tokens.prompt_length
    # The same prompt, or the next turn, computes a token at least.
    points = [prompt_length - max(request.job.fleeting, 1)]
    if request.lease:  # A program's next call may take back a token, to heal it.
        points.append(prompt_length - 2)
    return points
