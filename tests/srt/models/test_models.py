"""Each family against transformers, and model files that must be refused."""

import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from driver import job
from harness import load, record_logits
from radixlm_srt import Engine, StartupError
from radixlm_srt.common.config import EngineConfig
from radixlm_srt.models.read import read_spec
from radixlm_srt.worker.device import choose_dtype
from radixlm_srt.worker.memory import MemoryPlanner
from tiny import edit_json, make_model, random_ids, reference_logits, reference_model

THETA = {"rope_theta": 50_000.0}
SHORT = {"original_max_position_embeddings": 1024}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    **SHORT,
}
YARN = {"rope_type": "yarn", "factor": 8.0, **SHORT}
TUNED_YARN = {
    **YARN,
    "beta_fast": 16.0,
    "beta_slow": 2.0,
    "truncate": False,
    "mscale": 1.0,
    "mscale_all_dim": 0.5,
}


def assert_matches_transformers(folder, length=40):
    driver = load(folder, kv_tokens=length + 8, step_tokens=length // 3)
    logits = record_logits(driver)
    prompt = random_ids(random.Random(0), length)
    (result,) = driver.run(job(0, prompt, 4))
    wanted = reference_logits(reference_model(folder), prompt + result.tokens[:-1])[-4:]
    torch.testing.assert_close(torch.cat(logits), wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "shard_size": "40KB"}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 7}),
        ("mistral", {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
    ],
)
def test_family(tmp_path, family, settings):
    assert_matches_transformers(make_model(tmp_path, family, **settings))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        LLAMA3,
        YARN,
        TUNED_YARN,
        YARN | {"attention_factor": 0.8},
    ],
)
def test_rope_at_position_4000(tmp_path, rope):
    folder = make_model(tmp_path, rope_parameters=rope | THETA)
    assert_matches_transformers(folder, length=4000)


def test_rope_in_the_older_layout(tmp_path):
    folder = make_model(tmp_path, rope_parameters=YARN | THETA)
    spec = read_spec(folder)
    scaling = {"type": "yarn", "factor": 8, **SHORT}
    edit_json(folder / "config.json", drop=["rope_parameters"], rope_scaling=scaling, **THETA)
    assert read_spec(folder) == spec
    assert_matches_transformers(folder)


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "made-up"}, "no causal model for this.*made-up"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "RoPE type 'longrope'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "lacks 'factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantised with bitsandbytes"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"hidden_size": "48"}, "wrong kind"),
        ({"drop": ["vocab_size"]}, "lacks 'vocab_size'"),
        ({"intermediate_size": 81}, r"gate_proj.weight is .*\[80, 48\].*\[81, 48\]"),
        ({"num_hidden_layers": 1}, "does not use, such as model.layers.1"),
    ],
)
def test_a_config_is_refused_by_name(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        load(folder)


def test_a_missing_tensor_is_refused_by_name(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(StartupError, match=r"lacks the tensor lm_head\.weight"):
        Engine(folder, device="cpu", quiet=True)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_cut_or_missing_file_is_refused_by_name(folder, name):
    file = folder / name
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(StartupError, match=name):
        Engine(folder, device="cpu", quiet=True)
    file.unlink()
    with pytest.raises(StartupError, match=f"has no {name}"):
        Engine(folder, device="cpu", quiet=True)


def test_the_pool_is_sized_from_free_memory(tiny_model):
    def plan(free, **options):
        config = EngineConfig(model="", **options)
        spec = read_spec(tiny_model)
        planner = MemoryPlanner(config, spec, torch.float32, torch.device("cpu"), False)
        return planner.plan(free)

    token_bytes = 2 * 2 * 2 * 16 * 4  # keys and values, layers, KV heads, head size, float32
    gained = plan(2**31).kv_tokens - plan(2**30).kv_tokens
    assert gained == pytest.approx(0.3 * 2**30 / token_bytes, abs=2)

    small = plan(2**25)
    assert small.context_length == small.kv_tokens
    assert small.kv_tokens < 8192

    with pytest.raises(StartupError, match=r"Too little memory.*smaller model"):
        plan(2**20)
    with pytest.raises(StartupError, match=r"Set kv_tokens to \d+ or less"):
        plan(2**30, kv_tokens=10**7)
    with pytest.raises(StartupError, match=r"Set context_length to \d+ or less"):
        plan(2**25, context_length=8192)


@pytest.mark.parametrize(("fast", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_a_cpu_takes_bfloat16_only_where_it_is_fast(monkeypatch, fast, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: fast)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    assert choose_dtype("auto", "bfloat16", torch.device("cpu")) == dtype


def test_a_stale_index_and_a_hand_added_rope_scaling(tmp_path):
    folder = make_model(tmp_path, rope_parameters={"rope_type": "default"} | THETA)
    index = folder / "model.safetensors.index.json"
    index.write_text('{"weight_map": {"x": "gone.safetensors"}}')
    edit_json(folder / "config.json", rope_scaling=YARN)
    rope = load(folder).runner.model.spec.attention.rope
    assert rope.rope_type == "yarn"
    assert rope.rope_theta == 50_000
