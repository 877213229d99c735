"""Qwen3-Next and Qwen3.5, whose layers are mostly recurrent, against transformers."""

import json
import random
from dataclasses import replace

import pytest
import torch

import radixlm as rl
from driver import job
from families import (
    FULL,
    HYBRIDS,
    RECURRENT,
    add_vision,
    assert_matches,
    edit_tensors,
    make_kind,
    reference,
    run_and_compare,
    set_quantization,
)
from harness import fake_graphs, load, read_spec_here
from quantizers import GPTQ, LARGE_PROJECTIONS, SMALL_PROJECTIONS, quantize_layers
from radixlm_kernels.choose import TORCH_KERNELS
from radixlm_srt import Engine, SamplingParams, StartupError
from tiny import edit_json, random_ids, reference_logprobs

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_hybrid_cold_chunked_cached_forked_and_preempted(tmp_path, kind):
    folder = make_kind(tmp_path, kind)
    model = reference(folder)
    driver = load(folder, step_tokens=16, kv_tokens=160, state_slots=12)
    assert_matches(driver, folder, length=40)

    rng = random.Random(1)
    trunk = random_ids(rng, 38)
    forks = [trunk + random_ids(rng, count) for count in (2, 5, 12)]
    results = run_and_compare(driver, model, forks, tokens=10)
    assert [result.cached for result in results] == [0, 38, 38]

    next_turn = forks[1] + results[1].tokens + random_ids(rng, 3)
    again, _ = run_and_compare(driver, model, [next_turn, [*trunk[:20], 7, 8]], tokens=4)
    assert again.cached == len(forks[1]) + 9

    run_and_compare(driver, model, [random_ids(rng, 30) for _ in range(4)], tokens=24)
    assert driver.scheduler.stats().preemptions


def test_the_fewest_states_serve_any_number_of_requests(tmp_path):
    folder = make_kind(tmp_path, "qwen3_5")
    rng = random.Random(0)
    trunk = random_ids(rng, 70)
    prompts = [trunk + random_ids(rng, count) for count in (0, 0, 3, 80)]
    run_and_compare(load(folder, state_slots=2), reference(folder), prompts, tokens=4)


def test_a_cached_prompt_is_scored_from_any_position(tmp_path):
    folder = make_kind(tmp_path, "qwen3_5")
    driver = load(folder, step_tokens=16)
    prompt = random_ids(random.Random(0), 40)
    wanted = reference_logprobs(reference(folder), prompt).tolist()
    for start in (1, 30, 30, 12):
        (result,) = driver.run(job(0, prompt, 1, prompt_logprobs=0, prompt_logprobs_start=start))
        ours = [score.logprob for score in result.prompt_logprobs]
        assert ours == pytest.approx(wanted[start - 1 :], abs=1e-3)
        assert result.cached < start


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3_5", {"attention_bias": True, "tie_word_embeddings": True}),
        ("qwen3_5", {"linear_num_value_heads": 2, "linear_conv_kernel_dim": 2}),
        ("qwen3_5", {"layer_types": [FULL, RECURRENT, FULL], "partial_rotary_factor": 1.0}),
        ("qwen3_5", {"output_gate_type": "swish"}),
        ("qwen3_next", {"rope_parameters": YARN | {"rope_theta": 100.0}}),
        ("qwen3_next", {"norm_topk_prob": False, "mlp_only_layers": [1]}),
        ("qwen3_next", {"decoder_sparse_step": 2, "linear_num_value_heads": 6}),
    ],
)
def test_other_settings(tmp_path, kind, changes):
    assert_matches(load(make_kind(tmp_path, kind, **changes)), tmp_path)


@pytest.mark.parametrize("older", [{}, {"partial_rotary_factor": 0.5, "rope_scaling": YARN}])
def test_config_json_as_first_published(tmp_path, older):
    path = make_kind(tmp_path, "qwen3_next") / "config.json"
    newer = ["rope_parameters", "partial_rotary_factor", "layer_types"]
    edit_json(path, drop=newer)
    edit_json(path, rope_theta=100.0, full_attention_interval=2, **older)
    assert_matches(load(tmp_path), tmp_path)


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_half_of_a_multimodal_checkpoint_with_a_draft_head(tmp_path, kind):
    text_only = make_kind(tmp_path / "text", kind)
    folder = add_vision(make_kind(tmp_path / "both", kind))
    names = []

    def add_draft_head(name, tensor):
        names.append(name)
        return {name: tensor, "mtp.fc.weight": tensor}

    edit_tensors(folder, add_draft_head)
    assert "model.language_model.norm.weight" in names
    assert any(name.startswith("model.visual.") for name in names)
    assert_matches(load(folder), text_only)


