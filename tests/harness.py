"""Loads a model into the test's own process."""

import gc
from functools import partial
from unittest import mock

import torch
from msgspec import structs

from driver import Driver
from radixlm_srt.checkpoint.defaults import read_defaults
from radixlm_srt.checkpoint.hub import find_folder, find_weights
from radixlm_srt.common.config import EngineConfig
from radixlm_srt.frontend.adapters import read_first_adapters
from radixlm_srt.models.bridge.describe import describe
from radixlm_srt.models.read import read_spec
from radixlm_srt.models.specs.base import StateCache
from radixlm_srt.worker.graphs import Graph
from radixlm_srt.worker.start import Start
from radixlm_srt.worker.startup import start_core

DEFAULTS = {"device": "cpu", "kv_tokens": 1024, "background_compile": False, "quiet": True}


def read_spec_here(folder, trust_remote_code=False):
    """`read_spec` with no second interpreter, which would take seconds to import transformers."""

    def ask_here(folder, trust_remote_code):
        return describe(str(folder), trust_remote_code)

    with mock.patch("radixlm_srt.models.read.ask_transformers", ask_here):
        return read_spec(folder, trust_remote_code)


def load(model, **options):
    """A driver over a real model, with NaN in every free slot."""
    config = EngineConfig(model=str(model), **DEFAULTS | options)
    if config.device == "cuda":
        gc.collect()  # An earlier test's graphs must not be destroyed during this one's capture.
    folder = find_folder(config.model, quiet=True)
    spec = read_spec_here(folder, config.trust_remote_code)
    files = find_weights(config.model, folder, quiet=True, allow_pickle=True)
    weights = [str(path) for path in files]
    eos_ids = read_defaults(folder, spec.vocab, None).eos_ids
    adapters, room = read_first_adapters(config, spec, own_folder=None)
    start = Start(config, spec, str(folder), weights, str(folder), eos_ids)
    core = start_core(structs.replace(start, adapters=adapters, adapter_room=room))

    def poison(slots, pool="main"):
        for kind, cache in zip(core.runner.kinds, core.runner.kv, strict=True):
            if isinstance(kind, StateCache):
                own_pool, by_slot = "states", cache
            else:
                own_pool, by_slot = "windows" if kind.cache.window else "main", cache.unbind()
            if own_pool == pool:
                for tensor in by_slot:
                    tensor.view(torch.uint8)[slots] = 255  # a NaN in every dtype

    driver = Driver(core.loop, poison)
    driver.runner = core.runner
    driver.ready = core.ready
    driver.adapters = core.adapters
    driver.changes = core.changes
    return driver


def record_logits(driver):
    """Returns a list that gains each forward pass's logits."""
    seen = []
    forward = driver.runner.forward

    def recording(step):
        result = forward(step)
        if result.logits is not None:
            seen.append(result.logits.to("cpu", torch.float32, copy=True))  # Graphs reuse theirs.
        return result

    driver.runner.forward = recording
    return seen


def fake_graphs(runner, monkeypatch):
    """Make each graph a function. Returns a list that gains the size of each one replayed."""
    sizes = []

    def replay(run, buffers):
        sizes.append(len(buffers.output))
        run(buffers)

    def capture(outputs, prepare, run, quiet):
        all_buffers = [prepare(output) for output in outputs]
        return [Graph(len(each.output), each, partial(replay, run, each)) for each in all_buffers]

    monkeypatch.setattr("radixlm_srt.worker.runner.capture", capture)
    attention = runner.attention
    runner.attention = None  # An eager step would fail.
    runner.capture_graphs(lambda tokens: attention, mixed=True, quiet=True)
    return sizes
