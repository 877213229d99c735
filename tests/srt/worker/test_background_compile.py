"""A start does not wait for FlashInfer's compiler. A fake stands for FlashInfer, on the CPU."""

import os
import sys
import threading
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from driver import job
from harness import load
from radixlm_kernels.attention.interface import LONG_SPAN, Heads
from radixlm_kernels.attention.plain import TorchAttention
from radixlm_srt.common.config import EngineConfig
from radixlm_srt.worker import gpu_setup
from radixlm_srt.worker.gpu_setup import HAS_COMPILED, MEANWHILE, GpuSetup
from tiny import make_model

gpu = pytest.importorskip("radixlm_kernels.attention.gpu", reason="needs Triton")

DTYPE = torch.float32
PROMPT = [4 + i % 200 for i in range(LONG_SPAN + 20)]
LONGEST_WAIT = 60  # seconds, so that a failing test leaves no thread behind


class FakePaged:
    """What `attention/paged.py` offers. Its compiler ends when it is told to."""

    def __init__(self):
        self.may_end = threading.Event()
        self.errors = {}  # by the function that raises it
        self.trial_threads = []
        self.planned_tokens = []
        self.compilers_niceness = None
        self.Setup = lambda heads, dtype, workspace, table: TorchAttention(dtype, table, True, 0)
        self.Decode = lambda attention: attention

    def compile_prefill(self, heads, dtype, device):
        self.compilers_niceness = os.nice(0)
        self.may_end.wait(LONGEST_WAIT)
        if error := self.errors.get("compile_prefill"):
            raise error

    def build(self, kind, heads, dtype, device):
        self.trial_threads.append(threading.current_thread())
        if error := self.errors.get("build"):
            raise error

    def make_workspace(self, heads, device):
        return None

    def prefill_backend(self, device):
        return "fake"

    def Prefill(self, attention, fp8=False):
        plan = attention.plan

        def recording(spans, groups, tokens):
            self.planned_tokens.append(tokens)
            plan(spans, groups, tokens)

        attention.plan = recording
        return attention


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("background"), "qwen3", head_dim=64)


