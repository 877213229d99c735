"""Everything that crosses the socket between the frontend and the core."""

from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from .errors import RequestError
from .images import PlacedImage, Sight
from .outputs import FinishReason, Logprob

TOO_LONG = "context_length_exceeded"  # OpenAI's error code
ID_BYTES = 4  # Token ids are packed as native int32.
NO_SEAT = -1  # of a job without an adapter
MASK_WORD_BITS = 32  # A mask is a row of words, with a bit for each token.


class Job(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One choice of one validated request, with every default filled in.

    A field that is named as in `SamplingParams` is filled from there, by frontend/jobs.py.
    """

    id: int
    prompt: bytes  # packed ids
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
    processed_logprobs: bool = False
    lora: str | None = None
    seat: int = NO_SEAT  # that adapter's, which the core fills in
    cache_salt: str = ""
    priority: int = 0
    grammar: str | None = None  # its key in `Submit.grammars`
    close_within_budget: bool = False
    lease: str = ""
    fork_point: int = 0  # the prompt's first tokens, from which other forks will go on
    fleeting: int = 0  # the prompt's last tokens, which a template leaves out of the next turn
    healed: int | None = None  # the token taken off the prompt's end
    first_mask: bytes = b""  # a bit for each token that may come first in its place
    images: tuple[PlacedImage, ...] = ()  # in the prompt's order

    @property
    def prompt_length(self) -> int:
        return len(self.prompt) // ID_BYTES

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
    """The sizes that the core settled on as it started."""

    kv_tokens: int
    context_length: int
    max_running: int
    step_tokens: int
    vocab: int
    # The pool of the layers that read a window, and the widest window. Both are 0 without any.
    window_tokens: int = 0
    window: int = 0
    state_slots: int = 0  # in the pool of recurrent states: none, or at least two
    # The tier in host memory: its tokens, and its window slots or states. Both are 0 without it.
    host_tokens: int = 0
    host_extras: int = 0
    image_tokens: int = 0  # in the pool of images' embeddings, or 0 without a tower

    def fit(self, prompt_length: int, max_tokens: int | None) -> int:
        """Return how many tokens a request may generate.

        Raises if it could not run even with the engine to itself.
        """
        room = min(self.context_length, self.kv_tokens)
        if room == self.kv_tokens:
            limit = f"the KV pool holds {room} tokens"
        else:
            limit = f"the maximum context length is {room} tokens"

        spare = room - prompt_length
        shortest_output = 0 if max_tokens == 0 else 1
        if spare < shortest_output:
            message = f"The prompt has {prompt_length} tokens, and {limit}, output included"
            raise RequestError(message, "prompt", TOO_LONG)
        if max_tokens is None:
            return spare
        if max_tokens > spare:
            wanted = f"The prompt has {prompt_length} tokens and max_tokens is {max_tokens}"
            raise RequestError(f"{wanted}, but {limit}", "max_tokens", TOO_LONG)
        return max_tokens


class Stats(msgspec.Struct, frozen=True, array_like=True):
    """The scheduler's counts."""

    running: int = 0
    waiting: int = 0
    used_slots: int = 0  # held by running requests or by leases
    cached_slots: int = 0  # held only by the tree, and so free on demand
    leased_slots: int = 0
    used_second_slots: int = 0  # the windows or states that running requests hold
    host_slots: int = 0  # in use
    # Totals since the start.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those drafted
    host_cached_tokens: int = 0  # of the cached ones, those that were loaded from the host


# From the frontend to the core.


class Submit(msgspec.Struct, tag=True):
    """Starts jobs."""

    jobs: list[Job]
    grammars: dict[str, str]  # the source of each, by the key that the jobs give
    heavy: frozenset[str] = frozenset()  # the keys of those that only a sandbox may compile
    files: dict[bytes, bytes] = {}  # of the jobs' images, by digest


def with_files(job: Job, files: dict[bytes, bytes]) -> Job:
    """A job whose images have these files, and are without any that is not among them."""
    if not job.images:
        return job
    images = tuple(replace(image, file=files.get(image.digest, b"")) for image in job.images)
    return replace(job, images=images)


class Abort(msgspec.Struct, tag=True):
    """Ends jobs early."""

    ids: list[int]


class Release(msgspec.Struct, tag=True):
    """Ends the leases of programs that have finished."""

    leases: list[str]


Command = Literal[
    "flush_cache",
    "start_profile",
    "stop_profile",
    "measure_device",
    "count_experts",
    "lay_out_image",
    "load_lora",
    "unload_lora",
]


class Query(msgspec.Struct, tag=True):
    """Runs a command. The core answers with a `Reply` of the same id."""

    id: int
    command: Command
    argument: str = ""


class Change(msgspec.Struct, tag=True):
    """Changes the model once the jobs before it have ended. Later ones wait for its `Reply`."""

    id: int
    action: Literal["update_weights", "sleep", "wake"]
    files: list[str] = []  # of the new weights. Of two tensors of one name, the later counts.
    folder: str = ""  # that they came from, if any


ToCore = Submit | Abort | Release | Query | Change


# From the core to the frontend.


class Ready(msgspec.Struct, tag=True):
    """Says that the model is loaded, and what the core chose for it."""

    limits: Limits
    device: str
    device_name: str
    dtype: str
    itemsize: int
    kv_itemsize: int
    kernels: dict[str, str]
    warning: str | None
    sight: Sight | str = ""  # or else why the model takes no images


class Progress(msgspec.Struct, tag=True):
    """One step's news."""

    updates: list[Update]
    stats: Stats
    queue_seconds: list[float] = []  # for each request that has been admitted for the first time


class Reply(msgspec.Struct, tag=True):
    """The answer to a `Query` or a `Change`."""

    id: int
    value: Any = None
    error: str | None = None


class Failed(msgspec.Struct, tag=True):
    """The core's last message."""

    cause: str


FromCore = Ready | Progress | Reply | Failed
