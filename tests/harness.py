"""Loads a model into the test's own process."""

import gc
from unittest import mock

import torch

from driver import Driver
from radixlm_srt.checkpoint.config import read_model_config
from radixlm_srt.checkpoint.defaults import read_defaults
from radixlm_srt.checkpoint.hub import find_folder, find_weights
from radixlm_srt.common.config import EngineConfig
from radixlm_srt.models.describe import describe
from radixlm_srt.worker.start import Start
from radixlm_srt.worker.startup import start_core


def read_shape(folder, trust):
    """Without a second interpreter, which would take seconds to import transformers."""
    with mock.patch("radixlm_srt.checkpoint.config.ask_transformers", lambda folder, trust: describe(str(folder), trust)):
        return read_model_config(folder, trust)


def load(model, **options):
    """A driver over a real model, with NaN in every free slot."""
    config = EngineConfig(model=str(model), **{"device": "cpu", "kv_tokens": 1024, "quiet": True} | options)
    if config.device == "cuda":
        gc.collect()  # An earlier test's graphs must not be destroyed in the middle of this one's capture.
    folder = find_folder(config.model, quiet=True)
    shape, weights = (
        read_shape(folder, config.trust_remote_code),
        list(map(str, find_weights(config.model, folder, quiet=True))),
    )
    eos_ids = read_defaults(folder, shape.vocab, None).eos_ids
    core, runner, ready = start_core(Start(config, shape, str(folder), weights, str(folder), eos_ids))

    def poison(slots):
        runner.kv.view(torch.uint8)[:, :, slots] = 255  # a NaN in every dtype

    driver = Driver(core, poison)
    driver.runner, driver.ready = runner, ready
    return driver


def record_logits(driver):
    """Returns a list that gains each forward pass's logits."""
    seen, forward = [], driver.runner.forward

    def recording(step):
        result = forward(step)
        if result.logits is not None:
            seen.append(result.logits.float().cpu())
        return result

    driver.runner.forward = recording
    return seen