@pytest.fixture
def paged(monkeypatch):
    """The fake, on a machine where torch stands for Triton's attention."""
    fake = FakePaged()
    monkeypatch.setitem(sys.modules, "radixlm_kernels.attention.paged", fake)
    monkeypatch.setattr("radixlm_kernels.attention.paged", fake, raising=False)
    monkeypatch.setattr(gpu, "find_spec", lambda name: SimpleNamespace())
    monkeypatch.setattr(gpu, "generation", lambda device: 0)  # Long spans stay with the short.
    monkeypatch.setattr(
        gpu,
        "TreeAttention",
        lambda heads, dtype, tiles, table, *_: TorchAttention(dtype, table, True, 0),
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(GpuSetup, "_compile_kernels", lambda *arguments: None)
    monkeypatch.setattr(gpu_setup, "CACHED_BUILD_SECONDS", 0)
    yield fake
    fake.may_end.set()


def start(model, **options):
    """A driver whose runner a `GpuSetup` has equipped, that setup, and its report."""
    driver = load(model, dtype="float32", prefix_cache=False)
    runner = driver.runner
    config = EngineConfig(model="", cuda_graphs=False, **options)
    setup = GpuSetup(config, runner.kinds, DTYPE, runner.device, plain=True)
    return driver, setup, setup.equip(runner)


def finish_compiling(paged, setup):
    paged.may_end.set()
    assert setup._builds_have_ended(LONGEST_WAIT)


def test_triton_serves_until_the_build_ends_and_the_text_is_the_same(model, paged, capsys):
    driver, setup, report = start(model)
    assert (report.names["attention"], report.warning) == (MEANWHILE, None)
    (before,) = driver.run(job(0, PROMPT, 4))
    driver.add(job(1, PROMPT, 4))  # This one runs across the change.
    driver.step()
    assert paged.planned_tokens == []

    finish_compiling(paged, setup)
    (after,) = driver.run(job(2, PROMPT, 4))
    assert paged.planned_tokens == [len(PROMPT)]
    assert before.tokens == driver.results[1].tokens == after.tokens
    assert paged.trial_threads == [threading.current_thread()]  # No other may use the device.
    assert capsys.readouterr().err.count(HAS_COMPILED) == 1


def test_the_compiler_gives_way_to_the_core(model, paged):
    own = os.nice(0)
    _, setup, _ = start(model)
    finish_compiling(paged, setup)
    assert os.nice(0) == own
    assert paged.compilers_niceness == min(own + gpu_setup.BUILD_NICENESS, 19)


@pytest.mark.parametrize("failing", ["compile_prefill", "build"])
def test_a_late_failure_is_told_once_and_triton_goes_on(model, paged, capsys, failing):
    paged.errors[failing] = RuntimeError("nvcc gave up")
    driver, setup, _ = start(model, quiet=True)
    finish_compiling(paged, setup)
    (result,) = driver.run(job(0, PROMPT, 4))
    assert len(result.tokens) == 4
    assert paged.planned_tokens == []
    assert capsys.readouterr().err.count("nvcc gave up") == 1


@pytest.mark.parametrize("error", [None, RuntimeError("no nvcc")])
def test_a_build_that_ends_at_once_is_in_the_first_report(model, paged, monkeypatch, error):
    monkeypatch.setattr(gpu_setup, "CACHED_BUILD_SECONDS", LONGEST_WAIT)
    paged.errors["compile_prefill"] = error
    paged.may_end.set()
    driver, _, report = start(model)
    assert driver.runner.before_eager_step is None
    if error:
        assert report.names["attention"] == "tree attention"
        assert "no nvcc" in report.warning
    else:
        assert "FlashInfer fake" in report.names["attention"]
        assert report.warning is None


@pytest.mark.parametrize(
    "options", [{"background_compile": False}, {"tp": 2}, {"tree_attention": False}], ids=str
)
def test_some_starts_wait(model, paged, monkeypatch, options):
    notice = gpu_setup._notice

    def end_when_awaited(text, quiet):
        if text == gpu_setup.COMPILING_FLASHINFER:
            paged.may_end.set()
        return notice(text, quiet)

    monkeypatch.setattr(gpu_setup, "_notice", end_when_awaited)
    driver, _, report = start(model, **options)
    assert "FlashInfer fake" in report.names["attention"]
    assert driver.runner.before_eager_step is None


@pytest.mark.gpu
def test_flashinfer_is_compiled_ahead_as_its_plans_ask_for_it():
    prefill = pytest.importorskip("flashinfer.prefill")
    from radixlm_kernels.attention import paged

    arguments = (Heads(9, 3, 64), torch.bfloat16, torch.device("cuda"))
    prefill.get_batch_prefill_module.cache_clear()
    paged.compile_prefill(*arguments)
    paged.build(paged.Prefill, *arguments)
    assert prefill.get_batch_prefill_module.cache_info().misses == 1


@pytest.mark.parametrize(("free_gib", "most_threads"), [(0.7, 0), (1.9, 0), (3, 3), (60, 8)])
def test_a_full_card_compiles_on_few_threads(model, monkeypatch, free_gib, most_threads):
    runner = load(model, dtype="float32").runner
    threads = []

    def note_thread(hidden):
        threads.append(threading.current_thread())
        time.sleep(0.02)

    monkeypatch.setattr(gpu_setup, "free_memory", lambda device: int(free_gib * 2**30))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(runner.model, "logits", note_thread)
    monkeypatch.setattr(runner, "hidden", lambda *_: [])
    setup = SimpleNamespace(_config=EngineConfig(model=""))
    GpuSetup._compile_kernels(setup, runner, runner.attention)
    assert len(threads) == len(gpu_setup.COMPILED_SIZES + gpu_setup.MORE_SIZES)
    others = set(threads) - {threading.current_thread()}
    assert len(others) <= most_threads
    assert bool(others) == bool(most_threads)


def test_a_start_compiles_for_the_widest_step_whatever_its_size(model, monkeypatch):
    runner = load(model, dtype="float32", step_tokens=200).runner
    sizes = []
    monkeypatch.setattr(gpu_setup, "free_memory", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(runner.model, "logits", lambda hidden: sizes.append(len(hidden)))
    setup = SimpleNamespace(_config=EngineConfig(model=""))
    GpuSetup._compile_kernels(setup, runner, runner.attention)
    assert sizes[-3:] == [176, 192, 200]
