"""Runs the scheduler's steps on the device. Nothing but `wait` blocks on it."""

from array import array
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from radixlm_kernels.batch import Attention, Batch, Heads, offsets, staged, upload
from radixlm_kernels.torch_attention import TorchAttention

from ..core.kv_cache import PADDING_SLOT
from ..core.step import Span, Step, StepResult
from ..messages import Limits
from ..models.llama import Llama
from ..models.rope import rotation_table
from ..outputs import Logprob
from .graphs import DecodeGraphs
from .logprobs import ROWS_AT_ONCE, Scores, score, to_host
from .sampler import sample


class Forward(NamedTuple):
    logits: Tensor | None  # a row for each span that samples
    prompt_scores: list[Scores]


class Sampled(NamedTuple):
    job_ids: list[int]
    tokens: Tensor | None
    scores: list[Scores]
    prompt_scores: list[Scores]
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
            self._prepare((), rows, inputs, attention)
            return inputs, attention

        def run(inputs: Tensor, attention: Attention, logits: Tensor) -> None:
            logits.copy_(self.model.logits(self._hidden(inputs, attention)))

        self.graphs.capture(self.kv.new_empty(self.limits.max_running, self.model.config.vocab), prepare, run, quiet)

    def forward(self, step: Step) -> Forward:
        for new in step.new_rows:
            self._fill(self.tokens[new.row], new.tokens)
            self._fill(self.slots[new.row], new.cached_slots)
        spans = step.spans
        decodes = all(span.samples and span.end - span.start == 1 and span.scored is None for span in spans)
        if decodes and (graph := self.graphs.find(len(spans))):
            self._prepare(spans, graph.rows - len(spans), graph.inputs, graph.attention)
            graph.captured.replay()
            return Forward(graph.logits[: len(spans)], [])

        ends = np.cumsum([span.end - span.start for span in spans])
        inputs = self.tokens.new_empty(3, ends[-1])
        self._prepare(spans, 0, inputs, self.attention)
        hidden = self._hidden(inputs, self.attention)
        sampled = ends[[span.samples for span in spans]] - 1
        logits = self.model.logits(hidden[upload(sampled, self.device)]) if len(sampled) else None
        return Forward(logits, self._score_prompts(spans, ends.tolist(), hidden, inputs[0]))

    def _fill(self, row: Tensor, values: "array[int]") -> None:
        if values:
            row[: len(values)].copy_(staged(np.frombuffer(values, np.int32), self.device), non_blocking=True)

    def _prepare(self, spans: tuple[Span, ...], padding: int, inputs: Tensor, attention: Attention) -> None:
        """Fill ``inputs`` with each token's cell in the tables, position and slot, and plan attention."""
        batch = Batch(
            np.array([span.row for span in spans] + [self.limits.max_running] * padding, np.int32),
            np.array([span.start for span in spans] + [0] * padding, np.int32),
            np.array([span.end for span in spans] + [1] * padding, np.int32),
        )
        slots = np.frombuffer(
            b"".join([span.slots for span in spans] + [array("i", [PADDING_SLOT] * padding)]), np.int32
        )
        lengths = batch.ends - batch.starts
        positions = np.arange(len(slots), dtype=np.int32) + np.repeat(batch.starts - offsets(lengths)[:-1], lengths)
        cells = np.repeat(batch.rows, lengths) * self.limits.context_length + positions
        inputs.copy_(staged(np.stack([cells, positions, slots]), self.device), non_blocking=True)
        self.slots.view(-1)[inputs[0]] = inputs[2]
        attention.plan(batch, self.slots)

    def _hidden(self, inputs: Tensor, attention: Attention) -> Tensor:
        cells, positions, slots = inputs
        tokens = self.tokens.view(-1).index_select(0, cells)
        return self.model.forward(tokens, positions, slots, self.rotations, self.kv, attention)

    def _score_prompts(self, spans: tuple[Span, ...], ends: list[int], hidden: Tensor, cells: Tensor) -> list[Scores]:
        indices: list[int] = []
        wanted: list[tuple[int, int]] = []
        for span, end in zip(spans, ends, strict=True):
            if span.scored:
                indices += [end - span.end + position for position in span.scored]
                wanted += [(span.job.id, span.job.prompt_logprobs or 0)] * len(span.scored)
        scores = []
        for first in range(0, len(indices), ROWS_AT_ONCE):
            part = slice(first, first + ROWS_AT_ONCE)
            at = upload(np.array(indices[part]), self.device)
            scores.append(score(self.model.logits(hidden[at]), self.tokens.view(-1)[cells[at] + 1], wanted[part]))
        return scores

    def sample(self, step: Step, forward: Forward) -> Sampled:
        spans = [span for span in step.spans if span.samples]
        scores: list[Scores] = []
        tokens = done = None
        if forward.logits is not None:
            picked, scores = sample(spans, forward.logits, self.tokens, self.model.kernels)
            tokens = to_host(picked)
        if self.device.type == "cuda":
            done = torch.cuda.Event()
            done.record()
        return Sampled([span.job.id for span in spans], tokens, scores, forward.prompt_scores, done)

    def wait(self, sampled: Sampled) -> StepResult:
        if sampled.done is not None:
            sampled.done.synchronize()
        tokens = [] if sampled.tokens is None else sampled.tokens.tolist()
        prompt_logprobs: dict[int, list[Logprob]] = {}
        for scores in sampled.prompt_scores:
            for job_id, logprob in scores.read():
                prompt_logprobs.setdefault(job_id, []).append(logprob)
        logprobs = dict(pair for scores in sampled.scores for pair in scores.read())
        return StepResult(dict(zip(sampled.job_ids, tokens, strict=True)), logprobs, prompt_logprobs)
