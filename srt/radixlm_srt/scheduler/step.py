"""What the scheduler asks of the device in one step, and what comes back."""

from array import array
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..common.messages import Job
from ..common.outputs import Logprob


class ForcedRun(NamedTuple):
    """Tokens that the host chose, which are written to a row from ``start`` on before a step."""

    start: int
    tokens: "array[int]"


class Span(NamedTuple):
    """Compute positions ``start:end`` of a row."""

    job: Job
    row: int
    start: int
    end: int
    slots: "array[int]"  # where their KV goes
    samples: bool  # draw the token of position `end`
    scored: range | None  # positions whose logits score the known token after them
    forced: ForcedRun | None = None
    drafted: int = 0  # The last so many of those are guesses, and the position of each is drawn too.


class NewRow(NamedTuple):
    row: int
    tokens: "array[int]"
    cached_slots: "array[int]"


class Group(NamedTuple):
    """Rows that have the same first ``end`` tokens. Each has their KV, or writes it in this step."""

    end: int
    parent: int  # the index of the smallest group that holds this one and comes before it, or -1
    rows: tuple[int, ...]  # Some may have no span in the step.


class Step(NamedTuple):
    """A span may read slots that another span of the same step writes: a layer stores KV before it attends."""

    new_rows: tuple[NewRow, ...]
    spans: tuple[Span, ...]  # the shortest first
    groups: tuple[Group, ...]


class Masks(NamedTuple):
    """Job ``job_ids[i]`` may draw token t only if bit ``t % 32`` of ``bits[i, t // 32]`` is set."""

    job_ids: list[int]
    bits: NDArray[np.int32]


class StepResult(NamedTuple):
    """Each by job id."""

    tokens: dict[int, int]  # -1 where the logits were not finite
    logprobs: dict[int, Logprob]
    scores: dict[int, list[Logprob]]  # of the positions in `Span.scored`
    after_drafts: dict[int, list[tuple[int, Logprob | None]]] = {}  # The fields above have the draw before them.


Forward = TypeVar("Forward")
Sampled = TypeVar("Sampled")


class Runner(Protocol[Forward, Sampled]):
    """The device. `forward` and `sample` only queue work, in order; `wait` is the one call that blocks."""

    def forward(self, step: Step) -> Forward: ...

    def sample(self, step: Step, forward: Forward, masks: Masks | None) -> Sampled: ...

    def is_idle(self) -> bool:
        """Whether the device has run out of queued work."""

    def wait(self, sampled: Sampled) -> StepResult: ...