def test_experts_in_stacks(tmp_path):
    folder = make_kind(tmp_path, "qwen3_5_moe")
    stacked = reference(folder).state_dict()
    assert "model.layers.0.mlp.experts.gate_up_proj" in stacked
    edit_tensors(folder, lambda name, tensor: stacked)
    assert_matches(load(folder), folder)


@pytest.mark.parametrize(
    ("kind", "format_name", "also"),
    [
        ("qwen3_5", "fp8-block", LARGE_PROJECTIONS),
        ("qwen3_5", "gptq-act-order", LARGE_PROJECTIONS),
        ("qwen3_5", "quantize", LARGE_PROJECTIONS + SMALL_PROJECTIONS),
        ("qwen3_5_moe", "fp8-block", LARGE_PROJECTIONS),
        ("qwen3_next", "fp8-block", LARGE_PROJECTIONS),
        ("qwen3_next", "awq", LARGE_PROJECTIONS + SMALL_PROJECTIONS),
    ],
)
def test_quantised_weights_match_their_rounded_ones(tmp_path, kind, format_name, also):
    folder = make_kind(tmp_path / "model", kind)
    rounded = quantize_layers(folder, format_name, also)
    driver = load(folder, quantize="fp8" if format_name == "quantize" else None)
    assert " weights, " in driver.runner.model.layers[0].mixer.projections[0].name
    assert_matches(driver, rounded)


def test_gptq_that_leaves_all_but_the_routed_experts_in_16_bits(tmp_path):
    folder = make_kind(tmp_path / "model", "qwen3_5_moe")
    rounded = quantize_layers(folder, "gptq", but=["attn", "shared_expert"])
    dynamic = {"lm_head": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}}
    set_quantization(folder, **GPTQ, dynamic=dynamic)
    assert_matches(load(folder), rounded)

    set_quantization(folder, **GPTQ, dynamic=dynamic | {"+:.*experts.*": {"bits": 8}})
    with pytest.raises(StartupError, match="the setting dynamic"):
        read_spec_here(folder)


@pytest.mark.skipif(torch.cuda.is_available(), reason="A GPU runs these kernels themselves.")
def test_tritons_kernels_in_its_interpreter_eagerly_and_in_graphs(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    from radixlm_kernels.recurrent.fused import FusedRecurrence
    from radixlm_kernels.rope import rope_store

    kernels = replace(TORCH_KERNELS, recurrence=FusedRecurrence, rope_store=rope_store)
    monkeypatch.setattr("radixlm_srt.worker.startup.choose_kernels", lambda *_: kernels)
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    layers = {"num_hidden_layers": 2, "layer_types": [RECURRENT, FULL]}
    folder = make_kind(tmp_path, "qwen3_5", **heads, **layers)
    model = reference(folder)
    driver = load(folder, max_running=4)
    rng = random.Random(0)
    trunk = random_ids(rng, 18)
    run_and_compare(driver, model, [trunk], tokens=1)

    sizes = fake_graphs(driver.runner, monkeypatch)
    forks = [trunk + random_ids(rng, 2) for _ in range(3)]
    results = run_and_compare(driver, model, forks, tokens=2)
    assert min(result.cached for result in results) >= 17
    assert set(sizes) == {4, 32}  # Both are padded.


def test_a_setting_is_refused_by_name(tmp_path):
    path = make_kind(tmp_path, "qwen3_next") / "config.json"
    given = json.loads(path.read_text())
    refusals = {
        "no layer of the type full_attention": {"layer_types": [RECURRENT] * 3},
        "type sliding_attention": {"layer_types": [RECURRENT, "sliding_attention", FULL]},
        "3 recurrent value heads to 2": {"linear_num_value_heads": 3},
        "linear_conv_kernel_dim of 1": {"linear_conv_kernel_dim": 1},
        "output_gate_type to 'sigmoid'": {"output_gate_type": "sigmoid"},
        "rotates 3 of": {"rope_parameters": {"partial_rotary_factor": 0.2}},
        "activation 'gelu'": {"hidden_act": "gelu"},
        r"in_proj_qkvz\.weight is .*\[256, 64\]": {"linear_key_head_dim": 8},
    }
    for message, changes in refusals.items():
        path.write_text(json.dumps(given | changes))
        with pytest.raises(StartupError, match=message):
            load(tmp_path)


def test_speculation_is_refused_at_start(request):
    with pytest.raises(StartupError, match="speculate does not work with a qwen3_5 model"):
        Engine(request.config.rootpath / "bench/models/qwen3.5-9b", speculate=4)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """An engine, and transformers' model of the same checkpoint."""
    folder = make_kind(tmp_path_factory.mktemp("hybrid"), "qwen3_5")
    with Engine(folder, device="cpu", kv_tokens=2048, quiet=True) as engine:
        yield engine, reference(folder)


def assert_scores_match(model, prompt, output):
    wanted = reference_logprobs(model, prompt + output.token_ids)[len(prompt) - 1 :]
    ours = torch.tensor([score.logprob for score in output.logprobs])
    torch.testing.assert_close(ours, wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"regex": "([0-9]the quick brown fox, ){3}"},
        {"json_schema": {"type": "array", "minItems": 3}, "close_within_budget": True},
        {"stop": ["e", "o", "t"]},
    ],
    ids=["jump-forward", "close_within_budget", "stop"],
)
def test_a_reply_and_the_turn_after_it(hybrid, options):
    engine, model = hybrid
    prompt = random_ids(random.Random(str(options)), 20)
    params = SamplingParams(max_tokens=24, temperature=1, seed=0, logprobs=0, n=3, **options)
    for output in engine.generate(prompt, params):
        assert_scores_match(model, prompt, output)
        if "regex" in options:
            assert output.forced_tokens > 12
        if "json_schema" in options:
            assert len(json.loads(output.text)) >= 3
        next_turn = prompt + output.token_ids + [7, 8]
        after = engine.generate(next_turn, SamplingParams(max_tokens=3, logprobs=0))
        assert after.cached_tokens >= len(prompt) - 1
        assert_scores_match(model, next_turn, after)


