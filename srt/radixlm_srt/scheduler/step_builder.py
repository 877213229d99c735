"""Collects one step's spans, within its token budget and the slots that are available."""

from array import array

from .image_spans import uncut_length
from .kv_cache import KVCache
from .request import Request
from .sharing import Sharing
from .step import ForcedRun, NewRow, Span, Step


class StepBuilder:
    """A step that is being planned.

    Adding a span cannot be undone: the request gets its slots, and counts the step as in flight.
    """

    def __init__(self, budget: int, cache: KVCache, sharing: Sharing) -> None:
        self.budget = budget  # the tokens that the step may still compute
        # Whether a running request got less than the budget allowed, for lack of slots.
        self.starved = False
        self.prefilled: list[Request] = []  # whose prompts end in this step
        self._whole_budget = budget
        self._cache = cache
        self._sharing = sharing
        self._new_rows: list[NewRow] = []
        self._spans: list[Span] = []

    def prepare_slots(self, request_count: int) -> None:
        """Free a slot for each of so many requests: one eviction for all, not one each."""
        cache = self._cache
        if request_count > len(cache.free):
            cache.make_free(min(request_count, self.budget, cache.available))

    def add_decodes(self, requests: list[Request]) -> None:
        """Give each request a span of one token, for as long as the budget and the slots last."""
        wanted = min(len(requests), self.budget)
        room = self._cache.room
        self.starved = self.starved or room < wanted
        for request in requests[: min(wanted, room)]:
            self._add_span(request, 1)

    def add_prefills(self, requests: list[Request]) -> None:
        """Give each request as much of its gap as the budget and the slots allow."""
        for request in requests:
            length = min(request.gap(), self.budget)
            # Windows that are short of room only shorten a chunk, since they slide after it.
            if length > self._cache.available or (length and not self._cache.room):
                self.starved = True
            elif request.job.images and not uncut_length(request, self._cache.room):
                self.starved = True  # The windows lack room for a whole image.
            self._add_chunk(request, length)

    def add_drafted(self, request: Request, draft: "array[int]") -> None:
        """Give a request a span over its whole gap and then over ``draft``, which must both fit.

        The draft joins the span but never the request's tokens, so the tree cannot see it.
        """
        self._add_span(request, request.gap())
        span = self._spans[-1]
        forced = span.forced or ForcedRun(span.end, array("i"))
        draft_slots = self._cache.grow(request, len(draft))
        length = len(span.slots) + len(draft)
        self._spans[-1] = span._replace(
            end=span.end + len(draft),
            slots=span.slots + draft_slots,
            forced=ForcedRun(forced.start, forced.tokens + draft),
            drafted=len(draft),
            window_slots=span.window_slots and request.kv.window_slots[-length:],
        )
        self.budget -= len(draft)

    def add_admitted(self, request: Request) -> None:
        """Have the device set up a request's new row, and give the request its first span."""
        kv = request.kv
        ids = request.tokens.ids(request.job)
        row = NewRow(request.row.index, ids, kv.slots[:], kv.window_slots[:], request.job.seat)
        self._new_rows.append(row)
        # Forced output that the cache holds costs no computing, but the frontend must be sent it.
        unsent = max(len(kv.slots) - request.report.sent, 0)
        self._add_chunk(request, min(request.gap(), self.budget))
        self.budget -= min(unsent, self.budget)

    def build(self) -> Step | None:
        """The finished step, or None if it has no span."""
        spans = self._spans
        if not spans:
            return None
        spent = self._whole_budget - self.budget
        if spent > len(spans):  # Otherwise each has one token, and they are in order.
            spans.sort(key=lambda span: span.end - span.start)
        return Step(tuple(self._new_rows), tuple(spans), self._sharing.groups())

    def _add_chunk(self, request: Request, wanted: int) -> None:
        """Plan as many of ``wanted`` positions as there is room for."""
        length = min(wanted, self._cache.room)
        if request.job.images:
            length = uncut_length(request, length)
        if length:
            self._add_span(request, length)
        if length < wanted:
            self.budget = 0  # Nobody is admitted until this prompt is in the tree.

    def _add_span(self, request: Request, length: int) -> None:
        """Plan a request's next ``length`` positions, for which slots must be available."""
        tokens = request.tokens
        row = request.row
        start = len(request.kv.slots)
        end = start + length

        slots = self._cache.grow(request, length)
        if start < row.prefill_end:
            # A prompt enters the tree as it is planned, so a later span of this step can read it.
            node = self._cache.publish(request)
            self._sharing.join(row.index, node)
            if end >= row.prefill_end:
                self.prefilled.append(request)

        scored = None if request.report.score_from is None else request.take_scored(end)
        forced = None if row.forced_from is None else request.take_forced()
        samples = end == tokens.length and end < tokens.max_length
        if samples:
            tokens.length += 1

        row.in_flight += 1
        self.budget -= length
        span = Span(request.job, row.index, start, end, slots, samples, scored, forced)
        if self._cache.windows:
            span = span._replace(window_slots=request.kv.window_slots[-length:])
        elif self._cache.states:
            span = span._replace(runs=self._cache.states.runs(request.kv, start, end))
        self._spans.append(span)
