"""Steps for the tests of attention and of its planner."""

import random
from typing import NamedTuple

import numpy as np

from driver import job
from radixlm_kernels.attention.interface import Spans
from radixlm_srt.common.messages import Limits
from radixlm_srt.scheduler.scheduler import Scheduler
from radixlm_srt.scheduler.step import StepResult

MOST_OUTPUT = 8  # tokens


class Traffic(NamedTuple):
    longest: int  # the most tokens in a prompt
    rows: int
    step_tokens: int
    steps: int

    @property
    def table_shape(self):
        return self.rows + 1, self.longest + MOST_OUTPUT


def last_tokens(ends, tokens_each=1):
    """Spans in which row i computes its last few tokens before ``ends[i]``."""
    ends = np.array(ends, np.int32)
    return Spans(np.arange(len(ends), dtype=np.int32), ends - tokens_each, ends)


def random_steps(traffic, seed):
    """Run the real scheduler while requests that branch off one another arrive and end.

    Yields each step, its spans, and the table of slots, which the next step overwrites.
    """
    rng = random.Random(seed)
    longest, rows, step_tokens, steps = traffic
    table = np.zeros(traffic.table_shape, np.int32)
    limits = Limits(rows * longest, longest + MOST_OUTPUT, rows, step_tokens, 2**16)
    scheduler = Scheduler(limits, prefix_cache=True, lease_seconds=0)
    prompts = [[]]
    for _ in range(steps):
        arrivals = rng.choice([0, 0, 1, rows // 2]) if scheduler.requests else 3
        for _ in range(arrivals):
            prompt = _branch(rng.choice(prompts[-6:]), longest, rng)
            prompts.append(prompt)
            scheduler.add(job(len(prompts), prompt, rng.randint(1, MOST_OUTPUT)))

        step = scheduler.plan()
        for new in step.new_rows:
            table[new.row] = 0
            table[new.row, : len(new.cached_slots)] = new.cached_slots
        for span in step.spans:
            table[span.row, span.start : span.end] = span.slots
        extents = np.array([(span.row, span.start, span.end) for span in step.spans], np.int32)
        yield step, Spans(*extents.T.copy()), table

        tokens = {span.job.id: 7 for span in step.spans if span.samples}
        scheduler.commit(step, StepResult(tokens, logprobs={}, scores={}))


def _branch(earlier, longest, rng):
    """A prompt that begins with some or all of an earlier one."""
    kept = rng.choice([len(earlier), len(earlier), rng.randint(0, len(earlier))])
    prefix = earlier[: min(kept, longest - 1)]
    fewest = 0 if prefix else 1
    added = rng.choice([fewest, 1, 3, 20, longest // 3])
    prompt = prefix + [rng.randrange(1000) for _ in range(added)]
    return prompt[:longest]