def test_select_takes_the_likeliest_choice(hybrid):
    engine, model = hybrid
    text = "the quick brown fox jumps over the"
    choices = [" lazy dog", " other fox", " fox sleeps there"]

    @rl.function
    def choose(s):
        s += text + rl.select("choice", choices)

    with rl.Engine(engine) as backend:
        state = choose.run(backend=backend)
        chosen = state["choice"]
    known = len(engine.tokenize(text))
    scores = [reference_logprobs(model, engine.tokenize(text + each)) for each in choices]
    means = torch.stack([each[known - 1 :].mean() for each in scores])
    assert chosen == choices[means.argmax()]


@pytest.mark.parametrize("first", [rl.gen("x", max_tokens=2), rl.select("x", [" the", " fox"])])
@pytest.mark.parametrize("in_roles", [False, True])
def test_a_fork_that_comes_after_its_sibling_hits_where_they_part(hybrid, first, in_roles):
    engine, _ = hybrid
    engine.flush_cache()
    document = "über den fox, and then the lazy dog sleeps there."

    @rl.function
    def ask_in_turn(s):
        s += rl.system(document) if in_roles else document
        forks = s.fork(2)
        for fork, question in zip(forks, ["Why, für wen, and when?", "Or not?"], strict=True):
            fork += rl.user(question) + rl.assistant(first) if in_roles else question + first
            fork.sync()
        return forks[1].get_meta_info("x")

    with rl.Engine(engine) as backend:
        info = ask_in_turn.run(backend=backend).ret_value
    shared = f"system: {document}<|end|>\nuser: " if in_roles else document
    assert info["cached_tokens"] >= len(engine.tokenize(shared))


def test_questions_that_come_apart_hit_their_document_from_the_third_on(tmp_path):
    document = "the quick brown fox " * 8 + "\n"
    params = SamplingParams(max_tokens=2, temperature=0, logprobs=0)
    with Engine(make_kind(tmp_path, "qwen3_5"), device="cpu", quiet=True) as engine:
        length = engine.generate(document, params).prompt_tokens
        cold = engine.generate(document + "Who?", params)
        engine.flush_cache()
        for question in ("Is it a fox?", "Is it a dog?"):
            engine.generate(document + question, params)
        third = engine.generate(document + "Who?", params)
    assert third.cached_tokens == length
    assert third.token_ids == cold.token_ids
    assert third.logprobs[0].logprob == pytest.approx(cold.logprobs[0].logprob, abs=1e-4)
