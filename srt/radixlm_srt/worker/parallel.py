"""Keeps the ranks in step. Rank 0 sends each plan, and alone draws the tokens, so the ranks cannot drift apart."""

import pickle
from collections.abc import Sequence
from multiprocessing.connection import Connection

from radixlm_kernels.arrays import upload
from radixlm_kernels.attention.interface import Groups

from ..scheduler.step import Masks, Step, StepResult
from .inputs import StepInputs, step_inputs
from .ranks import Ranks
from .runner import Forward, ModelRunner, Sampled


class Leader:
    """Rank 0's runner."""

    def __init__(self, runner: ModelRunner, ranks: Ranks, followers: Sequence[Connection]) -> None:
        self._runner, self._ranks, self._followers = runner, ranks, followers
        self._groups: Groups = ()

    def forward(self, step: Step) -> Forward:
        plan = step_inputs(step)
        # Attention knows that the groups have not changed by their identity, which pickling would lose.
        message = pickle.dumps((plan._replace(groups=()), None if plan.groups is self._groups else plan.groups))
        self._groups = plan.groups
        for connection in self._followers:
            connection.send_bytes(message)
        return self._runner.run(plan)

    def sample(self, step: Step, forward: Forward, masks: Masks | None) -> Sampled:
        sampled = self._runner.sample(step, forward, masks)
        _share_draws(self._runner, self._ranks, forward.plan)
        return sampled

    def is_idle(self) -> bool:
        return self._runner.is_idle()

    def wait(self, sampled: Sampled) -> StepResult:
        return self._runner.wait(sampled)


def follow(runner: ModelRunner, ranks: Ranks, leader: Connection) -> None:
    """Until rank 0 hangs up, which raises EOFError."""
    groups: Groups = ()
    while True:
        plan, changed = pickle.loads(leader.recv_bytes())
        groups = groups if changed is None else changed
        runner.run(plan._replace(groups=groups))
        _share_draws(runner, ranks, plan)


def _share_draws(runner: ModelRunner, ranks: Ranks, plan: StepInputs) -> None:
    """From rank 0's table of tokens to the others', without a visit to the host."""
    if len(plan.drawing):
        table = runner.tokens.view(-1)
        cells = upload(plan.cells(runner.limits.context_length)[plan.drawing] + 1, runner.device)
        ranks.broadcast(drawn := table.index_select(0, cells))
        if ranks.rank:
            table[cells] = drawn
