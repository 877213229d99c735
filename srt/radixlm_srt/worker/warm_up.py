"""Runs the largest steps once, so that no request is the first to load a kernel or find a limit."""

from math import ceil

import torch
from msgspec.structs import replace

from radixlm_kernels.attention.interface import LONG_SPAN

from ..common.config import EngineConfig
from ..common.messages import ID_BYTES, MASK_WORD_BITS, Job
from ..grammar.compiler import Compiler
from ..scheduler.loop import StepLoop
from ..scheduler.step import Runner
from .results import Sampled
from .runner import Forward, ModelRunner

OUTPUT_TOKENS = 2  # one from a prompt's step, and one from a decoding step


def warm_up(runner: ModelRunner, leader: Runner[Forward, Sampled]) -> None:
    """``leader`` is what the scheduler drives: the runner itself, or rank 0's wrapping of it."""
    if runner.limits.context_length <= OUTPUT_TOKENS:
        return
    config = EngineConfig(model="", prefix_cache=False)
    loop = StepLoop(leader, runner.limits, config, Compiler("unused"))
    _run_each_sampler(loop, runner)
    _run_long_spans(loop, runner)
    _run_masks(runner)


def _run_each_sampler(loop: StepLoop, runner: ModelRunner) -> None:
    """Take every path of the sampler, and the costliest with all rows and a full step."""
    limits = runner.limits
    filling_length = ceil(limits.step_tokens / limits.max_running) + 1
    length = min(filling_length, limits.context_length - OUTPUT_TOKENS)
    greedy = _job(length, OUTPUT_TOKENS)
    drawing = replace(greedy, temperature=1)
    costliest = replace(drawing, top_p=0.5, repetition_penalty=2, logprobs=2, prompt_logprobs=2)
    _run(loop, greedy, count=1)
    _run(loop, replace(drawing, top_k=2, min_p=0.1), count=1)
    _run(loop, replace(drawing, top_p=0.5), count=1)
    _run(loop, replace(drawing, logit_bias={0: 1}), count=1)
    _run(loop, costliest, count=limits.max_running)


def _run_long_spans(loop: StepLoop, runner: ModelRunner) -> None:
    """FlashInfer has one kernel for many long spans, and another for a few very long ones."""
    limits = runner.limits
    longest = limits.context_length - 1
    step_tokens = min(limits.step_tokens, limits.kv_tokens)
    for length in {min(2 * LONG_SPAN, longest), min(limits.step_tokens, longest)}:
        _run(loop, _job(length, max_tokens=1), count=max(step_tokens // length, 1))


def _run_masks(runner: ModelRunner) -> None:
    """Mask logits as the model gives them, and as penalties leave them."""
    model = runner.model
    vocab = model.spec.vocab
    rows = torch.zeros(1, dtype=torch.int32, device=runner.device)
    bits = rows.new_zeros(1, ceil(vocab / MASK_WORD_BITS))
    for dtype in (model.dtype, torch.float32):
        model.kernels.mask(rows.new_zeros(1, vocab, dtype=dtype), rows, bits)


def _job(prompt_length: int, max_tokens: int) -> Job:
    prompt = bytes(prompt_length * ID_BYTES)  # token 0, over and over
    return Job(id=0, prompt=prompt, max_tokens=max_tokens)


def _run(loop: StepLoop, job: Job, count: int) -> None:
    for job_id in range(count):
        loop.add(replace(job, id=job_id))
    while loop.busy:
        loop.step()
