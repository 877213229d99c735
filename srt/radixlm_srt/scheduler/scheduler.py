"""Decides what each step computes, and ends requests.

`plan` may run one step ahead of `commit`. It then counts a token that it has not seen, and the
device reads that token from the request's row.
"""

import math
import time
from array import array
from bisect import insort
from itertools import count, cycle
from operator import attrgetter

from ..common.errors import RequestError
from ..common.messages import Job, Limits, Stats, Update
from ..common.outputs import FinishReason, Logprob
from ..grammar.state import Allowed, GrammarState
from .kv_cache import KVCache
from .leases import Leases
from .request import Request
from .sharing import Sharing
from .speculation import MOST_DRAFTED, MOST_REQUESTS, SEARCH_EVERY
from .step import ForcedRun, NewRow, Span, Step, StepResult
from .waiting import WaitingQueue

HEADROOM = 8  # decode steps that the running requests keep room for when another is admitted
NOT_FINITE = "The model's logits were not finite. With float16 this is an overflow: use bfloat16 or float32."


class Scheduler:
    def __init__(self, limits: Limits, prefix_cache: bool, lease_seconds: float, speculate: int = 0) -> None:
        self.limits, self._speculate = limits, speculate
        self.cache = KVCache(limits.kv_tokens, share=prefix_cache)
        self.leases = Leases(self.cache.tree, limits.kv_tokens, lease_seconds, time.monotonic)
        self.sharing = Sharing()
        # A request is waiting, running, or leaving: stopped, with its row held for a step in flight.
        self.requests: dict[int, Request] = {}
        self.waiting = WaitingQueue(self.cache.match_length)
        self.running: list[Request] = []  # the last is the first to be preempted
        self.leaving: set[Request] = set()
        self.free_rows = list(reversed(range(limits.max_running)))
        self._arrivals = count()
        self._searches = cycle(turn == 0 for turn in range(SEARCH_EVERY))
        self._updates: list[Update] = []
        self._blocked = False  # admission found no room, and nothing has changed since
        self._prompt_tokens = self._cached_tokens = self._output_tokens = self._preemptions = 0
        self._drafted_tokens = self._accepted_tokens = 0

    def add(self, job: Job, guide: GrammarState | None = None) -> None:
        request = Request(job, next(self._arrivals), guide, self.leases.find(job.lease))
        try:
            self.limits.fit(request.prompt_length, job.max_tokens)
        except RequestError as error:
            self.refuse(job.id, "error", str(error))
            return
        if guide:
            request.follow_grammar(None)
            if guide.ended == "error":
                self.refuse(job.id, "error", guide.error)
                return
        self.requests[job.id] = request
        self.waiting.add(request)
        self._blocked = False

    def refuse(self, job_id: int, reason: FinishReason, error: str | None = None) -> None:
        """The terminal message of a job that never became a request."""
        self._updates.append(Update(job_id, 0, finish=reason, error=error))

    def abort(self, job_id: int) -> None:
        request = self.requests.get(job_id)
        if request is not None and not request.finished:
            self._updates.append(Update(job_id, request.cached_tokens or 0, finish="abort"))
            self._finish(request)

    def end_leases(self, names: list[str]) -> None:
        for name in names:
            self.leases.end(name)
        self._blocked = False

    def flush(self) -> int:
        while self.leases.deadlines:
            self.leases.drop_oldest()
        self._blocked = False
        return self.cache.flush()

    def plan(self) -> Step | None:
        if self.leases.deadlines and self.leases.expire():
            self._blocked = False
        budget, spans, starved = self.limits.step_tokens, [], False
        gaps, prefills = [(request, gap) for request in self.running if (gap := request.gap)], []
        if self._speculate and (drafts := self._drafts([request for request, _ in gaps if not request.in_flight])):
            spans = [self._drafted_span(request, drafts[request]) for request in drafts]
            budget -= sum(len(span.slots) for span in spans)
            gaps = [(request, gap) for request, gap in gaps if request not in drafts]
        self.cache.make_free(min(len(gaps), budget, self.cache.available))  # One eviction for all, not one each.
        for request, gap in gaps:
            if gap > 1:
                prefills.append((request, gap))
            elif budget:
                if self.cache.available:
                    spans.append(self._span(request, 1))
                    budget -= 1
                else:
                    starved = True
        for request, gap in prefills:
            starved |= min(gap, budget) > self.cache.available
            if length := min(gap, budget, self.cache.available):
                spans.append(self._span(request, length))
                budget -= length

        new_rows = []
        if starved:
            if len(self.running) == 1 and self.leases.deadlines:
                self.leases.drop_oldest()
            elif not self.leaving:  # Otherwise slots are about to come back.
                self._preemptions += 1
                self._stop(self.running[-1])
        elif budget and self.waiting and self.free_rows and not self._blocked:
            # Budget is left only once every earlier prompt is planned, and so in the tree. That is
            # why requests that arrive together compute their common prefix once.
            for request in self.waiting.candidates():
                if not self._admit(request):
                    break
                new_rows.append(NewRow(request.row, request.tokens[:], request.slots[:]))
                length = min(request.gap, budget)
                spans.append(self._span(request, length))
                budget -= length
                if not budget or not self.free_rows:
                    break
        spans.sort(key=lambda span: span.end - span.start)
        return Step(tuple(new_rows), tuple(spans), self.sharing.groups()) if spans else None

    def _drafts(self, requests: list[Request]) -> "dict[Request, array[int]]":
        if not requests or len(self.running) > MOST_REQUESTS:
            return {}
        spare = min(self.limits.step_tokens, self.cache.available) - sum(request.gap for request in self.running)
        most = min(self._speculate, min(spare, MOST_DRAFTED) // len(requests))
        drafts = {request: draft for request in requests if (draft := request.draft(most))}
        # Every request loses the overlap, so a lone draft in a batch is not worth it.
        return drafts if 2 * sum(map(len, drafts.values())) >= len(self.running) else {}

    def needs_commit(self, step: Step) -> bool:
        """Whether the next plan must know this step's tokens: to go on after a draft, or to make one."""
        if not self._speculate:
            return False
        return any(span.drafted for span in step.spans) or bool(next(self._searches) and self._drafts(self.running))

    def _drafted_span(self, request: Request, draft: "array[int]") -> Span:
        span = self._span(request, request.gap)
        at, tokens = span.forced or (span.end, array("i"))
        slots = span.slots + self.cache.grow(request, len(draft))
        return span._replace(end=span.end + len(draft), slots=slots, forced=ForcedRun(at, tokens + draft), drafted=len(draft))

    def _admit(self, request: Request) -> bool:
        """Needs room for the prompt, not for max_tokens: if the pool runs out later, someone is preempted."""
        self.cache.attach(request)
        needed = request.gap + HEADROOM * len(self.running)
        # It waits for running requests sooner than break a lease, unless even their slots would not do.
        while needed > self.cache.available and self.leases.deadlines and not self._fits_beside_leases(request):
            self.leases.drop_oldest()
        if needed > self.cache.available:
            self.cache.release(request)
            self._blocked = True
            return False
        self.waiting.remove(request, admitted=True)
        insort(self.running, request, key=attrgetter("order"))
        request.row, request.prefill_end = self.free_rows.pop(), len(request.tokens)
        request.forced_from, request.valid_kv_end = None, request.max_length
        if request.cached_tokens is None:
            request.cached_tokens = min(len(request.slots), request.prompt_length)
            self._prompt_tokens += request.prompt_length
            self._cached_tokens += request.cached_tokens
        return True

    def _fits_beside_leases(self, request: Request) -> bool:
        assert request.node is not None
        unleased = sum(len(node.slots) for node in request.node.path() if not node.leases)
        return unleased + request.gap <= self.cache.size - self.leases.tokens

    def _span(self, request: Request, length: int) -> Span:
        start = len(request.slots)
        end = start + length
        slots = self.cache.grow(request, length)
        if start < request.prefill_end:
            self.sharing.join(request.row, self.cache.publish(request))
        scored = None
        if request.score_from is not None and request.score_from < end:
            last = (request.prompt_length if request.job.logprobs is None else len(request.tokens)) - 1
            scored = range(request.score_from, min(end, last))
            request.score_from = end if end < last else None
        samples = end == request.length and end < request.max_length
        request.length += samples
        request.in_flight += 1
        forced = None
        if request.forced_from is not None:
            forced, request.forced_from = ForcedRun(request.forced_from, request.tokens[request.forced_from :]), None
        return Span(request.job, request.row, start, end, slots, samples, scored, forced)

    def constraints(self, step: Step) -> dict[int, Allowed]:
        """By job, what limits a draw: healing, a grammar, or a token that one has dictated since the plan."""
        limits: dict[int, Allowed] = {}
        for span in step.spans:
            if span.job.first_mask and span.samples and span.end == span.job.prompt_length:
                limits[span.job.id] = span.job.first_mask
            elif span.job.grammar and span.samples:
                request = self.requests[span.job.id]
                if request.guide and not request.finished and not request.stale:
                    limits[span.job.id] = request.tokens[span.end] if span.end < len(request.tokens) else request.guide
        return limits

    def commit(self, step: Step, result: StepResult) -> None:
        for span in step.spans:
            request = self.requests[span.job.id]
            if not request.finished and not request.stale:
                (self._verify if span.drafted else self._advance)(request, span, result)
            request.in_flight -= 1
            if not request.in_flight and request in self.leaving:
                self._release(request)

    def _verify(self, request: Request, span: Span, result: StepResult) -> None:
        """Take the draws one by one, as so many steps, for as long as each was the token drafted."""
        assert span.forced is not None
        job_id, draft, first = span.job.id, span.forced.tokens[-span.drafted :], span.end - span.drafted
        unproven = request.slots[first:]  # A request that stops publishes its slots, so it must not hold these.
        del request.slots[first:]
        self._advance(request, span._replace(end=first), result)
        for end, guess, (token, logprob) in zip(count(first + 1), draft, result.after_drafts[job_id]):
            if request.finished or request.stale or request.tokens[end - 1 :].tolist() != [guess]:
                break
            # The best of all tokens, if the grammar allows it, is the best of those allowed. If not, draw again.
            if token == -1 or (request.guide and not request.guide.allows(token)):
                break
            request.slots.append(unproven.pop(0))
            request.length += 1
            drawn = StepResult({job_id: token}, {job_id: logprob} if logprob else {}, {})
            self._advance(request, span._replace(end=end), drawn)
        self.cache.give_back(unproven)
        request.drafter.learn(len(draft) - len(unproven), len(draft), first)
        self._drafted_tokens += len(draft)
        self._accepted_tokens += len(draft) - len(unproven)

    def _advance(self, request: Request, span: Span, result: StepResult) -> None:
        job = span.job
        token, scores = result.tokens.get(job.id), result.scores.get(job.id)
        if token == -1 or (scores and any(math.isnan(score.logprob) for score in scores)):
            self._not_finite(request, span)
            return
        if scores and span.scored:
            of_prompt = max(request.prompt_length - 1 - span.scored.start, 0)
            self._updates.append(Update(job.id, request.cached_tokens or 0, prompt_logprobs=scores[:of_prompt]))
            request.logprobs += scores[of_prompt:]
        if token is not None and not self._take(request, span.end, token, result.logprobs.get(job.id)):
            return
        if span.end >= request.prompt_length:
            for update in request.report():
                self._updates.append(update)
                self._output_tokens += update.token is not None
                if update.finish:
                    self._finish(request)
        if request.stale and not request.finished:
            self._rewind(request)

    def _take(self, request: Request, position: int, token: int, logprob: Logprob | None) -> bool:
        """Append a drawn token, unless it is known already. False if the request has failed."""
        guide = request.guide
        if guide is None:
            request.append([token])
            request.drawn_at = position
        elif position == len(request.tokens) and not request.follow_grammar(token):
            request.valid_kv_end, request.stale, logprob = position, True, None
        if guide and guide.ended == "error":
            self._fail(request, guide.error)
        elif logprob:
            request.logprobs.append(logprob)
        return not request.finished

    def _not_finite(self, request: Request, span: Span) -> None:
        """The cause may lie in KV that another request wrote, so it gets one more try, alone."""
        if request.bypasses_cache:
            self._fail(request, NOT_FINITE)
            return
        self.cache.isolate(request)
        if span.scored:
            request.score_from = span.scored.start
        elif request.job.logprobs is not None and span.end < len(request.tokens):
            request.score_from = span.end - 1
        self._rewind(request)

    def _fail(self, request: Request, error: str) -> None:
        self._updates.append(Update(request.job.id, 0, finish="error", error=error))
        self._finish(request)

    def _rewind(self, request: Request) -> None:
        """Disown the step in flight, and start again from the known tokens."""
        request.stale, request.length = True, len(request.tokens)
        if request not in self.leaving:
            self._stop(request)

    def _finish(self, request: Request) -> None:
        request.finished = True
        if request.row < 0:
            self.waiting.remove(request, admitted=False)
            del self.requests[request.job.id]
            self._blocked = False
        elif request not in self.leaving:
            self._stop(request)

    def _stop(self, request: Request) -> None:
        """Take a request out of the batch: finished, aborted or preempted."""
        self.running.remove(request)
        self.leaving.add(request)
        assert request.node is not None
        self.sharing.leave(request.row, request.node)
        self.cache.publish(request)  # Now, not at release: the next turn may arrive before that.
        if request.lease and request.finished and not request.bypasses_cache:
            self.leases.hold(request.lease, request.node)
        if not request.in_flight:
            self._release(request)

    def _release(self, request: Request) -> None:
        self.leaving.remove(request)
        self.cache.release(request)
        self.free_rows.append(request.row)
        request.row, request.stale = -1, False
        self._blocked = False
        if request.finished:
            del self.requests[request.job.id]
        else:
            self.waiting.add(request)

    def take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates

    def stats(self) -> Stats:
        cache = self.cache
        totals = (self._prompt_tokens, self._cached_tokens, self._output_tokens, self._preemptions)
        slots = (cache.size - cache.available, cache.tree.evictable, self.leases.tokens)
        return Stats(len(self.running), len(self.waiting), *slots, *totals, self._drafted_tokens, self._accepted_tokens)
