"""Runs the scheduler's steps on the device. Nothing but `wait` blocks on it."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from radixlm_kernels.batch import Attention, Batch, Heads, Ints, offsets, staged, upload
from radixlm_kernels.torch_attention import TorchAttention

from ..core.kv_cache import PADDING_SLOT
from ..core.step import Masks, Span, Step, StepResult
from ..messages import Limits
from ..models.llama import Llama
from ..models.rope import rotation_table
from ..outputs import Logprob
from .graphs import WIDE_SIZES, DecodeGraphs, Graph, graph_sizes
from .logprobs import ROWS_AT_ONCE, Scores, score, to_host
from .sampler import sample

# Each takes a GPU about as long as an eager step takes to launch. Past them, a graph would gain nothing.
REREAD_BYTES = 2**34
WIDE_GRAPH_FLOPS = 2**42


class Forward(NamedTuple):
    logits: Tensor | None  # a row for each span that samples
    known_scores: list[Scores]


class Sampled(NamedTuple):
    job_ids: list[int]
    tokens: Tensor | None
    scores: list[Scores]
    known_scores: list[Scores]
    done: torch.cuda.Event | None


class ModelRunner:
    def __init__(self, model: Llama, limits: Limits) -> None:
        config, dtype, device = model.config, model.embedding.dtype, model.embedding.device
        self.model, self.limits, self.device = model, limits, device
        self.kv = torch.empty(
            config.layers, 2, limits.kv_tokens + 1, config.kv_heads, config.head_size, dtype=dtype, device=device
        )
        self.rotations = rotation_table(config.rope, config.head_size, limits.context_length, device)
        # A request keeps one row of each while it runs. The last row is the graphs' padding.
        self.tokens = torch.zeros(limits.max_running + 1, limits.context_length, dtype=torch.int32, device=device)
        self.slots = torch.zeros_like(self.tokens)
        self.graphs = DecodeGraphs()
        self.attention: Attention = TorchAttention(dtype, device)
        if model.kernels.flashinfer:
            from radixlm_kernels.flashinfer_attention import FlashInferAttention, make_workspace

            heads = Heads(config.heads, config.kv_heads, config.head_size)
            workspace, pages = make_workspace(heads, device), torch.zeros_like(self.slots).view(-1)
            self._flashinfer = lambda graph_rows: FlashInferAttention(heads, dtype, workspace, pages, graph_rows)
            self.attention = self._flashinfer(None)

    def capture_graphs(self, quiet: bool) -> None:
        def prepare(rows: int) -> tuple[Tensor, Attention]:
            inputs, attention = self.tokens.new_empty(3, rows), self._flashinfer(rows)
            nothing = np.empty(0, np.int32)
            self._prepare(Batch(nothing, nothing, nothing), nothing, inputs, attention, padding=rows)
            return inputs, attention

        def run(inputs: Tensor, attention: Attention, output: Tensor) -> None:
            hidden = self._hidden(inputs, attention)
            output.copy_(hidden if len(output) > most else self.model.logits(hidden))

        most, config = self.limits.max_running, self.model.config
        widest = min(WIDE_GRAPH_FLOPS // (2 * config.layer_parameters), self.limits.step_tokens, self.slots.numel())
        wide = [rows for rows in WIDE_SIZES if most < rows <= min(widest, 8 * most)]
        logits, hidden = self.kv.new_empty(most, config.vocab), self.kv.new_empty(max(wide, default=0), config.hidden)
        outputs = [logits[:rows] for rows in graph_sizes(most)] + [hidden[:rows] for rows in wide]
        self.graphs.capture(outputs, prepare, run, quiet)

    def forward(self, step: Step) -> Forward:
        for new in step.new_rows:
            self._fill(self.tokens[new.row], new.tokens)
            self._fill(self.slots[new.row], new.cached_slots)
        spans = step.spans
        for span in spans:
            if span.forced:
                self._fill(self.tokens[span.row, span.forced[0] :], span.forced[1])
        batch = Batch(*np.array([(span.row, span.start, span.end) for span in spans], np.int32).T.copy())
        slots = np.frombuffer(b"".join([span.slots for span in spans]), np.int32)
        ends = np.cumsum(batch.ends - batch.starts)
        sampled = ends[[span.samples for span in spans]] - 1

        if graph := self._graph_for(spans, batch, len(slots)):
            inputs, padding = graph.inputs, graph.rows - len(slots)
            self._prepare(batch, slots, inputs, graph.attention, padding)
            graph.captured.replay()
            output, has_logits = graph.output, graph.rows <= self.limits.max_running
            if has_logits and len(sampled) == len(slots) and not any(span.scored for span in spans):
                return Forward(output[: len(slots)], [])
        else:
            inputs = self.tokens.new_empty(3, len(slots))
            self._prepare(batch, slots, inputs, self.attention)
            output, has_logits = self._hidden(inputs, self.attention), False

        def logits_at(at: Tensor) -> Tensor:
            return output[at] if has_logits else self.model.logits(output[at])

        logits = logits_at(upload(sampled, self.device)) if len(sampled) else None
        return Forward(logits, self._score(spans, ends.tolist(), logits_at, inputs[0]))

    def _graph_for(self, spans: tuple[Span, ...], batch: Batch, tokens: int) -> Graph | None:
        """Forced runs, and prompts beside them, enter a graph as a row for each token. Each reads its context anew."""
        graph = self.graphs.find(tokens)
        if graph is None or tokens == len(spans):
            return graph
        if not any(span.job.grammar for span in spans):
            return None
        reads = int(np.dot(batch.ends - batch.starts, batch.ends.astype(np.int64)))
        rereads = (reads - int(batch.ends.sum())) * self.model.config.kv_values * self.kv.itemsize
        # Attention's page table, which is as large as `slots`, has an entry for each read.
        return graph if rereads < REREAD_BYTES and reads + graph.rows <= self.slots.numel() else None

    def _fill(self, row: Tensor, values: "array[int]") -> None:
        if values:
            row[: len(values)].copy_(staged(np.frombuffer(values, np.int32), self.device), non_blocking=True)

    def _prepare(
        self, batch: Batch, slots: Ints, inputs: Tensor, attention: Attention, padding: int | None = None
    ) -> None:
        """Fill ``inputs`` with each token's cell in the tables, position and slot, and plan attention.

        With ``padding`` the step is for a graph: every token is a span of its own, and that many fillers follow.
        """
        lengths = batch.ends - batch.starts
        positions = np.arange(len(slots), dtype=np.int32) + np.repeat(batch.starts - offsets(lengths)[:-1], lengths)
        columns = np.stack([np.repeat(batch.rows, lengths), positions, slots])
        if padding is not None:
            filler = np.array([[self.limits.max_running], [0], [PADDING_SLOT]], np.int32)
            columns = np.concatenate([columns, filler.repeat(padding, 1)], 1)
            batch = Batch(columns[0].copy(), columns[1], columns[1] + 1)
        columns[0] = columns[0] * self.limits.context_length + columns[1]
        inputs.copy_(staged(columns, self.device), non_blocking=True)
        self.slots.view(-1)[inputs[0]] = inputs[2]
        attention.plan(batch, self.slots)

    def _hidden(self, inputs: Tensor, attention: Attention) -> Tensor:
        cells, positions, slots = inputs
        tokens = self.tokens.view(-1).index_select(0, cells)
        return self.model.forward(tokens, positions, slots, self.rotations, self.kv, attention)

    def _score(
        self, spans: tuple[Span, ...], ends: list[int], logits_at: Callable[[Tensor], Tensor], cells: Tensor
    ) -> list[Scores]:
        indices: list[int] = []
        wanted: list[tuple[int, int]] = []
        for span, end in zip(spans, ends, strict=True):
            if span.scored:
                indices += [end - span.end + position for position in span.scored]
                job, last = span.job, span.job.prompt_length - 1
                wanted += [(job.id, (job.prompt_logprobs if at < last else job.logprobs) or 0) for at in span.scored]
        scores = []
        for first in range(0, len(indices), ROWS_AT_ONCE):
            part = slice(first, first + ROWS_AT_ONCE)
            at = upload(np.array(indices[part]), self.device)
            scores.append(score(logits_at(at), self.tokens.view(-1)[cells[at] + 1], wanted[part]))
        return scores

    def sample(self, step: Step, forward: Forward, masks: Masks | None) -> Sampled:
        spans = [span for span in step.spans if span.samples]
        scores: list[Scores] = []
        tokens = done = None
        if forward.logits is not None:
            picked, scores = sample(spans, forward.logits, self.tokens, masks, self.model.kernels)
            tokens = to_host(picked)
        if self.device.type == "cuda":
            done = torch.cuda.Event()
            done.record()
        return Sampled([span.job.id for span in spans], tokens, scores, forward.known_scores, done)

    def is_idle(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.current_stream().query()

    def wait(self, sampled: Sampled) -> StepResult:
        if sampled.done is not None:
            sampled.done.synchronize()
        tokens = [] if sampled.tokens is None else sampled.tokens.tolist()
        known: dict[int, list[Logprob]] = {}
        for scores in sampled.known_scores:
            for job_id, logprob in scores.read():
                known.setdefault(job_id, []).append(logprob)
        logprobs = dict(pair for scores in sampled.scores for pair in scores.read())
        return StepResult(dict(zip(sampled.job_ids, tokens, strict=True)), logprobs, known)
