"""A step as the forward pass needs it: a few arrays, and nothing of the jobs.

It is also what the other ranks are sent.
"""

from array import array
from typing import NamedTuple

import numpy as np

from radixlm_kernels.arrays import Ints, offsets
from radixlm_kernels.attention.interface import Groups, Spans
from radixlm_kernels.recurrent.interface import Runs

from ..models.specs.model import ModelSpec
from ..scheduler.step import ForcedRun, NewRow, Span, Step, StepImages
from .logprobs import Wanted

NO_RUNS = Runs(*np.empty((len(Runs._fields), 0), np.int32))


class StepInputs(NamedTuple):
    """``drawing`` and ``scoring`` index the step's tokens, which are its spans' end to end."""

    new_rows: tuple[NewRow, ...]
    forced: dict[int, ForcedRun]  # by row
    spans: Spans
    slots: Ints  # one for each of the step's tokens
    window_slots: Ints | None  # the same in the pool of windows, if there is one
    runs: Runs | None  # in a model with recurrent layers
    groups: Groups
    drawing: Ints  # the tokens whose logits draw the next token
    scoring: list[int]  # the tokens whose logits score the known token after them
    wanted: list[Wanted]  # one for each of `scoring`
    images: StepImages | None = None

    def flops(self, model: ModelSpec) -> float:
        in_layers = len(self.slots) * model.layer_parameters
        in_head = (len(self.drawing) + len(self.scoring)) * model.vocab * model.hidden
        return 2 * (in_layers + in_head) + attention_flops(self.spans, model, shortest=1)


def attention_flops(spans: Spans, model: ModelSpec, shortest: int) -> float:
    """Attention's work on the spans that have at least ``shortest`` tokens."""
    lengths = spans.ends - spans.starts
    queries = np.where(lengths >= shortest, lengths, 0)
    mean_keys = spans.starts + lengths / 2
    pairs = float(np.dot(queries, mean_keys))
    return 4 * pairs * model.query_values  # Scores and values each take a product and a sum.


def step_inputs(step: Step) -> StepInputs:
    bounds = np.array([(span.row, span.start, span.end) for span in step.spans], np.int32)
    rows, starts, ends = bounds.T.copy()
    spans = Spans(rows, starts, ends)

    drawing: list[int] = []
    scoring: list[int] = []
    wanted: list[Wanted] = []
    tokens = 0  # in the spans so far
    for span in step.spans:
        tokens += span.end - span.start
        if span.samples:  # It draws at its last token, and at each of its guesses.
            drawing += range(tokens - 1 - span.drafted, tokens)
        if span.scored:
            shift = tokens - span.end  # from a position to an index
            scoring += [shift + position for position in span.scored]
            wanted += _wanted(span, span.scored)

    forced = {span.row: span.forced for span in step.spans if span.forced}
    slots = _joined([span.slots for span in step.spans])
    window_slots = None
    if step.spans[0].window_slots:
        window_slots = _joined([span.window_slots for span in step.spans if span.window_slots])
    return StepInputs(
        new_rows=step.new_rows,
        forced=forced,
        spans=spans,
        slots=slots,
        window_slots=window_slots,
        runs=_runs(step) if step.spans[0].runs else None,
        groups=step.groups,
        drawing=np.array(drawing, np.int32),
        scoring=scoring,
        wanted=wanted,
        images=step.images,
    )


def empty_step() -> StepInputs:
    nothing = np.empty(0, np.int32)
    spans = Spans(rows=nothing, starts=nothing, ends=nothing)
    return StepInputs(
        new_rows=(),
        forced={},
        spans=spans,
        slots=nothing,
        window_slots=None,
        runs=NO_RUNS,
        groups=(),
        drawing=nothing,
        scoring=[],
        wanted=[],
    )


def _runs(step: Step) -> Runs:
    """The spans' runs, end to end as their tokens are."""
    fields = []
    for span in step.spans:
        start = span.start
        for end, source, target in span.runs:
            fields.append((end - start, source, target))
            start = end
    counts, sources, targets = np.array(fields, np.int32).T.copy()
    return Runs(offsets(counts)[:-1], counts, sources, targets)


def _joined(parts: "list[array[int]]") -> Ints:
    return np.frombuffer(b"".join(parts), np.int32)


def _wanted(span: Span, scored: range) -> list[Wanted]:
    """What each scored position reports. From the prompt's last on, they score forced output."""
    job = span.job
    of_prompt = Wanted(job.id, job.prompt_logprobs or 0)
    of_output = Wanted(job.id, job.logprobs or 0)
    last = job.prompt_length - 1
    return [of_prompt if position < last else of_output for position in scored]
