"""What the scheduler asks of the device in one step, and what comes back."""

from array import array
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..common.images import PlacedImage
from ..common.messages import NO_SEAT, Job
from ..common.outputs import Logprob

NO_PARENT = -1  # of a group that no other holds
NOT_FINITE_TOKEN = -1  # what is drawn from logits that are not finite


class ForcedRun(NamedTuple):
    """Forced or drafted tokens, which the host writes to a row from ``start`` on before a step."""

    start: int
    tokens: "array[int]"


class StateRun(NamedTuple):
    """Takes the recurrent state in slot ``source`` on to position ``end``, and into ``target``."""

    end: int
    source: int
    target: int


class Span(NamedTuple):
    """The positions ``start:end`` of one row, which a step computes."""

    job: Job
    row: int
    start: int
    end: int
    slots: "array[int]"  # where their KV goes
    samples: bool  # whether to draw the token of position `end`
    scored: range | None  # positions whose logits score the known token after them
    forced: ForcedRun | None = None
    # The last so many tokens of that run are guesses, and the position of each is drawn too.
    drafted: int = 0
    window_slots: "array[int] | None" = None  # where it goes in the pool of windows, if any
    runs: tuple[StateRun, ...] = ()  # in a model with recurrent states; the last ends at `end`


class NewRow(NamedTuple):
    """What a row is set up with when its request is admitted."""

    row: int
    tokens: "array[int]"  # all that are known
    cached_slots: "array[int]"  # of the prefix that needs no computing
    window_slots: "array[int]"  # of that prefix's last tokens, in the pool of windows
    seat: int = NO_SEAT  # of its adapter


class Group(NamedTuple):
    """Rows with the same first ``end`` tokens. Each has their KV, or writes it in this step."""

    end: int
    # The index of the smallest group that holds this one, or NO_PARENT. A parent comes first.
    parent: int
    rows: tuple[int, ...]  # Some may have no span in the step.


class Piece(NamedTuple):
    """The positions ``start:end`` of a row, which an image's embeddings fill."""

    digest: bytes
    offset: int  # of the first among the image's embeddings
    token: int  # and among the step's tokens
    row: int
    start: int
    end: int


class StepImages(NamedTuple):
    """What images add to a step. The device takes the fields in this order."""

    dropped: list[bytes]  # the digests of embeddings to forget
    encoded: dict[bytes, Any]  # by digest, the pixels for the tower
    pieces: list[Piece]
    shifts: NDArray[np.int32] | None  # [axis, token]: what RoPE adds to each token's position


class Step(NamedTuple):
    """One forward pass.

    A span may read slots that another span of the same step writes: a layer stores KV before it
    attends.
    """

    new_rows: tuple[NewRow, ...]
    spans: tuple[Span, ...]  # the shortest first
    groups: tuple[Group, ...]
    images: StepImages | None = None


NO_SLOTS: NDArray[np.int32] = np.empty(0, np.int32)


class Moves(NamedTuple):
    """Slots of the device, each with the slot of the host that it is copied to or from."""

    device: NDArray[np.int32] = NO_SLOTS
    host: NDArray[np.int32] = NO_SLOTS


class Copy(NamedTuple):
    """A store to the tier in host memory, or a load from it."""

    to_host: bool
    main: Moves
    extras: Moves  # in the pool of windows or of states


class Ended(NamedTuple):
    """How many more copies have ended. Those of each direction end in order."""

    stores: int
    loads: int


class Masks(NamedTuple):
    """The tokens that a step's constrained jobs may draw.

    Job ``job_ids[i]`` may draw token t only if bit ``t % 32`` of ``bits[i, t // 32]`` is set.
    """

    job_ids: list[int]
    bits: NDArray[np.int32]


class Draw(NamedTuple):
    token: int
    logprob: Logprob | None


class StepResult(NamedTuple):
    """What a step drew and scored, each by job id."""

    tokens: dict[int, int]  # NOT_FINITE_TOKEN where the logits were not finite
    logprobs: dict[int, Logprob]
    scores: dict[int, list[Logprob]]  # of the positions in `Span.scored`
    # The draw after each guess. The fields above have the draw before them.
    after_drafts: dict[int, list[Draw]] = {}


Forward = TypeVar("Forward")
Sampled = TypeVar("Sampled")


class Runner(Protocol[Forward, Sampled]):
    """The device, as the loop sees it. Work is queued in order, and only `wait` blocks."""

    def forward(self, step: Step) -> Forward:
        """Queue a step's forward pass."""

    def sample(self, step: Step, forward: Forward, masks: Masks | None) -> Sampled:
        """Queue the draws from that pass's logits."""

    def is_idle(self) -> bool:
        """Whether the device has run out of queued work."""

    def wait(self, sampled: Sampled) -> StepResult:
        """Block until those draws have reached the host."""

    def decode_image(self, image: PlacedImage) -> Future[Any]:
        """Have a thread make the pixels that the tower takes."""

    def start_copy(self, copy: Copy) -> None:
        """Begin a copy once the work that is queued has run. Later steps do not wait for it."""

    def take_ended_copies(self) -> Ended:
        """Count the copies that have ended since the last call."""
