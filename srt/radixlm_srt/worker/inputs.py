"""A step as the forward pass needs it: a few arrays, and nothing of the jobs. It is what other ranks are sent."""

from array import array
from typing import NamedTuple

import numpy as np

from radixlm_kernels.arrays import Ints, ranges
from radixlm_kernels.attention.interface import Groups, Spans

from ..checkpoint.config import ModelConfig
from ..scheduler.step import NewRow, Step


class StepInputs(NamedTuple):
    new_rows: tuple[NewRow, ...]
    forced: "list[tuple[int, int, array[int]]]"  # a row, a position, and the tokens from there on
    batch: Spans
    slots: Ints  # one for each of the step's tokens
    groups: Groups
    # Places among those tokens.
    drawing: Ints  # their logits draw the next token
    scoring: list[int]  # their logits score the known token after them
    wanted: list[tuple[int, int]]  # for each of `scoring`, its job's id and how many alternatives that asked for

    def cells(self, width: int) -> Ints:
        """Where its tokens lie in a flat table of rows of this width."""
        rows, starts, ends = self.batch
        return ranges(rows * width + starts, ends - starts)

    def flops(self, model: ModelConfig) -> float:
        logits = (len(self.drawing) + len(self.scoring)) * model.vocab * model.hidden
        return 2 * (len(self.slots) * model.layer_parameters + logits) + attention_flops(self.batch, model, 1)


def attention_flops(batch: Spans, model: ModelConfig, shortest: int) -> float:
    """Of the spans that are at least so long."""
    lengths = batch.ends - batch.starts
    pairs = float(np.dot(lengths * (lengths >= shortest), batch.starts + lengths / 2))
    return 4 * pairs * model.layers * model.heads * model.head_size


def step_inputs(step: Step) -> StepInputs:
    spans = step.spans
    batch = Spans(*np.array([(span.row, span.start, span.end) for span in spans], np.int32).T.copy())
    ends = np.cumsum(batch.ends - batch.starts)
    draws = np.array([span.samples + span.drafted for span in spans], np.int32)
    scoring: list[int] = []
    wanted: list[tuple[int, int]] = []
    for i, span in enumerate(spans):
        if span.scored:
            job, last, shift = span.job, span.job.prompt_length - 1, int(ends[i]) - span.end
            scoring += [shift + at for at in span.scored]
            wanted += [(job.id, (job.prompt_logprobs if at < last else job.logprobs) or 0) for at in span.scored]
    forced = [(span.row, *span.forced) for span in spans if span.forced]
    slots = np.frombuffer(b"".join([span.slots for span in spans]), np.int32)
    return StepInputs(step.new_rows, forced, batch, slots, step.groups, ranges(ends - draws, draws), scoring, wanted)
