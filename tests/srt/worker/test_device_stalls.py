"""The watch that the core keeps on its GPU, against a scripted device and clock."""

import sys
from array import array
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest

from driver import job
from harness import read_spec_here
from radixlm_srt.scheduler.step import Span, Step
from radixlm_srt.worker import watchers
from radixlm_srt.worker.inputs import step_inputs

# The ticks that `watch` allows one step.
ONE_STEP = round((watchers.STALL_SECONDS + 1) / watchers.TICK_SECONDS)


class Tick(NamedTuple):
    launched: int  # steps
    idle: bool | Exception  # whether the device is idle, or the error that asking it gives


def watch(model, monkeypatch, ticks):
    """Run the watch, which takes one of ``ticks`` off the list each time that it sleeps."""
    span = Span(job(0, [1], 1), 0, 0, 1, array("i", [1]), True, None)
    inputs = step_inputs(Step((), (span,), ()))
    spec = read_spec_here(model)
    # At this rate, each step is allowed a second more.
    monkeypatch.setattr(watchers, "SLOWEST_FLOPS", inputs.flops(spec))
    runner = mock.Mock(**{"model.spec": spec})
    launched = {1: (inputs,), 2: (inputs, inputs)}

    def sleep(seconds):
        tick = ticks.pop(0)
        runner.latest = launched[tick.launched]
        runner.is_idle.side_effect = [tick.idle]

    monkeypatch.setattr(watchers, "time", SimpleNamespace(sleep=sleep))
    watchers.watch_device(SimpleNamespace(fail=sys.exit), runner)


def test_a_gpu_has_stalled_when_one_step_outlasts_what_its_size_allows(tiny_model, monkeypatch):
    ticks = [Tick(launched=2, idle=True)] * 99  # while the host compiles
    ticks += [Tick(launched=1, idle=False)] * ONE_STEP
    ticks += [Tick(launched=2, idle=False)] * (ONE_STEP + 6)
    with pytest.raises(SystemExit, match=r"The GPU has stalled: it has not ended a step in 5\.5 s"):
        watch(tiny_model, monkeypatch, ticks)
    assert len(ticks) == 1


def test_a_cuda_error_late_in_a_long_step_is_not_called_a_stall(tiny_model, monkeypatch):
    ticks = [Tick(launched=2, idle=False)] * ONE_STEP
    ticks.append(Tick(launched=2, idle=RuntimeError("CUDA error")))
    watch(tiny_model, monkeypatch, ticks)
    assert not ticks
