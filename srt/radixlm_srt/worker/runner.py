"""Runs the scheduler's steps on the device. Nothing but `wait` blocks on it."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from radixlm_kernels.arrays import Ints, ranges, staged, upload
from radixlm_kernels.attention.interface import LONG_SPAN, Attention, Groups, Spans
from radixlm_kernels.attention.plain import TorchAttention

from ..common.messages import Limits
from ..common.outputs import Logprob
from ..models.base import Model
from ..scheduler.kv_cache import PADDING_SLOT
from ..scheduler.step import Masks, Step, StepResult
from .graphs import WIDE_SIZES, Graph, Graphs, graph_sizes
from .inputs import StepInputs, attention_flops, step_inputs
from .logprobs import ROWS_AT_ONCE, Scores, score, to_host
from .sampler import sample

WIDE_GRAPH_FLOPS = 2**44  # A GPU takes about as long over this as an eager step takes to launch.
# In a graph, tree attention takes long spans too. It is slower at them than FlashInfer, which shows past this.
GRAPH_ATTENTION_FLOPS = 2**43


class Forward(NamedTuple):
    plan: StepInputs
    logits: Tensor | None  # a row for each draw
    known_scores: list[Scores]


class Sampled(NamedTuple):
    job_ids: list[int]
    tokens: Tensor | None
    scores: list[Scores]
    known_scores: list[Scores]
    done: torch.cuda.Event | None


class ModelRunner:
    def __init__(self, model: Model, limits: Limits, kv_dtype: torch.dtype, share: bool) -> None:
        config, dtype, device = model.config, model.dtype, model.device
        self.model, self.limits, self.device, self._share = model, limits, device, share
        self.kv = torch.empty(
            config.layers, 2, limits.kv_tokens + 1, config.kv_heads, config.head_size, dtype=kv_dtype, device=device
        )
        # A request keeps one row of each while it runs. The last row is the graphs' padding.
        self.tokens = torch.zeros(limits.max_running + 1, limits.context_length, dtype=torch.int32, device=device)
        self.slots = torch.zeros_like(self.tokens)
        self.graphs = Graphs()
        self.attention: Attention = TorchAttention(dtype, self.slots, share)
        self.latest: tuple[StepInputs, ...] = ()  # the steps that the device may still be running
        self._mixed_graphs = False
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def capture_graphs(self, attention_for: Callable[[int], Attention], mixed: bool, quiet: bool) -> None:
        """With ``mixed``, the attentions take spans of any length; otherwise only those of one token."""

        def run(inputs: Tensor, attention: Attention, output: Tensor) -> None:
            hidden = self.hidden(inputs, attention)
            if len(output) > most:
                output.copy_(hidden)
            else:
                self.model.logits(hidden, output)

        self._mixed_graphs, most, config = mixed, self.limits.max_running, self.model.config
        widest = min(WIDE_GRAPH_FLOPS // (2 * config.layer_parameters), self.limits.step_tokens) if mixed else 0
        wide = [tokens for tokens in WIDE_SIZES if most < tokens <= widest]
        logits = self.kv.new_empty(most, config.vocab, dtype=self.model.dtype)
        hidden = logits.new_empty(max(wide, default=0), config.hidden)
        outputs = [logits[:tokens] for tokens in graph_sizes(most)] + [hidden[:tokens] for tokens in wide]
        self.graphs.capture(outputs, attention_for, self.padding, run, quiet)

    def padding(self, tokens: int, attention: Attention) -> Tensor:
        """Plan a step of nothing but padding, and return its inputs."""
        inputs, nothing = self.tokens.new_empty(3, tokens), np.empty(0, np.int32)
        self._prepare(Spans(nothing, nothing, nothing), (), nothing, inputs, attention)
        return inputs

    def forward(self, step: Step) -> Forward:
        return self.run(step_inputs(step))

    def run(self, plan: StepInputs) -> Forward:
        self.latest = (*self.latest[-1:], plan)
        for new in plan.new_rows:
            self._fill(self.tokens[new.row], new.tokens)
            self._fill(self.slots[new.row], new.cached_slots)
        if plan.forced:
            self._write_forced(plan.forced)

        batch, slots, groups = plan.batch, plan.slots, plan.groups if self._share else ()
        if graph := self._graph_for(batch, len(slots)):
            inputs = graph.inputs
            self._prepare(batch, groups, slots, inputs, graph.attention)
            graph.captured.replay()
            output, has_logits = graph.output, graph.tokens <= self.limits.max_running
            if has_logits and len(plan.drawing) == len(slots) and not plan.scoring:
                return Forward(plan, output[: len(slots)], [])
        else:
            inputs = self.tokens.new_empty(3, len(slots))
            self._prepare(batch, groups, slots, inputs, self.attention)
            output, has_logits = self.hidden(inputs, self.attention), False

        def logits_at(at: Tensor) -> Tensor:
            return output[at] if has_logits else self.model.logits(output[at])

        logits = logits_at(upload(plan.drawing, self.device)) if len(plan.drawing) else None
        scores = []
        for first in range(0, len(plan.scoring), ROWS_AT_ONCE):
            part = slice(first, first + ROWS_AT_ONCE)
            at = upload(np.array(plan.scoring[part]), self.device)
            scores.append(score(logits_at(at), self.tokens.view(-1)[inputs[0][at] + 1], plan.wanted[part]))
        return Forward(plan, logits, scores)

    def _graph_for(self, batch: Spans, tokens: int) -> Graph | None:
        graph = self.graphs.find(tokens)
        if graph is None or tokens == len(batch.rows):
            return graph
        suits = self._mixed_graphs and attention_flops(batch, self.model.config, LONG_SPAN) < GRAPH_ATTENTION_FLOPS
        return graph if suits else None

    def _fill(self, row: Tensor, values: "array[int]") -> None:
        if values:
            row[: len(values)].copy_(staged(np.frombuffer(values, np.int32), self.device), non_blocking=True)

    def _write_forced(self, runs: "list[tuple[int, int, array[int]]]") -> None:
        """Each is a row, a position and the tokens from there on. One copy takes them all."""
        width = self.limits.context_length
        starts, lengths = np.array([(row * width + at, len(tokens)) for row, at, tokens in runs], np.int32).T
        values = np.frombuffer(b"".join([tokens for _, _, tokens in runs]), np.int32)
        cells, tokens = upload(np.stack([ranges(starts, lengths), values]), self.device)
        self.tokens.view(-1)[cells] = tokens

    def _prepare(self, batch: Spans, groups: Groups, slots: Ints, inputs: Tensor, attention: Attention) -> None:
        """Fill ``inputs`` with each token's cell in the tables, position and slot, then padding; and plan attention."""
        lengths, count, width = batch.ends - batch.starts, len(slots), self.limits.context_length
        columns = np.empty(inputs.shape, np.int32)
        columns[1:, :count] = ranges(batch.starts, lengths), slots
        columns[0, :count] = (batch.rows * width).repeat(lengths) + columns[1, :count]
        columns[:, count:] = [[self.limits.max_running * width], [0], [PADDING_SLOT]]
        inputs.copy_(staged(columns, self.device), non_blocking=True)
        if attention.plan_reads_table:
            self.slots.view(-1)[inputs[0]] = inputs[2]
        attention.plan(batch, groups, inputs.shape[1])

    def hidden(self, inputs: Tensor, attention: Attention) -> Tensor:
        cells, positions, slots = inputs
        if not attention.plan_reads_table:  # Here it is part of the graph, and costs the host nothing.
            self.slots.view(-1)[cells] = slots
        tokens = self.tokens.view(-1).index_select(0, cells)
        return self.model.forward(tokens, positions, slots, self.kv, attention)

    def sample(self, step: Step, forward: Forward, masks: Masks | None) -> Sampled:
        spans = [span for span in step.spans if span.samples]
        if any(span.drafted for span in spans):
            spans = [span._replace(end=span.end - back) for span in spans for back in range(span.drafted, -1, -1)]
        scores: list[Scores] = []
        tokens = done = None
        if forward.logits is not None:
            picked, scores = sample(spans, forward.logits, self.tokens, masks, self.model.kernels)
            tokens = to_host(picked)
        if self._stream is not None:
            done = self._stream.record_event()
        return Sampled([span.job.id for span in spans], tokens, scores, forward.known_scores, done)

    def is_idle(self) -> bool:
        return self._stream is not None and self._stream.query()

    def wait(self, sampled: Sampled) -> StepResult:
        if sampled.done is not None:
            sampled.done.synchronize()
        tokens = [] if sampled.tokens is None else sampled.tokens.tolist()
        known: dict[int, list[Logprob]] = {}
        for scores in sampled.known_scores:
            for job_id, logprob in scores.read():
                known.setdefault(job_id, []).append(logprob)
        logprobs = [pair for scores in sampled.scores for pair in scores.read()]
        result = StepResult(dict(zip(sampled.job_ids, tokens, strict=True)), dict(logprobs), known)
        return result if len(result.tokens) == len(tokens) else _with_drafts(sampled.job_ids, tokens, logprobs, known)


def _with_drafts(
    job_ids: list[int], tokens: list[int], logprobs: list[tuple[int, Logprob]], known: dict[int, list[Logprob]]
) -> StepResult:
    """Some jobs have several draws, in order."""
    result, scored, unread = StepResult({}, {}, known, {}), dict(logprobs), iter(logprobs)
    for job_id, token in zip(job_ids, tokens, strict=True):
        logprob = next(unread)[1] if job_id in scored else None
        if job_id in result.tokens:
            result.after_drafts.setdefault(job_id, []).append((token, logprob))
            continue
        result.tokens[job_id] = token
        if logprob:
            result.logprobs[job_id] = logprob
    return result
