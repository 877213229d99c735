"""A job's state inside the scheduler."""

from array import array
from collections import deque
from collections.abc import Iterator

from ..common.messages import Job, Update
from ..common.outputs import FinishReason, Logprob
from ..grammar.state import GrammarState
from .leases import Lease
from .radix_tree import Node
from .speculation import Drafter


class Request:
    """A list of tokens, and a count of how many are computed. Every step narrows the gap between them."""

    def __init__(self, job: Job, arrival: int, guide: GrammarState | None, lease: Lease | None) -> None:
        self.job, self.guide, self.lease = job, guide, lease
        self.order = (job.priority, arrival)
        self.tokens = array("i", job.prompt)
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + job.max_tokens
        # The last output token is never fed back.
        self.max_computed = max(self.max_length - 1, self.prompt_length)
        self.length = self.prompt_length  # counts a token that the device is drawing and `tokens` lacks
        self.in_flight = 0  # planned steps that have not been committed
        # The next position whose logits score a known token; None while there are none.
        scores = job.prompt_logprobs is not None and job.prompt_logprobs_start < self.prompt_length
        self.score_from = job.prompt_logprobs_start - 1 if scores else None
        self.cached_tokens: int | None = None  # set at the first admission
        self.reported = self.prompt_length  # how far the caller has heard; a forced token may wait for its logprob
        self.logprobs: deque[Logprob] = deque()  # of the tokens after that
        self.drawn_at = -1  # the position of the last token that the model chose
        self.drafter = Drafter()
        self.finished = False
        self.bypasses_cache = False  # for a second try after logits that were not finite
        self.stale = False  # its step in flight rests on something since taken back

        # While it has a row:
        self.row = -1
        self.prefill_end = 0  # the tokens that were known at admission
        self.forced_from: int | None = None  # where the tokens begin that the device's row lacks
        self.valid_kv_end = self.max_length  # KV from this position on belongs to a token that was taken back
        self.slots = array("i")  # one for each computed position, counting steps in flight
        self.node: Node | None = None  # its lock in the tree
        self.shared = 0  # the length of the path to `node`; the slots after that are its own
        self.duplicates = array("i")  # its own slots among the first `shared`, whose tokens the tree already had

    @property
    def gap(self) -> int:
        return min(self.length, self.max_computed) - len(self.slots)

    def reusable(self) -> "array[int]":
        """The tokens that may come from the cache: all but those whose logits are needed."""
        end = min(self.length, self.max_computed) - 1 if self.score_from is None else self.score_from
        return self.tokens[: 0 if self.bypasses_cache else end]

    def draft(self, most: int) -> "array[int]":
        """Guesses at what follows the known tokens."""
        # A grammar's mask moves the cut-off, and the draws after a draft have no mask.
        truncated = self.guide and self.job.truncates
        if self.bypasses_cache or truncated or self.score_from is not None or len(self.slots) < self.prefill_end:
            return array("i")
        return self.drafter.propose(self.tokens, min(most, self.max_computed - len(self.tokens)))

    def append(self, tokens: list[int]) -> None:
        if len(self.tokens) == self.prompt_length and tokens[:1] == [self.job.healed]:
            # That token was the prompt's, so it does not count against max_tokens.
            self.max_length, self.max_computed = self.max_length + 1, self.max_length
        self.tokens.extend(tokens)

    def follow_grammar(self, drawn: int | None) -> bool:
        """Append the token drawn and those that the grammar dictates after it. False if the draw was turned down."""
        assert self.guide is not None
        at = len(self.tokens)
        tokens = self.guide.follow(drawn, self.max_length - at)
        kept = drawn is not None and tokens[:1] == [drawn]
        self.append(tokens)
        if kept:
            self.drawn_at = at
        if len(tokens) > kept:
            self.forced_from = at
            # A step in flight is about to draw the first forced token, and that scores it.
            first_unscored = max(self.length, at + 1) if kept else at
            if self.job.logprobs is not None and self.score_from is None and first_unscored < len(self.tokens):
                self.score_from = first_unscored - 1
            self.length = len(self.tokens)
        if self.guide.ended:
            self.max_length = len(self.tokens)
            self.max_computed = max(self.max_length - 1, self.prompt_length, len(self.slots))
        return kept

    def report(self) -> Iterator[Update]:
        """An update for each token that is ready to be sent. The last has the finish, if it has come."""
        job, tokens, cached = self.job, self.tokens, self.cached_tokens or 0
        last: FinishReason = (self.guide and self.guide.ended) or "length"
        if self.reported == self.max_length:
            yield Update(job.id, cached, finish=last)
        while self.reported < len(tokens) and (job.logprobs is None or self.logprobs):
            token, forced = tokens[self.reported], self.reported != self.drawn_at
            self.reported += 1
            finish = "stop" if token in job.stop_ids else last if self.reported == self.max_length else None
            yield Update(
                job.id, cached, token, self.logprobs.popleft() if self.logprobs else None, None, finish, forced
            )
            if finish:
                return
