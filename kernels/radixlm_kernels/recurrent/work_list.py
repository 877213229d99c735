"""The recurrent kernels' work list: its layout, and how a step's runs become one.

The list is one array of int32. A header says where three sections lie: the short spans, the long
spans, and the long spans' chunks. The runs come last, and each span points at its own by index.
"""

from typing import NamedTuple

import numpy as np

from ..arrays import Ints, ceil_div, offsets, ranges
from .interface import Runs

CHUNK = 64  # the most tokens in a chunk. No chunk crosses the end of a run.
FIELDS = 4  # of every record

USED_TOKENS = 0  # Those after them are padding.
SHORT_SPANS = 1  # the index of the section's start. Its end is in the next field.
LONG_SPANS = 2
CHUNKS = 3
HEADER_FIELDS = 5

# Runs and chunks have these fields.
FIRST = 0  # token
COUNT = 1
SOURCE = 2  # Spans have this one too. A chunk has its span's.
RUN_TARGET = 3
CHUNK_POSITION = 3  # how many of its span's tokens come before it

SPAN_RUNS_START = 0
SPAN_RUNS_END = 1


class WorkList(NamedTuple):
    """The list, and how many records each section has."""

    ints: Ints
    short_spans: int
    long_spans: int
    chunks: int


def most_ints(tokens: int) -> int:
    """The size of the longest list: each token is at most one span, one chunk and one run."""
    return HEADER_FIELDS + 3 * FIELDS * tokens


def make_work_list(runs: Runs, long_from: int) -> WorkList:
    """List the runs. A span of ``long_from`` tokens or more is long."""
    bounds = runs.span_bounds()
    token_bounds = offsets(runs.counts)
    lengths = np.diff(token_bounds[bounds])
    is_long = lengths >= long_from
    chunks = _chunks(runs, bounds, is_long)

    long_spans = int(is_long.sum())
    short_spans = len(lengths) - long_spans
    sections = HEADER_FIELDS + FIELDS * offsets(np.array([short_spans, long_spans, len(chunks)]))
    run_indices = sections[-1] + FIELDS * bounds
    spans = _records(run_indices[:-1], run_indices[1:], runs.sources[bounds[:-1]])
    order = np.lexsort((-lengths, is_long))  # In each section, the slowest starts first.

    parts = (token_bounds[-1:], sections, spans[order], chunks, _records(*runs))
    ints = np.concatenate(parts, axis=None, dtype=np.int32)
    return WorkList(ints, short_spans, long_spans, len(chunks))


def _chunks(runs: Runs, bounds: Ints, is_long: np.ndarray) -> Ints:
    """Cut up the runs of the long spans."""
    if not is_long.any():
        return np.zeros((0, FIELDS), np.int32)
    span_runs = np.diff(bounds)
    run_chunks = ceil_div(runs.counts, CHUNK) * is_long.repeat(span_runs)
    run = np.arange(len(run_chunks)).repeat(run_chunks)
    leading_run = bounds[:-1].repeat(span_runs)[run]
    skipped = CHUNK * ranges(np.zeros_like(run_chunks), run_chunks)
    firsts = runs.firsts[run] + skipped
    counts = np.minimum(runs.counts[run] - skipped, CHUNK)
    return _records(firsts, counts, runs.sources[leading_run], firsts - runs.firsts[leading_run])


def _records(*fields: Ints) -> Ints:
    records = np.zeros((len(fields[0]), FIELDS), np.int32)
    for index, field in enumerate(fields):
        records[:, index] = field
    return records
