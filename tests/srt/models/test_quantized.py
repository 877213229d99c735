"""Quantised checkpoints, written by each format's own library (see quantized/make.py)."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from driver import job
from harness import load, record_logits
from radixlm_kernels.linear.plain import Joined
from radixlm_srt import Engine, StartupError
from tiny import byte_level_tokenizer, edit_json, make_model, random_ids, write_tokenizer

FIXTURES = Path(__file__).parents[2] / "quantized"
NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/config.json"))
GPU_NAMES = ["gptq-act-order", "awq", "fp8-block"]
GPU = {"device": "cuda", "dtype": "float16", "max_running": 2, "step_tokens": 16}


def checkpoint(name, folder):
    """Copy a checkpoint into ``folder``, and give it a tokenizer."""
    copy = shutil.copytree(FIXTURES / name, folder / name)
    return write_tokenizer(copy, byte_level_tokenizer())


def weight_kind(name):
    if "fp8" in name:
        return "fp8"
    return "int8" if "8" in name else "int4"


def logits_of(driver, ids):
    """The logits of each position from the fifth on: one prefill, then a token at a time."""
    logits = record_logits(driver)
    for end in range(5, len(ids) + 1):
        driver.run(job(0, ids[:end], 1))
    return torch.cat(logits)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"dtype": "float32"}) for name in NAMES),
        *(pytest.param(name, GPU, marks=pytest.mark.gpu) for name in GPU_NAMES),
    ],
)
def test_a_format_matches_its_own_librarys_weights(tmp_path, name, options):
    driver = load(checkpoint(name, tmp_path), **options)
    assert f"{weight_kind(name)} weights" in driver.ready.kernels["linear"]
    expected = load_file(FIXTURES / name / "expected.safetensors")
    logits = logits_of(driver, expected["ids"].tolist())
    # The libraries round their dequantised weights to 16 bits.
    torch.testing.assert_close(logits, expected["logits"][4:], atol=0.05, rtol=0)


@pytest.mark.parametrize("name", GPU_NAMES)
def test_a_cpus_rounding_kernels_stay_near_the_librarys_logits(tmp_path, name):
    driver = load(checkpoint(name, tmp_path), dtype="auto")
    expected = load_file(FIXTURES / name / "expected.safetensors")
    wanted = expected["logits"][4:]
    logits = logits_of(driver, expected["ids"].tolist())
    assert (logits - wanted).norm() < 0.05 * wanted.norm()


def test_weights_stay_in_four_bits(tmp_path):
    driver = load(checkpoint("awq", tmp_path))
    layer = driver.runner.model.layers[0]
    padded_outputs = 384  # of 2 * 160
    # Each line of a bag kernel's tile ends in four more bytes.
    assert layer.mlp.gate_up.tiles.nbytes <= padded_outputs * 64 // 2 * 68 / 64


@pytest.mark.parametrize(
    ("dtype", "stored", "rounds"),
    [
        ("auto", "float16", True),
        ("auto", "float32", False),
        ("bfloat16", "float32", True),
        ("float32", "bfloat16", False),
        ("float16", "bfloat16", False),
    ],
)
def test_a_cpu_rounds_no_further_than_the_dtype_allows(tmp_path, dtype, stored, rounds):
    folder = checkpoint("fp8-block", tmp_path)
    edit_json(folder / "config.json", dtype=stored)
    driver = load(folder, dtype=dtype)
    assert ("rounded to int8" in driver.ready.kernels["linear"]) == rounds


def test_projections_in_different_orders_run_apart(tmp_path):
    folder = checkpoint("gptq-act-order", tmp_path)
    ids = random_ids(random.Random(0), 6)
    wanted = logits_of(load(folder, dtype="float32"), ids)

    # The same weights, with the two groups' numbers swapped.
    tensors = load_file(folder / "model.safetensors")
    name = "model.layers.0.mlp.up_proj"
    for part in ("scales", "qzeros"):
        tensors[f"{name}.{part}"] = tensors[f"{name}.{part}"].flip(0)
    tensors[f"{name}.g_idx"] = 1 - tensors[f"{name}.g_idx"]
    save_file(tensors, folder / "model.safetensors")

    driver = load(folder, dtype="float32")
    assert isinstance(driver.runner.model.layers[0].mlp.gate_up, Joined)
    torch.testing.assert_close(logits_of(driver, ids), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq-symmetric", {"bits": 3}, "3-bit integers"),
        ("gptq-symmetric", {"group_size": 16}, "groups of 16"),
        ("gptq-symmetric", {"group_size": 64}, "do not each have 64 inputs"),
        ("awq", {"group_size": 64}, r"scales is .*\[2, 64\].*\[1, 64\]"),
        ("gptq-symmetric", {"checkpoint_format": "marlin"}, "layout marlin"),
        (
            "gptq-symmetric",
            {"quant_method": "awq", "version": "gemm", "format": None},
            "qweight is",
        ),
        ("awq", {"version": "GEMV"}, "layout gemv"),
        ("ct-int4", {"format": "nvfp4-pack-quantized"}, "format nvfp4"),
        ("ct-int4", {"transform_config": {"config_groups": {}}}, "transforms"),
        ("fp8-block", {"weight_block_size": [64, 32]}, "weight_scale_inv is"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, name, changes, message):
    config = checkpoint(name, tmp_path) / "config.json"
    settings = json.loads(config.read_text())["quantization_config"]
    edit_json(config, quantization_config=settings | changes)
    with pytest.raises(StartupError, match=message):
        load(config.parent)


def test_fp8_weights_without_their_config_are_refused(tmp_path):
    folder = checkpoint("ct-fp8-channel", tmp_path)
    edit_json(folder / "config.json", drop=["quantization_config"])
    with pytest.raises(StartupError, match=r"float8_e4m3fn.*unquantised floats"):
        load(folder)


def test_a_quantised_model_is_not_quantised_again(tmp_path):
    with pytest.raises(StartupError, match="quantised already"):
        Engine(checkpoint("awq", tmp_path), quantize="fp8")


@pytest.mark.parametrize("options", [{"quantize": "fp8"}, {"kv_dtype": "fp8"}])
def test_fp8_at_load_is_near_but_not_equal(tmp_path, options):
    folder = make_model(tmp_path)
    ids = random_ids(random.Random(0), 20)
    driver = load(folder, **options)
    ours = logits_of(driver, ids)
    exact = logits_of(load(folder), ids)
    assert 1e-3 < (ours - exact).norm() / exact.norm() < 0.2

    itemsize = 1 if "kv_dtype" in options else 4
    assert driver.runner.kv[0].itemsize == itemsize
    assert driver.ready.kv_itemsize == itemsize
