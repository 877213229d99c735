"""Tiny checkpoints of the families with experts, windows and states, saved by transformers."""

import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from driver import job
from harness import record_logits
from tiny import (
    VOCAB,
    edit_json,
    make_model,
    random_ids,
    reference_logits,
    reference_logprobs,
    reference_model,
)

FULL = "full_attention"
SLIDING = "sliding_attention"
RECURRENT = "linear_attention"
WINDOW = 9
WIDTHS = {"hidden_size": 64, "intermediate_size": 96, "pad_token_id": None}
GEMMA = {"sliding_window": WINDOW, "layer_types": [SLIDING, FULL], "final_logit_softcapping": 3.0}
GEMMA4 = {**GEMMA, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
VALUES_FROM_KEYS = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 96}

# By a name for tests: the `model_type`, and its settings.
KINDS = {
    "qwen3_moe": (
        "qwen3_moe",
        {
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 96,
            "norm_topk_prob": True,
        },
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": WINDOW}),
    "gpt_oss": (
        "gpt_oss",
        {
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "sliding_window": WINDOW,
            "max_position_embeddings": 131072,
        },
    ),
    "gemma3": ("gemma3_text", {**GEMMA, "query_pre_attn_scalar": 24}),
    "gemma4": ("gemma4_text", GEMMA4 | VALUES_FROM_KEYS),
    "gemma4_unified": (
        "gemma4_unified_text",
        {**GEMMA, **VALUES_FROM_KEYS, "global_head_dim": 32, "pad_token_id": VOCAB - 1},
    ),
    "gemma4_experts": (
        "gemma4_text",
        {**GEMMA4, **VALUES_FROM_KEYS, **GEMMA4_EXPERTS, "enable_moe_block": True},
    ),
    "gemma4_small": (
        "gemma4_text",
        {
            **GEMMA4,
            "pad_token_id": VOCAB - 1,  # The multimodal model needs one.
            "num_hidden_layers": 5,
            "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 16,
            "vocab_size_per_layer_input": VOCAB,
        },
    ),
}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": [RECURRENT, FULL, RECURRENT],
    "partial_rotary_factor": 0.5,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
SHARED_AND_ROUTED = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 128,
}
HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID | SHARED_AND_ROUTED),
    "qwen3_next": ("qwen3_next", HYBRID | SHARED_AND_ROUTED),
}


def make_kind(folder, kind, **changes):
    family, settings = (KINDS | HYBRIDS)[kind]
    make_model(folder, family, **WIDTHS | settings | changes)
    generator = torch.Generator().manual_seed(0)

    def unusual(name, tensor):
        """Bring out what `make_model` would leave without effect, or make too sharp."""
        if name.endswith("layer_scalar"):
            return 0.5 + torch.rand(1, generator=generator)
        if name.endswith(("per_expert_scale", "router.scale")):
            return 1 + tensor
        if name.endswith("router.proj.weight"):
            return tensor * 8
        if name.endswith("sinks"):
            return tensor * 6
        if family == "gpt_oss" and name.endswith("gate_up_proj"):
            return tensor * 3  # so that some gates pass their limit
        if family == "gpt_oss" and name.endswith("down_proj"):
            return tensor / 8
        if family.startswith("gemma4") and name.endswith("k_norm.weight"):
            return tensor * len(tensor) ** -0.5
        if name.endswith("A_log"):  # Some heads remember a whole prompt, and some a token.
            return tensor + torch.linspace(-5, 1, len(tensor))
        if kind in HYBRIDS and name.endswith("norm.weight") and "linear_attn" not in name:
            return tensor - 1  # These are stored less one.
        return tensor

    edit_tensors(folder, lambda name, tensor: {name: unusual(name, tensor)})
    return folder


def edit_tensors(folder, edit):
    """Replace each tensor by those in the dictionary ``edit(name, tensor)``."""
    path = folder / "model.safetensors"
    edited = {}
    for name, tensor in load_file(path).items():
        edited |= edit(name, tensor)
    copies = {name: each.contiguous().clone() for name, each in edited.items()}
    save_file(copies, path, metadata={"format": "pt"})


def reference(folder, dtype=torch.float32, device="cpu"):
    model = reference_model(folder, dtype, device)
    model.set_attn_implementation("eager")  # The others leave out soft-capping, or sinks.
    model.set_experts_implementation("eager")
    return model


def add_other_senses(folder):
    """Save a Gemma again as the text half of a multimodal model."""
    text_model = reference_model(folder)
    text = text_model.config.to_dict()
    tower = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    if text["model_type"] == "gemma3_text":
        config = transformers.Gemma3Config(text_config=text, vision_config=tower)
        model = transformers.Gemma3ForConditionalGeneration(config)
    elif text["model_type"] == "gemma4_unified_text":
        vision = {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4}
        config = transformers.Gemma4UnifiedConfig(text_config=text, vision_config=vision)
        model = transformers.Gemma4UnifiedForConditionalGeneration(config)
    else:
        vision = tower | {"num_key_value_heads": 1, "position_embedding_size": 16}
        audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.Gemma4Config(
            text_config=text, vision_config=vision, audio_config=audio
        )
        model = transformers.Gemma4ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    model.save_pretrained(folder)
    return folder


def add_vision(folder):
    """Save a Qwen3.5 again as the text half of a multimodal model."""
    text_model = reference_model(folder)
    text = text_model.config.to_dict()
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
    family = text["model_type"].removesuffix("_text")
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=tower)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    model.lm_head.load_state_dict(text_model.lm_head.state_dict())
    model.save_pretrained(folder)
    return folder


def set_quantization(folder, **settings):
    edit_json(folder / "config.json", quantization_config=settings)


def assert_matches(driver, folder, length=30):
    """Compare a prompt's last logits, and those of two steps of decoding."""
    assert driver.runner.model.spec.decoder
    prompt = random_ids(random.Random(0), length)
    logits = record_logits(driver)
    (result,) = driver.run(job(0, prompt, 3))
    wanted = reference_logits(reference(folder), prompt + result.tokens[:-1])[-3:]
    torch.testing.assert_close(torch.cat(logits), wanted, atol=1e-3, rtol=0)


def run_and_compare(driver, model, prompts, tokens):
    jobs = [job(i, prompt, tokens, temperature=1, logprobs=0) for i, prompt in enumerate(prompts)]
    results = driver.run(*jobs)
    for prompt, result in zip(prompts, results, strict=True):
        wanted = reference_logprobs(model, prompt + result.tokens)[-tokens:]
        ours = [score.logprob for score in result.logprobs]
        assert ours == pytest.approx(wanted.tolist(), abs=1e-3)
    return results
