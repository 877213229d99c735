"""The tier in host memory, under real models."""

import mmap
import random
from types import SimpleNamespace

import pytest
import torch

from driver import job
from families import make_kind
from harness import load
from radixlm_srt import Engine, SamplingParams, StartupError
from radixlm_srt.common.messages import Change
from radixlm_srt.worker import host_sizes
from radixlm_srt.worker.host_pools import HostPool
from tiny import make_model, random_ids

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SIZES = {"kv_tokens": 128, "host_kv_tokens": 2048}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (None, {}),
        (None, {"kv_dtype": "fp8"}),
        ("mixtral", {}),  # Every layer has a window.
        ("gemma4_small", {}),  # Some read another's keys.
        ("qwen3_5", {"state_slots": 3}),
    ],
)
def test_text_from_the_host_gives_what_it_gave_from_the_device(
    tmp_path, monkeypatch, kind, options, device
):
    monkeypatch.setattr(host_sizes, "STAGED_BYTES", 10_000)  # A copy takes several chunks.
    folder = make_kind(tmp_path, kind) if kind else make_model(tmp_path)
    driver = load(folder, device=device, dtype="float32", **SIZES, **options)
    rng = random.Random(0)
    prompt = random_ids(rng, 100)

    def ask():
        (result,) = driver.run(job(0, prompt, 6, logprobs=0))
        return result.cached, result.tokens, [each.logprob for each in result.logprobs]

    def check_a_round(from_host_before):
        assert ask()[0] == 0
        from_device = ask()
        assert driver.scheduler.stats().host_cached_tokens == from_host_before
        driver.run(job(1, random_ids(rng, 128), 0))
        assert ask() == from_device
        assert driver.scheduler.stats().host_cached_tokens == from_host_before + 99

    check_a_round(from_host_before=0)

    # The pools wake from a sleep at other addresses.
    assert driver.changes.make(Change(0, "sleep")) is None
    in_the_way = [torch.ones(2**power, device=device) for power in range(8, 18) for _ in range(4)]
    assert driver.changes.make(Change(0, "wake")) is None
    driver.scheduler.flush()  # as the core's process does
    check_a_round(from_host_before=99)
    assert all((each == 1).all() for each in in_the_way)


def test_host_memory_is_unlocked_before_it_is_freed(monkeypatch):
    locked = set()
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: locked.add(address) or 0,
        cudaHostUnregister=locked.remove,
    )
    empty = torch.empty
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch, "empty", lambda *shape, dtype, **_: empty(*shape, dtype=dtype))
    monkeypatch.setattr(HostPool, "_compile", lambda pool: None)
    pool = HostPool([torch.zeros(4, 8)], 16, torch.device("cuda"), move_rows=None)
    assert locked == {pool.rows.data_ptr()}
    assert pool.rows.shape == (17, 4)
    assert pool.rows.data_ptr() % mmap.PAGESIZE == 0
    del pool
    assert not locked


def test_each_rank_has_its_share_on_the_host(tiny_model):
    rng = random.Random(0)
    prompts = [random_ids(rng, 120) for _ in range(3)]
    params = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=0)
    with Engine(tiny_model, device="cpu", tp=2, quiet=True, **SIZES) as engine:
        cold = [engine.generate(prompt, params) for prompt in prompts]
        for prompt, first in zip(prompts, cold, strict=True):
            again = engine.generate(prompt, params)
            assert again.cached_tokens == 119
            wanted = [each.logprob for each in first.logprobs]
            assert [each.logprob for each in again.logprobs] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"host_kv_tokens": 2**31 - 1}, r"GiB of the host's memory.* Set it to \d+ or less"),
        ({"host_kv_tokens": 100, "prefix_cache": False}, "which is turned off"),
    ],
)
def test_a_tier_that_cannot_work_is_refused_at_the_start(tiny_model, options, cause):
    with pytest.raises(StartupError, match=cause):
        load(tiny_model, **options)
