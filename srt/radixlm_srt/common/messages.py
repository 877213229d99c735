"""Everything that crosses the socket between the caller's process and the core's."""

from typing import Any, Literal

import msgspec

from .errors import RequestError
from .outputs import FinishReason, Logprob

TOO_LONG = "context_length_exceeded"


class Job(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One choice of one validated request, with every default filled in."""

    id: int
    prompt: bytes  # native int32 ids
    max_tokens: int
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    seed: int = 0  # 64 bits, which already depend on the choice
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    prompt_logprobs_start: int = 1
    cache_salt: str = ""
    priority: int = 0
    grammar: str | None = None  # its key in `Submit.grammars`
    close_within_budget: bool = False
    lease: str = ""
    healed: int | None = None  # the token taken off the prompt's end
    first_mask: bytes = b""  # a bit for each token that may come first in its place

    @property
    def prompt_length(self) -> int:
        return len(self.prompt) // 4

    @property
    def truncates(self) -> bool:
        """Whether a draw leaves out the unlikely tokens."""
        return bool(self.top_k or self.top_p < 1 or self.min_p)


class Update(msgspec.Struct, array_like=True, gc=False):
    """A job's news from one step. Exactly one update of each job has a ``finish``."""

    id: int
    cached_tokens: int
    token: int | None = None
    logprob: Logprob | None = None
    prompt_logprobs: list[Logprob] | None = None
    finish: FinishReason | None = None
    forced: bool = False  # the token was dictated by a grammar, not drawn
    error: str | None = None


class Limits(msgspec.Struct, frozen=True):
    kv_tokens: int
    context_length: int
    max_running: int
    step_tokens: int
    vocab: int

    def fit(self, prompt_length: int, max_tokens: int | None) -> int:
        """The tokens that a request may generate. Raises if it could not run even with the engine to itself."""
        room = min(self.context_length, self.kv_tokens)
        limit = f"the {'KV pool holds' if room == self.kv_tokens else 'maximum context length is'} {room} tokens"
        if prompt_length + (max_tokens != 0) > room:
            raise RequestError(
                f"The prompt has {prompt_length} tokens, and {limit}, output included", "prompt", TOO_LONG
            )
        if max_tokens is None:
            return room - prompt_length
        if prompt_length + max_tokens > room:
            message = f"The prompt has {prompt_length} tokens and max_tokens is {max_tokens}, but {limit}"
            raise RequestError(message, "max_tokens", TOO_LONG)
        return max_tokens


class Stats(msgspec.Struct, frozen=True, array_like=True):
    running: int = 0
    waiting: int = 0
    used_slots: int = 0  # held by running requests or by leases
    cached_slots: int = 0  # held only by the tree, and so free on demand
    leased_slots: int = 0
    # Totals since the start.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those


class Submit(msgspec.Struct, tag=True):
    jobs: list[Job]
    grammars: dict[str, str]


class Abort(msgspec.Struct, tag=True):
    ids: list[int]


class Release(msgspec.Struct, tag=True):
    leases: list[str]


Command = Literal["flush_cache", "start_profile", "stop_profile", "measure_device"]


class Query(msgspec.Struct, tag=True):
    id: int
    command: Command
    argument: str = ""


class Ready(msgspec.Struct, tag=True):
    limits: Limits
    device: str
    device_name: str
    dtype: str
    itemsize: int
    kv_itemsize: int
    kernels: dict[str, str]
    warning: str | None


class Progress(msgspec.Struct, tag=True):
    updates: list[Update]
    stats: Stats


class Reply(msgspec.Struct, tag=True):
    id: int
    value: Any = None
    error: str | None = None


class Failed(msgspec.Struct, tag=True):
    """The core's last message."""

    cause: str


ToCore = Submit | Abort | Release | Query
FromCore = Ready | Progress | Reply | Failed
