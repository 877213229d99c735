"""A job's state inside the scheduler: its tokens, its KV, its row, and what it has reported."""

import time
from array import array
from collections import deque
from operator import attrgetter

from ..common.messages import Job, Update
from ..common.outputs import FinishReason, Logprob
from ..grammar.remote import RemoteState
from ..grammar.state import GrammarState
from .image_keys import before_images
from .leases import Lease
from .radix_tree import Node
from .speculation import Drafter
from .step import ForcedRun

Grammar = GrammarState | RemoteState

NO_ROW = -1
BY_ORDER = attrgetter("order")  # the sort key that puts the most urgent request first


class Tokens:
    """A request's prompt and output so far, and how long they may grow."""

    __slots__ = ("_healed", "known", "length", "max_computed", "max_length", "prompt_length")

    def __init__(self, job: Job) -> None:
        self.known = array("i", job.prompt)  # The scheduler puts keys at images' positions.
        self.prompt_length = len(self.known)
        # This also counts a token that the device is drawing, and `known` lacks.
        self.length = self.prompt_length
        self.max_length = self.prompt_length + job.max_tokens
        # The positions that need KV. The last output token is never fed back.
        self.max_computed = self.max_length - 1 if job.max_tokens else self.prompt_length
        self._healed = job.healed

    def extend(self, tokens: list[int]) -> None:
        if len(self.known) == self.prompt_length and tokens[:1] == [self._healed]:
            # That token was the prompt's, so it does not count against max_tokens.
            self.max_computed = self.max_length
            self.max_length += 1
        self.known.extend(tokens)

    def ids(self, job: Job) -> "array[int]":
        """A copy of the known tokens as the model reads them, without images' keys."""
        if not job.images:
            return self.known[:]
        return array("i", job.prompt) + self.known[self.prompt_length :]

    def compute_only_known(self) -> None:
        """Plan no position after the next draw, which a sandbox must see first."""
        self.max_computed = min(self.max_computed, len(self.known))

    def compute_all(self) -> None:
        self.max_computed = max(self.max_length - 1, self.prompt_length)

    def close(self, computed: int) -> None:
        """Let no token follow the known ones. ``computed`` positions have slots already."""
        self.max_length = len(self.known)
        self.max_computed = max(self.max_length - 1, self.prompt_length, computed)


class HeldKV:
    """The slots that a request reads: a path of the tree, then its own. Empty while it waits."""

    __slots__ = (
        "bypasses_cache",
        "duplicates",
        "loaded",
        "node",
        "own_state",
        "resume_points",
        "shared",
        "slots",
        "state",
        "valid_end",
        "window_slots",
        "window_start",
    )

    def __init__(self, root: Node) -> None:
        self.slots = array("i")  # one for each computed position, counting steps in flight
        self.node = root  # its lock in the tree
        self.shared = 0  # the length of the path to `node`; the slots after that are its own
        # Its own slots among the first `shared`, whose tokens the tree already had.
        self.duplicates = array("i")
        self.valid_end = 0  # KV from this position on belongs to a token that was taken back
        self.bypasses_cache = False  # for a second try after logits that were not finite
        self.loaded: range | None = None  # what it has had loaded from the host while it waits
        # The rest is only for a model with windows or recurrent states.
        self.window_slots = array("i")  # of the positions from `window_start` on
        self.window_start = 0
        self.resume_points: set[int] = set()  # where others are likely to part from its text
        self.state = 0  # the slot with its state after the computed positions; 0 at the start
        self.own_state = 0  # the slot that it alone writes


class Row:
    """A request's line in the device's tables, and the steps that are under way on it."""

    __slots__ = ("forced_from", "in_flight", "index", "prefill_end", "stale")

    def __init__(self) -> None:
        self.index = NO_ROW  # while the request waits
        self.prefill_end = 0  # the tokens that were known at admission
        self.forced_from: int | None = None  # where the tokens begin that the device lacks
        self.in_flight = 0  # planned steps that have not been committed
        self.stale = False  # the step in flight rests on something since taken back


class Report:
    """How much of a request the frontend has been sent, and the logprobs that it is still owed."""

    __slots__ = ("cached_tokens", "drawn_at", "held_draw", "logprobs", "score_from", "sent")

    def __init__(self, job: Job, prompt_length: int) -> None:
        self.cached_tokens: int | None = None  # set at the first admission
        # The position of the next token to send. A forced token may wait for its logprob.
        self.sent = prompt_length
        self.logprobs: deque[Logprob] = deque()  # of the tokens from there on
        self.drawn_at = -1  # the position of the last token that the model chose
        # The draw, if any, that a sandbox has been asked about, and its logprob.
        self.held_draw: tuple[int | None, Logprob | None] = (None, None)
        # The next position whose logits score a known token; None while there are none.
        self.score_from: int | None = None
        if job.prompt_logprobs is not None and job.prompt_logprobs_start < prompt_length:
            self.score_from = job.prompt_logprobs_start - 1


