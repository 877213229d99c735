"""Quantised checkpoints, written by each format's own library (see quantized/make.py)."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from driver import job
from families import edit_tensors, make_kind, set_quantization
from harness import load, record_logits
from radixlm_kernels.linear.plain import Joined
from radixlm_srt import Engine, StartupError
from tiny import byte_level_tokenizer, edit_json, make_model, random_ids, write_tokenizer

FIXTURES = Path(__file__).parents[2] / "quantized"
NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/config.json"))
GPU_NAMES = ["gptq-act-order", "awq", "fp8-block", "ct-nvfp4", "ct-mxfp4"]
W8A8 = "fp8-w8a8"
SHARES_KEYS = "gemma4_small"
GPU = {"device": "cuda", "dtype": "float16", "max_running": 2, "step_tokens": 16}


def checkpoint(name, folder):
    """Copy a checkpoint into ``folder``, and give it a tokenizer."""
    copy = shutil.copytree(FIXTURES / name, folder / name)
    return write_tokenizer(copy, byte_level_tokenizer())


def weight_kind(name):
    if "fp8" in name:
        return "fp8"
    if "fp4" in name:
        return "fp4"
    return "int8" if "8" in name else "int4"


def distance(logits, wanted):
    return (logits - wanted).norm() / wanted.norm()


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


@pytest.mark.parametrize("name", ["gptq-act-order", "awq", "fp8-block"])
def test_a_cpus_rounding_kernels_stay_near_the_librarys_logits(tmp_path, name):
    driver = load(checkpoint(name, tmp_path), dtype="auto")
    expected = load_file(FIXTURES / name / "expected.safetensors")
    wanted = expected["logits"][4:]
    logits = logits_of(driver, expected["ids"].tolist())
    assert (logits - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.parametrize("name", ["ct-nvfp4", "ct-mxfp4", "modelopt-nvfp4"])
def test_fp4_is_read_exactly_and_takes_what_was_planned(tmp_path, name):
    driver = load(checkpoint(name, tmp_path), dtype="float32")
    expected = load_file(FIXTURES / name / "expected.safetensors")
    logits = logits_of(driver, expected["ids"].tolist())
    torch.testing.assert_close(logits, expected["logits"][4:], atol=1e-4, rtol=0)

    model = driver.runner.model
    matrix = model.layers[0].mlp.gate_up.matrix
    planned = 2 * 160 * 64 * model.spec.quantization.bytes_per_weight
    assert matrix.words.nbytes + matrix.scales.nbytes == planned


def test_experts_in_nvfp4_are_refused(tmp_path):
    folder = make_kind(tmp_path / "model", "qwen3_moe")
    set_quantization(folder, quant_method="modelopt", quant_algo="NVFP4")
    with pytest.raises(StartupError, match=r"has experts.*4-bit floats"):
        load(folder)


@pytest.mark.parametrize("name", ["ct-nvfp4", "ct-mxfp4", "ct-fp8-tensor", "fp8-block"])
def test_random_weights_take_the_configs_kind(tmp_path, name):
    options = {"quantize": W8A8} if "fp8" in name else {}
    driver = load(checkpoint(name, tmp_path), random_weights=True, **options)
    assert f"{weight_kind(name)} weights" in driver.ready.kernels["linear"]
    assert logits_of(driver, list(range(6))).isfinite().all()


@pytest.mark.parametrize(
    ("name", "by"),
    [("ct-fp8-channel", "row"), ("ct-fp8-tensor", "tensor"), ("ct-fp8-block", "block")],
)
def test_inputs_are_rounded_as_the_library_rounds_them(tmp_path, name, by):
    driver = load(checkpoint(name, tmp_path), dtype="float32", quantize=W8A8)
    assert f"inputs by {by}" in driver.ready.kernels["linear"]
    expected = load_file(FIXTURES / name / "expected.safetensors")
    logits = logits_of(driver, expected["ids"].tolist())
    # On another processor an input may round the other way, which moves a few positions.
    errors = (logits - expected["rounded_logits"][4:]).abs().amax(1)
    assert errors.median() < 1e-4
    assert (logits - expected["logits"][4:]).abs().amax(1).min() > 1e-2


@pytest.mark.parametrize(("name", "by"), [("fp8-block", "block"), ("modelopt-fp8", "tensor")])
def test_other_fp8_formats_say_how_to_round(tmp_path, name, by):
    driver = load(checkpoint(name, tmp_path), dtype="float32", quantize=W8A8)
    assert f"inputs by {by}" in driver.ready.kernels["linear"]
    expected = load_file(FIXTURES / name / "expected.safetensors")
    logits = logits_of(driver, expected["ids"].tolist())
    assert 1e-3 < distance(logits, expected["logits"][4:]) < 0.2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["ct-fp8-channel", "ct-fp8-tensor", "ct-fp8-block"])
def test_rounded_inputs_on_a_gpu(tmp_path, name, dtype):
    options = GPU | {"dtype": dtype, "prefix_cache": False}  # So every step has several tokens.
    driver = load(checkpoint(name, tmp_path), quantize=W8A8, **options)
    assert "from 3 tokens" in driver.ready.kernels["linear"]
    expected = load_file(FIXTURES / name / "expected.safetensors")
    logits = logits_of(driver, expected["ids"].tolist())
    assert distance(logits, expected["rounded_logits"][4:]) < 0.2


def test_only_fp8_weights_take_fp8_inputs(tmp_path):
    with pytest.raises(StartupError, match="only 16-bit and FP8 models"):
        Engine(checkpoint("awq", tmp_path), quantize=W8A8)


def test_a_missing_input_scale_is_named(tmp_path):
    folder = checkpoint("ct-fp8-tensor", tmp_path)
    edit_tensors(folder, lambda name, tensor: {} if "input_scale" in name else {name: tensor})
    with pytest.raises(StartupError, match=r"lacks the tensor .*q_proj\.input_scale"):
        load(folder, quantize=W8A8)


@pytest.mark.parametrize(
    "options", [{"dtype": "float32"}, pytest.param(GPU, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", ["ct-nvfp4", "ct-mxfp4", "modelopt-fp8"])
def test_a_checkpoints_kv_scales_fill_the_pools_range(tmp_path, name, options):
    driver = load(checkpoint(name, tmp_path), kv_dtype="fp8", **options)
    assert "KV scales" in driver.ready.kernels
    pool = driver.runner.kv[0]
    pool.view(torch.uint8).zero_()
    expected = load_file(FIXTURES / name / "expected.safetensors")
    logits = logits_of(driver, expected["ids"].tolist())
    assert distance(logits, expected["logits"][4:]) < 0.1
    assert pool.float().abs().amax((1, 3)).min() > 100  # of each head's keys, and of its values


def with_kv_scales(folder, **scales):
    """Give each layer that has keys those scales."""

    def edit(name, tensor):
        attention, is_keys, _ = name.partition("k_proj.weight")
        added = {attention + suffix: torch.tensor(scale) for suffix, scale in scales.items()}
        return {name: tensor} | (added if is_keys else {})

    edit_tensors(folder, edit)
    return folder


def test_kv_scales_save_values_that_would_be_clipped(tmp_path):
    folder = make_model(tmp_path)
    factors = {"v_proj": 4096, "o_proj": 1 / 4096}
    edit_tensors(folder, lambda name, tensor: {name: tensor * factors.get(name.split(".")[-2], 1)})
    ids = random_ids(random.Random(0), 8)
    exact = logits_of(load(folder), ids)
    assert distance(logits_of(load(folder, kv_dtype="fp8"), ids), exact) > 0.4

    with_kv_scales(folder, k_scale=0.1, v_scale=[50.0, 70.0])
    kv_scheme = {"num_bits": 8, "type": "float"}
    set_quantization(folder, quant_method="compressed-tensors", kv_cache_scheme=kv_scheme)
    assert distance(logits_of(load(folder, kv_dtype="fp8"), ids), exact) < 0.2
    assert torch.equal(logits_of(load(folder), ids), exact)


def test_a_layer_that_shares_keys_shares_their_scales(tmp_path):
    folder = make_kind(tmp_path / "model", SHARES_KEYS)
    ids = random_ids(random.Random(0), 8)
    unscaled = logits_of(load(folder, kv_dtype="fp8"), ids)
    with_kv_scales(folder, kv_scale=0.25)  # A power of two changes the rounding of few numbers.
    assert distance(logits_of(load(folder, kv_dtype="fp8"), ids), unscaled) < 0.02


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({"k_scale": 0.0, "v_scale": 1.0}, r"k_scale is 0\.0, so it was never calibrated"),
        ({"k_scale": 1.0, "v_scale": torch.nan}, "v_scale is nan"),
        ({"k_scale": 1.0}, r"lacks the tensor .*v_scale"),
        ({"kv_scale": [1.0] * 3}, r"kv_scale is .*\[3\]"),
    ],
)
def test_bad_kv_scales_are_refused_only_where_they_are_needed(tmp_path, scales, message):
    folder = with_kv_scales(make_model(tmp_path), **scales)
    assert "KV scales" not in load(folder).ready.kernels
    with pytest.raises(StartupError, match=message):
        load(folder, kv_dtype="fp8")


def test_kv_scales_for_integers_are_not_used(tmp_path):
    config = checkpoint("ct-mxfp4", tmp_path) / "config.json"
    settings = json.loads(config.read_text())["quantization_config"]
    settings["kv_cache_scheme"]["type"] = "int"
    edit_json(config, quantization_config=settings)
    assert "KV scales" not in load(config.parent, kv_dtype="fp8").ready.kernels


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
        ("ct-nvfp4", {"format": "pack-quantized"}, "for other weights than its own"),
        ("ct-nvfp4", {"format": "mxfp4-pack-quantized"}, "groups of 16 in the format mxfp4"),
        ("modelopt-fp8", {"quant_algo": "NVFP4_AWQ"}, "algorithm NVFP4_AWQ"),
        ("modelopt-fp8", {"quant_algo": "NVFP4"}, "weight is .*float8"),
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


@pytest.mark.parametrize("options", [{"quantize": "fp8"}, {"quantize": W8A8}, {"kv_dtype": "fp8"}])
def test_fp8_at_load_is_near_but_not_equal(tmp_path, options):
    folder = make_model(tmp_path)
    ids = random_ids(random.Random(0), 20)
    driver = load(folder, **options)
    ours = logits_of(driver, ids)
    exact = logits_of(load(folder), ids)
    assert 1e-3 < distance(ours, exact) < 0.2

    itemsize = 1 if "kv_dtype" in options else 4
    assert driver.runner.kv[0].itemsize == itemsize
    assert driver.ready.kv_itemsize == itemsize
