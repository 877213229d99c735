"""Models that run through transformers' own code, over our pool, tree and scheduler."""

import random

import pytest
import torch
import transformers

from driver import job
from harness import load, record_logits
from radixlm_srt import Engine, SamplingParams, StartupError
from tiny import (
    edit_json,
    make_model,
    random_ids,
    reference_logits,
    reference_logprobs,
    reference_model,
)

GPT2 = "openai-community/gpt2"
NO_PADDING = {"pad_token_id": None}
GEMMA = {"sliding_window": 9, "query_pre_attn_scalar": 24, **NO_PADDING}
RELU = {"hidden_act": "relu", "hidden_activation": "relu"}
FAMILIES = {
    "gpt2": {"num_key_value_heads": 4, "head_dim": 12, "scale_attn_by_inverse_layer_idx": True},
    "gemma2": {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0, **GEMMA},
    # Our own decoder takes these two, but not with such an activation.
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"], **GEMMA, **RELU},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, **RELU},
    "phi3": {"sliding_window": 11, "head_dim": 12, **NO_PADDING},
    "olmo2": {"sliding_window": 9, **NO_PADDING},  # a setting that its code ignores
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.4},
    "gpt_neox": {"num_key_value_heads": 4, "head_dim": 12},
}


def make_family(folder, family, **changes):
    return make_model(folder, family, **FAMILIES[family] | changes)


def reference(folder, dtype=torch.float32, device="cpu"):
    model = reference_model(folder, dtype, device)
    model.set_attn_implementation("eager")  # The others leave soft-capping out.
    return model


def assert_first_logits_match(driver, folder, prompt_length):
    prompt = random_ids(random.Random(0), prompt_length)
    logits = record_logits(driver)
    driver.run(job(0, prompt, 1))
    wanted = reference_logits(reference(folder), prompt)[-1]
    torch.testing.assert_close(logits[0][0], wanted, atol=1e-3, rtol=0)


def assert_logprobs_match(scores, wanted):
    assert [score.logprob for score in scores] == pytest.approx(wanted.tolist(), abs=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_past_its_window(tmp_path, family):
    folder = make_family(tmp_path, family)
    driver = load(folder, step_tokens=16)
    assert driver.ready.kernels["linear"] == "transformers"
    model = reference(folder)
    rng = random.Random(0)
    trunk = random_ids(rng, 30)
    prompts = [trunk + random_ids(rng, 4), trunk[:20] + random_ids(rng, 9), random_ids(rng, 3)]

    logits = record_logits(driver)
    (alone,) = driver.run(job(0, prompts[0], 4))
    wanted = reference_logits(model, prompts[0] + alone.tokens[:-1])[-4:]
    torch.testing.assert_close(torch.cat(logits), wanted, atol=1e-3, rtol=0)

    jobs = [job(i, prompt, 12, temperature=1, logprobs=0) for i, prompt in enumerate(prompts)]
    results = driver.run(*jobs)
    assert [result.cached for result in results] == [33, 20, 0]
    for prompt, result in zip(prompts, results, strict=True):
        wanted = reference_logprobs(model, prompt + result.tokens)[-12:]
        assert_logprobs_match(result.logprobs, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gemma3_text", "phi3", "olmo2", "qwen3_moe"])
def test_a_family_on_a_gpu(tmp_path, family):
    folder = make_family(tmp_path, family)
    prompt = random_ids(random.Random(0), 150)
    driver = load(folder, device="cuda", dtype="bfloat16", max_running=4, step_tokens=64)
    print(family, driver.ready.kernels["steps"])
    logits = record_logits(driver)
    (result,) = driver.run(job(0, prompt, 32))

    ids = prompt + result.tokens[:-1]
    ours = torch.cat(logits)
    exact = reference_logits(reference(folder, torch.float32, "cuda"), ids)[-32:]
    theirs = reference_logits(reference(folder, torch.bfloat16, "cuda"), ids)[-32:]
    assert (ours - exact).abs().median() < 2 * (theirs - exact).abs().median()
    if family != "qwen3_moe":
        assert driver.runner.graphs


def test_gemma_3_with_a_vision_tower_serves_text(tmp_path):
    text = transformers.AutoConfig.from_pretrained(make_family(tmp_path, "gemma3_text"))
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = transformers.Gemma3Config(text_config=text.to_dict(), vision_config=vision)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    assert_first_logits_match(load(tmp_path), tmp_path, prompt_length=30)


def test_longrope_ends_where_its_angles_would_change(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [4.0] * 6}
    make_family(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=64)
    driver = load(tmp_path)
    assert driver.ready.limits.context_length == 64
    assert_first_logits_match(driver, tmp_path, prompt_length=63)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("bloom", {}, r"attention interface \(bloom"),
        ("mamba", {}, "mamba"),
        ("bert", {}, r"encoder"),
        (
            "phimoe",
            {"sliding_window": 9, "layer_types": ["full_attention"] * 2},
            "window that its config.json does not",
        ),
        ("diffllama", {}, "once in each layer"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of the type conv"),
        ("granite_swa", {}, "adds s_aux"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "both directions"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, family, settings, message):
    folder = make_model(tmp_path, family, **settings)
    with pytest.raises(StartupError, match=message):
        load(folder)


CUSTOM = """
from transformers import Olmo2Config, Olmo2ForCausalLM

class OwnConfig(Olmo2Config):
    model_type = "own"

class Own(Olmo2ForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        if config.mixes:
            self.model.embed_tokens.register_forward_hook(lambda module, given, x: x + x.roll(1, 1))
"""


@pytest.mark.parametrize("mixes", [False, True])
def test_remote_code_needs_the_flag_and_is_tried_first(tmp_path, mixes, monkeypatch):
    modules_cache = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules_cache)
    folder = make_model(tmp_path / "own", "olmo2", **NO_PADDING)
    marker = tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(marker)!r}, 'w').close()\n{CUSTOM}")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    edit_json(
        folder / "config.json",
        model_type="own",
        architectures=["Own"],
        auto_map=classes,
        mixes=mixes,
    )
    with pytest.raises(StartupError, match="trust_remote_code"):
        load(folder)
    assert not marker.exists()
    if mixes:
        with pytest.raises(StartupError, match="mixes tokens outside ordinary causal attention"):
            load(folder, trust_remote_code=True)
    else:
        driver = load(folder, trust_remote_code=True)
        (result,) = driver.run(job(0, [5, 6], 3))
        assert len(result.tokens) == 3


def test_a_missing_tensor_is_refused_not_made_up(tmp_path):
    make_model(tmp_path, "olmo2", **NO_PADDING)
    edit_json(tmp_path / "config.json", num_hidden_layers=3)
    with pytest.raises(StartupError, match=r"lacks the tensor model\.layers\.2"):
        load(tmp_path)


def test_gpt2_on_real_weights():
    with Engine(GPT2, device="cpu", dtype="float32", kv_tokens=256, quiet=True) as engine:
        prompt = engine.tokenize("The Eiffel Tower is in the city of")
        output = engine.generate(prompt, SamplingParams(max_tokens=8, temperature=0, logprobs=0))
        typed = engine.generate(prompt, SamplingParams(temperature=0, choices=[" Oslo", " Paris"]))
    assert output.text.startswith(" Paris")
    assert typed.text == " Paris"
    wanted = reference_logprobs(reference(GPT2), prompt + output.token_ids)[-8:]
    assert_logprobs_match(output.logprobs, wanted)


def test_transformers_still_has_the_private_method_that_we_ask():
    assert callable(transformers.PreTrainedModel._can_set_attn_implementation)
