"""Decides what each step computes, and is the one way in to the requests and the cache.

`plan` may run one step ahead of `commit`. It then counts a token that it has not seen, and the
device reads that token from the request's row.
"""

import time
from itertools import count

from ..common.errors import RequestError
from ..common.messages import Job, Limits, Stats, Update
from ..common.outputs import FinishReason
from ..grammar.follower import Answer, Question
from ..grammar.masks import Allowed
from ..grammar.remote import RemoteState
from ..grammar.state import GrammarState
from .admission import Admission
from .commit import Committer
from .drafts import DraftPolicy
from .host_tier import HostTier
from .image_pool import Decode, ImagePool
from .image_spans import check_images_fit
from .kv_cache import KVCache
from .leases import Leases
from .request import Grammar, Request
from .resume_points import Spell
from .roster import Roster
from .sharing import Sharing
from .step import Ended, Step, StepResult
from .step_builder import StepBuilder


class Scheduler:
    """Takes jobs, plans steps for them, and commits the steps' results as updates.

    ``speculate`` is the most tokens to draft for a request in one step.
    """

    def __init__(
        self,
        limits: Limits,
        prefix_cache: bool,
        lease_seconds: float,
        speculate: int = 0,
        decode_image: Decode | None = None,
        spell: Spell | None = None,
    ) -> None:
        self.limits = limits
        self.cache = KVCache(limits, share=prefix_cache)
        self.leases = Leases(self.cache.tree, limits.kv_tokens, lease_seconds, time.monotonic)
        if self.cache.second_pool:
            self.cache.second_pool.leased_nodes = self.leases.ends
        self.host = HostTier(limits, self.cache, lease_seconds) if limits.host_tokens else None
        self.sharing = Sharing()
        self.roster = Roster(limits.max_running, self.cache, self.host, self.leases, self.sharing)
        self.requests = self.roster.requests  # by job id
        self.images = ImagePool(limits.image_tokens, decode_image) if decode_image else None
        self._admission = Admission(
            self.roster, self.cache, self.host, self.leases, self.images, spell
        )
        self._committer = Committer(self.roster, self.cache, self.host)
        self._drafts = DraftPolicy(speculate, limits.step_tokens, self.cache) if speculate else None
        self._arrivals = count()
        self._preemptions = 0

    def add(self, job: Job, grammar: Grammar | None = None) -> None:
        """Queue a job, or refuse it if it could never run."""
        lease = self.leases.find(job.lease)
        request = Request(job, next(self._arrivals), grammar, lease, self.cache.tree.root)
        try:
            self.limits.fit(request.tokens.prompt_length, job.max_tokens)
            if job.images:
                check_images_fit(job.images, self.limits)
                assert self.images is not None
                self.images.keys.write(job.images, request.tokens.known)
        except RequestError as error:
            self.refuse(job.id, "error", str(error))
            return
        if isinstance(grammar, GrammarState):
            request.follow_grammar(drawn=None)
        if grammar and (request.awaits_answer or grammar.ended == "error"):
            self._committer.ask(request, drawn=None)
        self.roster.add(request)

    def refuse(self, job_id: int, reason: FinishReason, error: str | None = None) -> None:
        """Send the terminal update of a job that never became a request."""
        self._committer.updates.append(Update(job_id, cached_tokens=0, finish=reason, error=error))

    def abort(self, job_id: int) -> None:
        """End a request early. One that is unknown or finished is left alone."""
        request = self.requests.get(job_id)
        if request is not None and not request.finished:
            self._committer.abort(request)

    def end_leases(self, names: list[str]) -> None:
        for name in names:
            self.leases.end(name)
            if self.host:
                self.host.leases.end(name)
        self.roster.blocked = False

    def flush(self) -> int:
        """Drop every lease, and all that no running request holds. Returns the tokens forgotten."""
        self.leases.drop_all()
        if self.host:
            self.host.flush()
        if self.images:
            self.images.flush()
        self.roster.blocked = False
        return self.cache.flush()

    def plan(self) -> Step | None:
        """Spend the step's token budget on running requests first, then on waiting ones.

        Returns None if there is nothing to compute.
        """
        self._expire_leases()
        self._release_last_step()
        if self.images and self.images.in_use:
            self._take_images(self.images)
        step = StepBuilder(self.limits.step_tokens, self.cache, self.sharing)
        undrafted = self._add_drafts(step)
        decoding, prefilling = _split_by_gap(undrafted)
        step.prepare_slots(len(decoding) + len(prefilling))
        step.add_decodes(decoding)
        step.add_prefills(prefilling)
        if step.starved:
            self._make_room()
        else:
            self._admission.admit_waiting(step)
        if self.host:
            for request in step.prefilled:
                self.host.store(request)
        built = step.build()
        if built and self.images and self.images.in_use:
            return built._replace(images=self.images.of_step(built.spans))
        return built

    def end_copies(self, ended: Ended) -> None:
        """Take in the copies between the tiers that have ended."""
        assert self.host is not None
        for _ in range(ended.stores):
            self.host.stores.finish_oldest()
        for _ in range(ended.loads):
            for request in self.host.loads.finish_oldest():
                self.roster.end_load(request)
            self.roster.blocked = False

    def _take_images(self, images: ImagePool) -> None:
        """Queue the requests whose images have been decoded."""
        for request, error in images.take_ready():
            if error:
                self._committer.fail(request, f"An image could not be processed: {error}")
            else:
                self.roster.end_load(request)

    def _expire_leases(self) -> None:
        if self.leases.deadlines and self.leases.expire():
            self.roster.blocked = False
        if self.host:
            self.host.leases.expire()

    def _release_last_step(self) -> None:
        """Let go of the windows and the checkpoints that only the last step had to read."""
        if self.cache.windows and self.cache.windows.slide():
            self.roster.blocked = False
        if self.cache.states and self.cache.states.begin_step():
            self.roster.blocked = False

    def _add_drafts(self, step: StepBuilder) -> list[Request]:
        """Give a span to each running request that has a draft, and return the others."""
        running = self.roster.running
        if self._drafts is None:
            return running
        return self._drafts.add_to(step, running)

    def _make_room(self) -> None:
        """Win back slots for the running requests, by preempting one or by breaking a lease."""
        roster = self.roster
        if self.leases.deadlines and (self.host or len(roster.running) == 1):
            self.leases.drop_oldest()
        elif not roster.leaving:  # Otherwise slots are about to come back.
            self._preemptions += 1
            roster.stop(roster.running[-1])

    def needs_commit(self, step: Step) -> bool:
        """Whether the next plan must know this step's tokens: to follow a draft, or to make one."""
        return self._drafts is not None and self._drafts.needs_commit(step, self.roster.running)

    def constraints(self, step: Step) -> dict[int, Allowed]:
        """What limits each of the step's draws, by job id: token healing or a grammar."""
        allowed: dict[int, Allowed] = {}
        for span in step.spans:
            job = span.job
            if job.first_mask and span.samples and span.end == job.prompt_length:
                allowed[job.id] = job.first_mask
            elif job.grammar and span.samples:
                request = self.requests[job.id]
                if request.grammar is None or request.finished or request.row.stale:
                    continue
                known = request.tokens.known
                # The grammar may have dictated this very token since the step was planned.
                allowed[job.id] = known[span.end] if span.end < len(known) else request.grammar
        return allowed

    def commit(self, step: Step, result: StepResult) -> None:
        """Take in what a step drew and scored. Steps are committed in the order of their plans."""
        self._committer.commit(step, result)

    def take_questions(self) -> list[tuple[RemoteState, Question]]:
        """Hand over what sandboxes must be asked. Each request sits out steps until `resume`."""
        questions = self._committer.questions
        self._committer.questions = []
        return questions

    def resume(self, answer: Answer) -> None:
        """Take in a sandbox's answer. Its request may have been aborted meanwhile."""
        request = self.requests.get(answer.job_id)
        if request is not None and not request.finished:
            self._committer.resume(request, answer)

    def take_updates(self) -> list[Update]:
        """Hand over the updates made since the last call."""
        updates = self._committer.updates
        self._committer.updates = []
        return updates

    def take_queue_seconds(self) -> list[float]:
        """How long each request had waited that was first admitted since the last call."""
        seconds = self._admission.queue_seconds
        self._admission.queue_seconds = []
        return seconds

    def stats(self) -> Stats:
        second_pool = self.cache.second_pool
        return Stats(
            running=len(self.roster.running),
            waiting=len(self.roster.waiting) + len(self.roster.parked),
            used_slots=self.cache.size - self.cache.available,
            cached_slots=self.cache.tree.evictable,
            leased_slots=self.leases.tokens,
            used_second_slots=second_pool.size - second_pool.available if second_pool else 0,
            prompt_tokens=self._admission.prompt_tokens,
            cached_tokens=self._admission.cached_tokens,
            output_tokens=self._committer.output_tokens,
            preemptions=self._preemptions,
            drafted_tokens=self._committer.drafted_tokens,
            accepted_tokens=self._committer.accepted_tokens,
            host_slots=self.host.cache.size - len(self.host.cache.free) if self.host else 0,
            host_cached_tokens=self._admission.host_cached_tokens,
        )


def _split_by_gap(requests: list[Request]) -> tuple[list[Request], list[Request]]:
    """Pick out the requests with one token to compute, and those with more.

    A request with none is in neither list: its last step is in flight.
    """
    decoding = []
    prefilling = []
    for request in requests:
        gap = request.gap()
        if gap == 1:
            decoding.append(request)
        elif gap > 1:
            prefilling.append(request)
    return decoding, prefilling
