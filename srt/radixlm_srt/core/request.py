"""A job's state inside the scheduler."""

from array import array

from ..messages import Job
from .radix_tree import Node


class Request:
    """A list of tokens, and a count of how many are computed. Every step narrows the gap between them."""

    def __init__(self, job: Job, arrival: int) -> None:
        self.job = job
        self.order = (job.priority, arrival)
        self.tokens = array("i", job.prompt)
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + job.max_tokens
        # The last output token is never fed back.
        self.max_computed = max(self.max_length - 1, self.prompt_length)
        self.length = self.prompt_length  # counts a token that the device is drawing and `tokens` lacks
        self.in_flight = 0  # planned steps that have not been committed
        # The next position whose logits score a prompt token; None once there are no more.
        scores = job.prompt_logprobs is not None and job.prompt_logprobs_start < self.prompt_length
        self.score_from = job.prompt_logprobs_start - 1 if scores else None
        self.cached_tokens: int | None = None  # set at the first admission
        self.finished = False
        self.alone = False  # it neither reads the tree nor adds to it
        self.stale = False  # its step in flight rests on something since taken back

        # While it has a row:
        self.row = -1
        self.prefill_end = 0  # the tokens that were known at admission
        self.slots = array("i")  # one for each computed position, counting steps in flight
        self.node: Node | None = None  # its lock in the tree
        self.shared = 0  # the length of the path to `node`; the slots after that are its own
        self.duplicates = array("i")  # its own slots among the first `shared`, whose tokens the tree already had

    def reusable(self) -> "array[int]":
        """The tokens that may come from the cache: all but those whose logits are needed."""
        end = len(self.tokens) - 1 if self.score_from is None else self.score_from
        return self.tokens[: 0 if self.alone else end]
