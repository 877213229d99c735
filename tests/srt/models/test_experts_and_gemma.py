"""Qwen3-MoE, Mixtral, gpt-oss and Gemma in our own decoder, against transformers."""

import json
import random

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from families import (
    FULL,
    KINDS,
    SLIDING,
    add_other_senses,
    assert_matches,
    edit_tensors,
    make_kind,
    reference,
    run_and_compare,
    set_quantization,
)
from harness import load, read_spec_here
from quantizers import mxfp4, quantize_layers
from radixlm_srt import StartupError
from radixlm_srt.common.config import EngineConfig
from radixlm_srt.models.read import check_options
from radixlm_srt.worker.device import choose_dtype
from radixlm_srt.worker.memory import MemoryPlanner
from tiny import edit_json, random_ids

QUANTIZED = [
    ("qwen3_moe", "gptq"),
    ("qwen3_moe", "awq"),
    ("qwen3_moe", "fp8-block"),
    ("qwen3_moe", "quantize"),
    ("mixtral", "gptq-act-order"),
    ("gpt_oss", "mxfp4"),
    ("gpt_oss", "quantize"),
    ("gemma4_experts", "fp8-block"),
    ("gemma4_experts", "packed"),
    ("gemma4_experts", "quantize"),
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_family_cold_chunked_cached_forked_and_preempted(tmp_path, kind):
    folder = make_kind(tmp_path, kind)
    model = reference(folder)
    driver = load(folder, step_tokens=16, kv_tokens=160)
    assert_matches(driver, folder, length=40)

    rng = random.Random(1)
    trunk = random_ids(rng, 38)
    forks = [trunk + random_ids(rng, count) for count in (1, 5, 12)]
    results = run_and_compare(driver, model, forks, tokens=10)
    assert [result.cached for result in results] == [0, 38, 38]

    next_turn = forks[1] + results[1].tokens + random_ids(rng, 3)
    again, _ = run_and_compare(driver, model, [next_turn, [*trunk[:20], 7, 8]], tokens=4)
    assert again.cached == len(forks[1]) + 9

    run_and_compare(driver, model, [random_ids(rng, 30) for _ in range(4)], tokens=24)
    assert driver.scheduler.stats().preemptions


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [1], "attention_bias": True}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 7}),
        ("gpt_oss", {"attention_bias": False, "layer_types": [FULL, SLIDING]}),
        ("gemma3", {"attention_bias": True}),
        ("gemma4", {"attention_k_eq_v": False, "tie_word_embeddings": False}),
        ("gemma4", {"attention_bias": True, "global_head_dim": 16}),
    ],
)
def test_other_settings(tmp_path, kind, changes):
    assert_matches(load(make_kind(tmp_path, kind, **changes)), tmp_path)


@pytest.mark.parametrize(
    ("kind", "drop", "older"),
    [
        ("qwen3_moe", ["num_local_experts"], {"num_experts": 6}),
        ("mixtral", ["rope_parameters"], {}),
        ("gpt_oss", ["rope_parameters", "layer_types"], {}),
        (
            "gemma3",
            ["rope_parameters", "layer_types"],
            {
                "rope_theta": 5000.0,
                "rope_local_base_freq": 100.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "sliding_window_pattern": 2,
            },
        ),
        (
            "gemma4",
            ["per_layer_config", "rope_parameters", "layer_types"],
            {"global_head_dim": 32, "num_global_key_value_heads": 1},
        ),
    ],
)
def test_config_json_as_first_published(tmp_path, kind, drop, older):
    edit_json(make_kind(tmp_path, kind) / "config.json", drop=drop, **older)
    assert_matches(load(tmp_path), tmp_path)


@pytest.mark.parametrize("kind", ["gemma3", "gemma4_small", "gemma4_unified"])
def test_the_text_half_of_a_multimodal_checkpoint(tmp_path, kind):
    folder = add_other_senses(make_kind(tmp_path, kind))
    assert_matches(load(folder), folder)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_either_prefix_of_the_text_half(tmp_path, prefix):
    text_only = make_kind(tmp_path / "text", "gemma3", final_logit_softcapping=None)
    folder = make_kind(tmp_path / "both", "gemma3")
    text = json.loads((folder / "config.json").read_text())
    whole = {"model_type": "gemma3", "text_config": text}
    (folder / "config.json").write_text(json.dumps(whole))
    edit_tensors(folder, lambda name, tensor: {name.replace("model.", prefix): tensor})
    assert_matches(load(folder), text_only)