class Request:
    """A list of tokens, and a count of how many are computed. Each step narrows the gap."""

    def __init__(
        self, job: Job, arrival: int, grammar: Grammar | None, lease: Lease | None, root: Node
    ) -> None:
        self.job = job
        self.grammar = grammar
        self.lease = lease
        self.order = (job.priority, arrival)
        self.queued_at = time.monotonic()
        self.finished = False
        self.awaits_load = False  # of its text from the host, or of its images

        self.tokens = Tokens(job)
        self.kv = HeldKV(root)
        self.row = Row()
        self.report = Report(job, self.tokens.prompt_length)
        self.drafter = Drafter()

    @property
    def awaits_answer(self) -> bool:
        """Whether a sandbox has yet to say how its grammar goes on."""
        return isinstance(self.grammar, RemoteState) and self.grammar.waiting

    def gap(self) -> int:
        """How many positions could be computed, and are not planned yet."""
        tokens = self.tokens
        # This runs for each request in each step, where a call of `min` would be felt.
        end = tokens.length if tokens.length < tokens.max_computed else tokens.max_computed
        return end - len(self.kv.slots)

    def reusable(self) -> "array[int]":
        """The tokens that may come from the cache: all but those whose logits are needed."""
        tokens = self.tokens
        if self.kv.bypasses_cache:
            end = 0
        elif self.report.score_from is not None:
            end = self.report.score_from
        else:
            end = min(tokens.length, tokens.max_computed) - 1
        return tokens.known[:end]

    def take_scored(self, end: int) -> range | None:
        """The positions before ``end`` whose logits score a known token. Each is given out once."""
        start = self.report.score_from
        if start is None or start >= end:
            return None
        # Forced output is scored as a prompt is, if the job wants its output's logprobs.
        scores_output = self.job.logprobs is not None
        scored_tokens = len(self.tokens.known) if scores_output else self.tokens.prompt_length
        last = scored_tokens - 1
        self.report.score_from = end if end < last else None
        return range(start, min(end, last))

    def take_forced(self) -> ForcedRun:
        """The tokens that the device's row lacks, of which there must be some. Given out once."""
        start = self.row.forced_from
        assert start is not None
        self.row.forced_from = None
        return ForcedRun(start, self.tokens.known[start:])

    def draft(self, most: int) -> "array[int]":
        """Guess at up to ``most`` tokens after the known ones, if this request can use a draft."""
        # The draws after a draft have no mask, which would move a cut-off and processed logprobs.
        job = self.job
        needs_mask = self.grammar is not None and (job.truncates or job.processed_logprobs)
        scoring = self.report.score_from is not None
        prefilling = len(self.kv.slots) < self.row.prefill_end
        if needs_mask or scoring or prefilling or self.kv.bypasses_cache:
            return array("i")
        known = self.tokens.known
        room = self.tokens.max_computed - len(known)
        draft = self.drafter.propose(known, min(most, room))
        return before_images(draft) if self.job.images else draft

    def follow_grammar(self, drawn: int | None) -> bool:
        """Append the token drawn and those that the grammar dictates after it.

        Returns False if the draw was turned down, or if there was none.
        """
        assert self.grammar is not None
        tokens = self.tokens
        position = len(tokens.known)
        appended = self.grammar.follow(drawn, tokens.max_length - position)
        kept = drawn is not None and appended[:1] == [drawn]
        tokens.extend(appended)
        if kept:
            self.report.drawn_at = position

        first_dictated = position + 1 if kept else position
        if first_dictated < len(tokens.known):
            self.row.forced_from = position
            # A step in flight may be about to draw the first dictated token, and that scores it.
            self._score_output_from(max(tokens.length, first_dictated) if kept else position)
            tokens.length = len(tokens.known)
        if self.grammar.ended and self.grammar.ended != "error":
            tokens.close(computed=len(self.kv.slots))
        return kept

    def _score_output_from(self, position: int) -> None:
        """Have the known tokens from ``position`` on scored, if the job wants their logprobs."""
        if self.job.logprobs is None or self.report.score_from is not None:
            return
        if position < len(self.tokens.known):
            self.report.score_from = position - 1

    def take_updates(self) -> list[Update]:
        """An update for each token that is ready to be sent. The last has the finish, if any."""
        job = self.job
        tokens = self.tokens
        report = self.report
        cached_tokens = report.cached_tokens or 0
        if report.sent == tokens.max_length:  # The output is empty.
            return [Update(job.id, cached_tokens, finish=self._finish_at_max_length())]

        ready = tokens.known[report.sent :]
        if job.logprobs is not None:
            del ready[len(report.logprobs) :]  # A later step scores those forced tokens.
        updates = []
        for token in ready:
            update = Update(job.id, cached_tokens, token)
            updates.append(update)
            update.forced = report.sent != report.drawn_at
            if report.logprobs:
                update.logprob = self._take_logprob(token, update.forced)
            report.sent += 1
            if token in job.stop_ids:
                update.finish = "stop"
                break
            if report.sent == tokens.max_length:
                update.finish = self._finish_at_max_length()
                break
        return updates

    def _take_logprob(self, token: int, forced: bool) -> Logprob:
        logprob = self.report.logprobs.popleft()
        if forced and self.job.processed_logprobs:  # Nothing else could have come.
            return Logprob(token, 0.0, top=[(token, 0.0)] if self.job.logprobs else [])
        return logprob

    def _finish_at_max_length(self) -> FinishReason:
        if self.grammar is not None and self.grammar.ended:
            return self.grammar.ended
        return "length"
