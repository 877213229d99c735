"""How memory is shared between the main pool and those of windows and of states."""

from pathlib import Path
from unittest import mock

import pytest
import torch

from driver import job
from radixlm_srt import StartupError
from radixlm_srt.common.config import EngineConfig
from radixlm_srt.models.blocks.attention import AttentionBlock
from radixlm_srt.models.blocks.base import Conditions
from radixlm_srt.models.read import read_spec
from radixlm_srt.models.specs.model import ModelSpec
from radixlm_srt.scheduler.scheduler import Scheduler
from radixlm_srt.scheduler.step import StepResult
from radixlm_srt.worker.memory import MemoryPlanner

SHAPES = Path(__file__).parents[3] / "bench" / "models"
H100_FREE = 78 * 2**30


def plan(shape, **options):
    config = EngineConfig(model="", **{"context_length": 20_000, "step_tokens": 8448} | options)
    spec = read_spec(SHAPES / shape)
    return MemoryPlanner(config, spec, torch.bfloat16, torch.device("cuda"), True).plan(H100_FREE)


def most_running(limits):
    """How many unrelated requests of 16,000 tokens the scheduler comes to decode at once."""
    scheduler = Scheduler(limits, prefix_cache=True, lease_seconds=0)
    for i in range(40):
        scheduler.add(job(i, [i] * 16_000, max_tokens=200))
    for _ in range(100):
        step = scheduler.plan()
        scheduler.commit(step, StepResult({s.job.id: 1 for s in step.spans if s.samples}, {}, {}))
    assert scheduler.stats().preemptions == 0
    return len(step.spans)


def test_windows_let_four_times_as_many_long_requests_run():
    with_windows = plan("gemma-4-26b-a4b")
    with (
        mock.patch.object(ModelSpec, "window", return_value=0),
        mock.patch.object(ModelSpec, "window_values", return_value=0),
    ):
        keeping_all = plan("gemma-4-26b-a4b")
    assert most_running(with_windows) >= 4 * most_running(keeping_all) > 0


def test_many_short_requests_fit_the_windows_too():
    scheduler = Scheduler(plan("gemma-4-26b-a4b"), prefix_cache=True, lease_seconds=0)
    for i in range(128):
        scheduler.add(job(i, [0] * 2000 + [i + 1] * 544, max_tokens=96))
    while step := scheduler.plan():
        scheduler.commit(step, StepResult({s.job.id: 1 for s in step.spans if s.samples}, {}, {}))
    assert scheduler.stats().preemptions == 0


@pytest.mark.parametrize(
    ("shape", "step_tokens", "fp8", "mib"),
    [
        ("llama-8b", 8448, False, 256),
        ("llama-8b", 512, False, 0),  # No span is long enough for the copy to pay.
        ("llama-8b", 512, True, 320),
        ("gemma-4-26b-a4b", 8448, False, 0),  # Neither of its kinds goes to FlashInfer.
    ],
)
def test_gathered_keys_count_only_where_they_are_made(shape, step_tokens, fp8, mib):
    for spec in set(read_spec(SHAPES / shape).attentions):
        on_gpu = Conditions(step_tokens, 2, True, context_length=20_000, fp8_keys=fp8)
        in_torch = on_gpu._replace(gpu_attention=False)
        with_copy, without = (AttentionBlock.needs(spec, each) for each in (on_gpu, in_torch))
        assert with_copy.activations - without.activations == mib * 2**20


def test_a_context_within_the_window_needs_one_pool():
    limits = plan("gemma-4-26b-a4b", context_length=1024)
    assert (limits.window, limits.window_tokens) == (0, 0)


def test_a_restart_gets_the_pools_that_it_asks_for():
    first = plan("gpt-oss-20b")
    assert (
        plan("gpt-oss-20b", kv_tokens=first.kv_tokens, window_tokens=first.window_tokens) == first
    )


def test_a_pool_of_windows_must_hold_one():
    with pytest.raises(StartupError, match="window_tokens must be over"):
        plan("gpt-oss-20b", window_tokens=128)


def test_128_chats_keep_three_checkpoints_each_and_a_restart_gets_the_same():
    first = plan("qwen3.5-9b")
    assert first.state_slots >= 4 * 128
    assert first.kv_tokens >= 128 * 6000
    assert plan("qwen3.5-9b", kv_tokens=first.kv_tokens, state_slots=first.state_slots) == first


def test_states_give_way_to_a_chosen_pool_and_to_few_rows():
    usual = plan("qwen3.5-9b")
    assert 2 <= plan("qwen3.5-9b", kv_tokens=2 * usual.kv_tokens).state_slots < usual.state_slots
    few = plan("qwen3.5-9b", max_running=8)
    assert few.state_slots == 24
    assert few.kv_tokens > 1.9 * usual.kv_tokens
    assert plan("llama-8b", state_slots=8) == plan("llama-8b")


@pytest.mark.parametrize(
    ("slots", "message"), [(1, "must be at least 2"), (2000, "2000 states .* Lower state_slots")]
)
def test_a_pool_of_states_that_cannot_be_had_is_refused(slots, message):
    with pytest.raises(StartupError, match=message):
        plan("qwen3.5-9b", state_slots=slots)
