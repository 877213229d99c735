"""Lets waiting requests into a step, while there are rows, slots and budget for them."""

import time
from enum import Enum, auto

from .host_tier import HostTier
from .image_pool import ImagePool
from .image_spans import uncut_length
from .kv_cache import KVCache
from .leases import Leases
from .request import Request
from .resume_points import Spell, has_branch_ahead, plan_resume_points
from .roster import Roster
from .step_builder import StepBuilder

HEADROOM = 8  # decode steps that the running requests keep room for when another is admitted
# Beside running requests, a prompt starts only if its chunks can take this share of the windows.
CHUNK_SHARE = 1 / 8


class Awaited(Enum):
    """What keeps a waiting request from starting. Others may pass it for the first two."""

    CHECKPOINT = auto()  # which this very step writes
    LOAD = auto()  # of its text from the host, or of its images
    ROOM = auto()  # in the pools
    LATER_STEP = auto()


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
        spell: Spell | None,
    ) -> None:
        self._roster = roster
        self._cache = cache
        self._host = host
        self._leases = leases
        self._images = images
        self._spell = spell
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
        put_off: set[Request] = set()
        for request in roster.waiting.candidates():
            self._cache.attach(request)
            awaited = self._awaited(request, len(put_off), step.budget)
            if awaited is None:
                self._admit(request, step)
                if not step.budget or not roster.free_rows:
                    return
                continue
            self._cache.release(request)
            match awaited:
                case Awaited.CHECKPOINT:
                    put_off.add(request)
                case Awaited.LOAD:
                    roster.park_for_load(request)
                case Awaited.ROOM:
                    roster.blocked = True
                    return
                case Awaited.LATER_STEP:
                    return

    def _awaited(self, request: Request, put_off: int, budget: int) -> Awaited | None:
        """What an attached request must wait for, if anything.

        The order matters, since asking may break leases or begin a load.
        """
        cache = self._cache
        if cache.states and cache.states.is_unwritten(request.kv):
            return Awaited.CHECKPOINT
        if put_off and not self._may_pass(request, put_off, budget):
            return Awaited.LATER_STEP
        if not (self._second_pool_has_room(request) and self._find_room(request)):
            return Awaited.ROOM
        if self._host and self._host.loads.fetch(request):
            return Awaited.LOAD
        if self._images and request.job.images:
            if self._images.fetch(request):
                return Awaited.LOAD
            if not uncut_length(request, min(budget, cache.room)):  # Its next image is too long.
                return Awaited.LATER_STEP
        return None

    def _admit(self, request: Request, step: StepBuilder) -> None:
        """Give an attached request a row, and its first span."""
        if self._images and request.job.images:
            self._images.start(request)
        self._roster.start(request)
        if request.report.cached_tokens is None:  # A preempted request is not counted again.
            self._count_prompt(request)
        request.kv.loaded = None
        plan_resume_points(request, self._cache, self._roster.waiting, self._spell)
        step.add_admitted(request)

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
                return not has_branch_ahead(request, self._roster.waiting)
            return states.available > 0
        windows = self._cache.windows
        if not windows:
            return True
        if not running:
            return windows.available > 0
        chunk = max(int(windows.size * CHUNK_SHARE), windows.window)
        return min(request.gap(), chunk) + HEADROOM * len(running) <= windows.available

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