def test_the_unused_keys_of_layers_that_share_are_passed_over(tmp_path):
    def copy_to_a_sharing_layer(name, tensor):
        names = [name, name.replace("layers.0.self_attn.k_", "layers.3.self_attn.k_")]
        return dict.fromkeys(names, tensor)

    edit_tensors(make_kind(tmp_path, "gemma4_small"), copy_to_a_sharing_layer)
    assert_matches(load(tmp_path), tmp_path)


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_experts_in_stacks(tmp_path, kind):
    folder = make_kind(tmp_path, kind)
    stacked = reference(folder).state_dict()
    assert "model.layers.0.mlp.experts.gate_up_proj" in stacked
    edit_tensors(folder, lambda name, tensor: stacked)
    assert_matches(load(folder), folder)


@pytest.mark.parametrize(("kind", "format_name"), QUANTIZED)
def test_quantised_experts_match_their_rounded_weights(tmp_path, kind, format_name):
    folder = make_kind(tmp_path / "model", kind)
    rounded = quantize_layers(folder, format_name)
    driver = load(folder, quantize="fp8" if format_name == "quantize" else None)
    stored_as = {"mxfp4": "mxfp4", "fp8-block": "fp8", "quantize": "fp8"}.get(format_name, "int4")
    assert stored_as in driver.ready.kernels["experts"]
    assert_matches(driver, rounded)


def test_a_quantised_router(tmp_path):
    folder = make_kind(tmp_path / "model", "qwen3_moe", num_experts=8)
    rounded = quantize_layers(folder, "awq", also=["mlp.gate.weight"])
    assert_matches(load(folder), rounded)


def test_the_tests_mxfp4_is_what_transformers_reads():
    stored, rounded = mxfp4(torch.randn(8, 64, generator=torch.Generator().manual_seed(0)))
    theirs = convert_moe_packed_tensors(stored["blocks"][None], stored["scales"][None])
    assert torch.equal(theirs[0].T.float().cpu(), rounded)


def test_experts_that_are_not_quantised_alike_are_refused(tmp_path):
    folder = make_kind(tmp_path / "model", "qwen3_moe")
    quantize_layers(folder, "fp8-block")

    def widen_one(name, tensor):
        if "experts.3.up_proj" not in name:
            return {name: tensor}
        return {name: tensor.float()} if name.endswith("weight") else {}

    edit_tensors(folder, widen_one)
    with pytest.raises(StartupError, match=r"layers\.0\.mlp\.experts are not all quantised alike"):
        load(folder)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gemma4", {"use_bidirectional_attention": "all"}, "both directions"),
        ("gemma4", {"hidden_activation": "relu"}, "activation 'relu'"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 3}}}, "sliding_window for each"),
        ("gemma4", {"layer_types": ["chunked_attention", FULL]}, "type chunked_attention"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("gemma4", {"quantization_config": {"quant_method": "mxfp4"}}, "has no experts"),
        ("gemma4_small", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
        ("gpt_oss", {"num_experts_per_tok": 7}, "7 of 6 experts"),
        ("gpt_oss", {"num_local_experts": 5}, r"router\.weight is .*\[6, 64\].*\[5, 64\]"),
    ],
)
def test_a_setting_is_refused_by_name(tmp_path, kind, changes, message):
    edit_json(make_kind(tmp_path, kind) / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        load(tmp_path)


def test_a_model_that_falls_back_to_transformers_says_why_it_cannot_be_split(tmp_path):
    folder = make_kind(tmp_path, "mixtral", hidden_act="gelu")
    with pytest.raises(StartupError, match="a setting that only transformers' code can run"):
        check_options(read_spec_here(folder), EngineConfig(model="", tp=2))
    set_quantization(folder, quant_method="fp8")
    with pytest.raises(StartupError, match="activation 'gelu'"):
        read_spec_here(folder)


@pytest.mark.parametrize(
    ("capability", "dtype"), [((9, 0), torch.bfloat16), ((7, 5), torch.float32)]
)
def test_gemma_never_defaults_to_float16(tmp_path, monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    overflows = read_spec_here(make_kind(tmp_path, "gemma3")).decoder.overflows_float16
    assert choose_dtype("auto", "float16", torch.device("cuda"), overflows) == dtype


@pytest.mark.parametrize(
    ("name", "parameters", "gigabytes"),
    [
        ("qwen3-30b-a3b", 30.5, 61.0),
        ("gpt-oss-20b", 20.9, 13.8),
        ("gemma-4-26b-a4b", 25.2, 50.5),
        ("qwen3.5-9b", 8.95, 17.9),
    ],
)
def test_a_published_shape_has_its_published_size(request, name, parameters, gigabytes):
    spec = read_spec_here(request.config.rootpath / "bench/models" / name)
    assert spec.parameters / 1e9 == pytest.approx(parameters, abs=0.05)
    config = EngineConfig(model="")
    planner = MemoryPlanner(config, spec, torch.bfloat16, torch.device("cuda"), False)
    assert planner._weight_bytes(stored_bytes=0) / 1e9 == pytest.approx(gigabytes, abs=0.1)
