"""Decides which steps carry drafts, and how long those are. `speculation` guesses their tokens."""

from array import array
from itertools import cycle

from .kv_cache import KVCache
from .request import Request
from .speculation import MOST_DRAFTED
from .step import Step
from .step_builder import StepBuilder

MOST_REQUESTS = 16  # A larger batch keeps the device busy without drafts.
# The steps between searches, while nothing is drafted. A small model would feel one in each step.
SEARCH_EVERY = 8


class DraftPolicy:
    """Drafts where that is worth giving up the overlap.

    A draft goes on from a request's last token, and the next plan depends on how much of it was
    right. So neither a drafted step nor the one before it can stay in flight during a plan.
    """

    def __init__(self, longest_draft: int, step_tokens: int, cache: KVCache) -> None:
        self._longest_draft = longest_draft
        self._step_tokens = step_tokens
        self._cache = cache
        self._search_is_due = cycle(turn == 0 for turn in range(SEARCH_EVERY))

    def add_to(self, step: StepBuilder, running: list[Request]) -> list[Request]:
        """Give a span to each running request that has a draft, and return the others."""
        candidates = [request for request in running if not request.row.in_flight and request.gap()]
        drafts = self._propose(candidates, running)
        if not drafts:
            return running
        for request, draft in drafts.items():
            step.add_drafted(request, draft)
        return [request for request in running if request not in drafts]

    def needs_commit(self, step: Step, running: list[Request]) -> bool:
        """Whether the next plan must know this step's tokens: to follow a draft, or to make one."""
        if any(span.drafted for span in step.spans):
            return True
        return next(self._search_is_due) and bool(self._propose(running, running))

    def _propose(
        self, candidates: list[Request], running: list[Request]
    ) -> "dict[Request, array[int]]":
        """Drafts for the candidates, from the room that the running requests' gaps leave."""
        if not candidates or len(running) > MOST_REQUESTS:
            return {}
        room = min(self._step_tokens, self._cache.room)
        spare = room - sum(request.gap() for request in running)
        share = min(spare, MOST_DRAFTED) // len(candidates)
        most = min(self._longest_draft, share)

        drafts = {}
        drafted_tokens = 0
        for request in candidates:
            if draft := request.draft(most):
                drafts[request] = draft
                drafted_tokens += len(draft)
        # Every request loses the overlap, so a lone draft in a batch is not worth it.
        return drafts if 2 * drafted_tokens >= len(running) else {}
