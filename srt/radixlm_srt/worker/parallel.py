"""Keeps the ranks in step.

Rank 0 sends the others each step, and alone draws the tokens, so the ranks cannot drift apart.
"""

import pickle
from collections.abc import Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import NamedTuple

from radixlm_kernels.arrays import upload
from radixlm_kernels.attention.interface import Groups

from ..common.images import PlacedImage
from ..common.messages import Change
from ..models.adapters.seats import AdapterWeights
from ..models.base import Pixels
from ..scheduler.step import Copy, Ended, Masks, Step, StepResult
from .changes import Changes
from .inputs import StepInputs, step_inputs
from .ranks import Ranks
from .results import Sampled
from .runner import Forward, ModelRunner


class NewAdapter(NamedTuple):
    """Rank 0 alone reads an adapter's file, so the ranks cannot come to hold different ones."""

    seat: int
    weights: AdapterWeights


class Leader:
    """Rank 0's runner, which has the other ranks run each step too."""

    def __init__(self, runner: ModelRunner, ranks: Ranks, followers: Sequence[Connection]) -> None:
        self._runner = runner
        self._ranks = ranks
        self._followers = followers
        self._sent_groups: Groups = ()

    def forward(self, step: Step) -> Forward:
        inputs = step_inputs(step)
        # Groups are sent only when they change. Attention knows unchanged ones by their identity,
        # which pickling would lose.
        new_groups = None if inputs.groups is self._sent_groups else inputs.groups
        self._sent_groups = inputs.groups
        self._tell((inputs._replace(groups=()), new_groups))
        return self._runner.run(inputs)

    def sample(self, step: Step, forward: Forward, masks: Masks | None) -> Sampled:
        sampled = self._runner.sample(step, forward, masks)
        _share_draws(self._runner, self._ranks, forward.step)
        return sampled

    def is_idle(self) -> bool:
        return self._runner.is_idle()

    def wait(self, sampled: Sampled) -> StepResult:
        return self._runner.wait(sampled)

    def decode_image(self, image: PlacedImage) -> Future[Pixels]:
        return self._runner.decode_image(image)  # The step takes the pixels to the others.

    def start_copy(self, copy: Copy) -> None:
        self._tell(copy)
        self._runner.start_copy(copy)

    def take_ended_copies(self) -> Ended:
        ended = self._runner.take_ended_copies()
        if any(ended):
            self._tell(ended)
        return ended

    def announce(self, change: Change | NewAdapter) -> None:
        """Have the other ranks begin a change that this one is about to make."""
        self._tell(change)

    def _tell(self, message: object) -> None:
        data = pickle.dumps(message)
        for connection in self._followers:
            connection.send_bytes(data)


def follow(runner: ModelRunner, ranks: Ranks, changes: Changes, leader: Connection) -> None:
    """Run each step, copy and change that rank 0 sends. Its hanging up raises EOFError."""
    groups: Groups = ()
    while True:
        match pickle.loads(leader.recv_bytes()):
            case Change() as change:
                changes.make(change)
            case Copy() as copy:
                runner.start_copy(copy)
            case Ended() as ended:
                assert runner.host is not None
                runner.host.retire(ended)
            case NewAdapter(seat, weights):
                changes.write_adapter(seat, weights)
            case (step, new_groups):
                if new_groups is not None:
                    groups = new_groups
                runner.run(step._replace(groups=groups))
                _share_draws(runner, ranks, step)


def _share_draws(runner: ModelRunner, ranks: Ranks, step: StepInputs) -> None:
    """Copy the drawn tokens from rank 0's table to the others', without a visit to the host."""
    if not len(step.drawing):
        return
    tables = runner.tables
    drawing_cells = tables.cells(step.spans)[step.drawing]
    drawn_cells = upload(drawing_cells + 1, runner.device)
    drawn = tables.flat_tokens.index_select(0, drawn_cells)
    ranks.broadcast(drawn)
    if ranks.rank > 0:
        tables.flat_tokens[drawn_cells] = drawn
