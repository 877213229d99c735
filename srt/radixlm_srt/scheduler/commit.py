"""Applies a step's results to its requests, and makes the updates that the frontend is sent."""

import math

from ..common.errors import GRAMMAR_FAILED
from ..common.messages import Update
from ..common.outputs import Logprob
from ..grammar.follower import Answer, Question
from ..grammar.remote import RemoteState
from ..grammar.state import GrammarState
from .host_tier import HostTier
from .kv_cache import KVCache
from .request import Request
from .roster import Roster
from .step import NOT_FINITE_TOKEN, Span, Step, StepResult

NOT_FINITE = (
    "The model's logits were not finite. With float16 this is an overflow: use bfloat16 or float32."
)


class Committer:
    """Appends drawn tokens, reports them, and gives each request its one terminal update."""

    def __init__(self, roster: Roster, cache: KVCache, host: HostTier | None) -> None:
        self._roster = roster
        self._cache = cache
        self._host = host
        self.updates: list[Update] = []  # not yet sent
        self.questions: list[tuple[RemoteState, Question]] = []  # for sandboxes, not yet asked
        # Totals since the start.
        self.output_tokens = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0

    def commit(self, step: Step, result: StepResult) -> None:
        """Apply each span's results, and release the requests that were held for this step."""
        roster = self._roster
        for span in step.spans:
            request = roster.requests[span.job.id]
            row = request.row
            if not request.finished and not row.stale:
                if span.drafted:
                    self._verify_draft(request, span, result)
                else:
                    self._advance(request, span, result)
            row.in_flight -= 1
            if not row.in_flight and request in roster.leaving:
                roster.release(request)

    def abort(self, request: Request) -> None:
        cached_tokens = request.report.cached_tokens or 0
        self.updates.append(Update(request.job.id, cached_tokens, finish="abort"))
        self._roster.finish(request)

    def ask(self, request: Request, drawn: int | None, logprob: Logprob | None = None) -> None:
        """Have a sandbox follow a request's grammar. The request sits out steps until `resume`."""
        grammar = request.grammar
        if isinstance(grammar, GrammarState):
            grammar = RemoteState(grammar.compiled.source, may_spread=True)
            request.grammar = grammar
        assert grammar is not None
        grammar.waiting = True
        self._roster.ration(request)
        request.report.held_draw = (drawn, logprob)

        tokens = request.tokens
        output = tokens.known[tokens.prompt_length :]
        room = tokens.max_length - len(tokens.known)
        self.questions.append((grammar, Question(request.job.id, output, drawn, room)))

    def resume(self, request: Request, answer: Answer) -> None:
        """Go on from where `ask` left off."""
        assert isinstance(request.grammar, RemoteState)
        if answer.ended == "error":
            self.fail(request, f"{GRAMMAR_FAILED}: {answer.error}")
            return
        request.grammar.take(answer)
        request.tokens.compute_all()
        drawn, logprob = request.report.held_draw
        if drawn is None:
            request.follow_grammar(drawn=None)
        else:
            self._follow(request, drawn, logprob)
            self._report(request)
            if request.row.stale and not request.finished:
                self._roster.rewind(request)
        request.tokens.compute_only_known()
        self._roster.unpark(request)

    def _advance(self, request: Request, span: Span, result: StepResult) -> None:
        """Take a span's scores and its drawn token, and report what is then ready."""
        job_id = span.job.id
        token = result.tokens.get(job_id)
        scores = result.scores.get(job_id)
        if token == NOT_FINITE_TOKEN or (scores and _any_nan(scores)):
            self._retry_alone(request, span)
            return

        if scores and span.scored:
            self._take_scores(request, span.scored, scores)
        if token is not None:
            self._take_token(request, span.end, token, result.logprobs.get(job_id))

        if span.end >= request.tokens.prompt_length:
            self._report(request)
        if request.row.stale and not request.finished:
            self._roster.rewind(request)

    def _report(self, request: Request) -> None:
        sent = request.report.sent
        updates = request.take_updates()
        self.updates += updates
        self.output_tokens += request.report.sent - sent
        if updates and updates[-1].finish:
            self._roster.finish(request)

    def _take_scores(self, request: Request, positions: range, scores: list[Logprob]) -> None:
        """Send the scores of prompt tokens. Those of forced output wait to go with their tokens."""
        report = request.report
        of_prompt = max(request.tokens.prompt_length - 1 - positions.start, 0)
        cached_tokens = report.cached_tokens or 0
        update = Update(request.job.id, cached_tokens, prompt_logprobs=scores[:of_prompt])
        self.updates.append(update)
        report.logprobs += scores[of_prompt:]

    def _take_token(
        self, request: Request, position: int, token: int, logprob: Logprob | None
    ) -> None:
        """Append a drawn token, unless a grammar dictated it already or turns it down."""
        grammar = request.grammar
        if grammar is None:
            request.tokens.extend([token])
            request.report.drawn_at = position
        elif position == len(request.tokens.known):
            if isinstance(grammar, RemoteState):
                self.ask(request, token, logprob)
            else:
                self._follow(request, token, logprob)
            return
        if logprob:
            request.report.logprobs.append(logprob)

    def _follow(self, request: Request, token: int, logprob: Logprob | None) -> None:
        """Pass a draw through the request's grammar, which may keep it or turn it down."""
        assert request.grammar is not None
        position = len(request.tokens.known)
        if request.follow_grammar(token):
            if logprob:
                request.report.logprobs.append(logprob)
            return
        # A step in flight may have read the token, so its KV must never enter the tree.
        request.kv.valid_end = position
        request.row.stale = True
        if request.grammar.ended == "error":
            # The mask may have been wrong. Under the right one, the same noise draws again.
            self.ask(request, drawn=None)

    def _verify_draft(self, request: Request, span: Span, result: StepResult) -> None:
        """Take the draws one by one, as so many steps, for as long as each was the one drafted."""
        assert span.forced is not None
        job_id = span.job.id
        draft = span.forced.tokens[-span.drafted :]
        draft_start = span.end - span.drafted
        # A request that stops publishes its slots, so it must not hold those of unproven guesses.
        unproven = request.kv.slots[draft_start:]
        del request.kv.slots[draft_start:]

        self._advance(request, span._replace(end=draft_start), result)
        position = draft_start
        for guess, (token, logprob) in zip(draft, result.after_drafts[job_id], strict=False):
            if not _draw_counts(request, position, guess, token):
                break
            position += 1
            request.kv.slots.append(unproven.pop(0))
            request.tokens.length += 1
            logprobs = {job_id: logprob} if logprob else {}
            draw = StepResult({job_id: token}, logprobs, {})
            self._advance(request, span._replace(end=position), draw)

        self._cache.drop_guesses(request, unproven)
        accepted = position - draft_start
        request.drafter.learn(accepted, len(draft), draft_start)
        self.drafted_tokens += len(draft)
        self.accepted_tokens += accepted

    def _retry_alone(self, request: Request, span: Span) -> None:
        """Run a request whose logits were not finite again without the cache, or else fail it.

        The cause may lie in KV that another request wrote, so it gets one more try.
        """
        if request.kv.bypasses_cache:
            self.fail(request, NOT_FINITE)
            return
        self._cache.isolate(request)
        if self._host:
            self._host.isolate(request)
        # The second try must give the logprobs that this span owed.
        if span.scored:
            request.report.score_from = span.scored.start
        elif request.job.logprobs is not None and span.end < len(request.tokens.known):
            request.report.score_from = span.end - 1
        self._roster.rewind(request)

    def fail(self, request: Request, error: str) -> None:
        self.updates.append(Update(request.job.id, cached_tokens=0, finish="error", error=error))
        self._roster.finish(request)


def _draw_counts(request: Request, position: int, guess: int, token: int) -> bool:
    """Whether ``token``, drawn as if ``guess`` stood at ``position``, is the request's next."""
    if request.finished or request.row.stale or token == NOT_FINITE_TOKEN:
        return False
    if request.tokens.known[position:].tolist() != [guess]:
        return False
    # The draw had no mask. But the best of all tokens, if the grammar allows it, is the best of
    # those allowed. If not, the next step draws again.
    return request.grammar is None or request.grammar.allows(token)


def _any_nan(scores: list[Logprob]) -> bool:
    return any(math.isnan(score.logprob) for score in scores)
