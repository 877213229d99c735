"""LoRA adapters against PEFT, in the test's own process."""

import random
import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from driver import job
from families import add_other_senses, edit_tensors, make_kind
from harness import fake_graphs, load, read_spec_here
from lora import ATTENTION, MLP, adapted_reference, make_adapter
from quantizers import quantize_layers
from radixlm_kernels.adapters.fused import FusedAdapters
from radixlm_kernels.adapters.interface import AdaptedLinear
from radixlm_kernels.choose import TORCH_KERNELS
from radixlm_srt import StartupError
from radixlm_srt.common.config import EngineConfig
from radixlm_srt.common.messages import Change
from radixlm_srt.models.adapters.read import read_adapter
from radixlm_srt.models.adapters.spec import plan_room
from radixlm_srt.worker.memory import MemoryPlanner
from tiny import edit_json, make_model, random_ids, reference_logprobs

WEIGHTS = "adapter_model.safetensors"
FIRST_QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"
SETTINGS = {
    "all": {"lora_alpha": 6},
    "some": {"r": 3, "target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
    "patterns": {
        "r": 12,
        "use_rslora": True,
        "rank_pattern": {"layers.1.self_attn.k_proj": 2, "(k|gate)_proj": 5, "proj": 1},
        "alpha_pattern": {"down_proj": 3, r"^model\.layers\.0\..*o_proj": 1.5},
    },
}
NAMES = [*SETTINGS, None]

pytestmark = pytest.mark.filterwarnings("ignore:.*rank_pattern keys did not match")
reference_of = cache(adapted_reference)


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {
        name: make_adapter(root / name, tiny_model, seed, **settings)
        for seed, (name, settings) in enumerate(SETTINGS.items())
    }


def scoring(job_id, prompt, name, tokens=4, **options):
    return job(job_id, prompt, tokens, lora=name, temperature=1, logprobs=0, **options)


def assert_as_peft(result, prompt, base, adapter, close=1e-3):
    wanted = reference_logprobs(reference_of(base, adapter), prompt + result.tokens)
    ours = [score.logprob for score in result.logprobs]
    assert ours == pytest.approx(wanted[len(prompt) - 1 :].tolist(), abs=close)


def run_each(driver, base, folders, prompt, names=NAMES, close=1e-3):
    """Run one prompt under each name at once. Returns the tokens that each found in the cache."""
    results = driver.run(*(scoring(i, prompt, name) for i, name in enumerate(names)))
    for name, result in zip(names, results, strict=True):
        assert_as_peft(result, prompt, base, folders.get(name), close)
    return [result.cached for result in results]


def prompt_of(length, seed=0):
    return random_ids(random.Random(seed), length)


def test_adapters_and_the_base_share_steps_and_no_kv(tiny_model, folders):
    driver = load(tiny_model, lora=folders, step_tokens=50)
    prompt = prompt_of(30)
    assert run_each(driver, tiny_model, folders, prompt, NAMES * 2) == [0] * 4 + [29] * 4
    scores = [reference_logprobs(reference_of(tiny_model, folders.get(n)), prompt) for n in NAMES]
    assert all((each - scores[-1]).abs().max() > 0.1 for each in scores[:-1])


def test_whole_logits_are_pefts(tiny_model, folders):
    driver = load(tiny_model, lora=folders)
    prompt = prompt_of(20)
    forward = driver.runner.forward
    steps = []
    driver.runner.forward = lambda step: steps.append((step, forward(step))) or steps[-1][1]
    driver.run(*(job(i, prompt, 1, lora=name) for i, name in enumerate(NAMES)))
    ((step, passed),) = steps
    for span, logits in zip(step.spans, passed.logits, strict=True):
        model = reference_of(tiny_model, folders.get(span.job.lora))
        wanted = model(torch.tensor([prompt])).logits[0, -1]
        torch.testing.assert_close(logits, wanted, atol=1e-4, rtol=0)


def test_preemption_speculation_and_the_host_tier(tiny_model, folders, keen):
    options = {"kv_tokens": 100, "host_kv_tokens": 1024, "speculate": 3}
    driver = load(tiny_model, lora=folders, **options)
    prompt = prompt_of(35) * 2
    assert run_each(driver, tiny_model, folders, prompt) == [0] * 4
    run_each(driver, tiny_model, folders, prompt)
    assert driver.scheduler.stats().host_cached_tokens

    short = prompt_of(8, seed=1)
    results = driver.run(*(scoring(i, short, name, 30) for i, name in enumerate(NAMES)))
    for name, result in zip(NAMES, results, strict=True):
        assert_as_peft(result, short, tiny_model, folders.get(name))
    assert driver.scheduler.stats().preemptions and driver.scheduler.stats().drafted_tokens


def test_the_kernels_under_graphs(tiny_model, folders, monkeypatch):
    kernels = replace(TORCH_KERNELS, adapters=FusedAdapters)
    monkeypatch.setattr("radixlm_srt.worker.startup.choose_kernels", lambda *_: kernels)
    monkeypatch.setattr(FusedAdapters, "norm", TORCH_KERNELS.adapters.norm)  # Slow to interpret.
    driver = load(tiny_model, lora=folders, max_running=4, step_tokens=32)
    sizes = fake_graphs(driver.runner, monkeypatch)
    prompt = prompt_of(5)
    names = ["patterns", None, "all"]
    results = driver.run(*(scoring(i, prompt, name, 2) for i, name in enumerate(names)))
    for name, result in zip(names, results, strict=True):
        assert_as_peft(result, prompt, tiny_model, folders.get(name))
    assert sizes == [32, 4]  # Both have padding.


def test_a_name_changes_hands_while_requests_run(tiny_model, folders):
    driver = load(tiny_model, lora={"a": folders["all"]}, max_loras=2)
    spec = driver.runner.model.spec
    adapters = {name: read_adapter(name, folder, spec) for name, folder in folders.items()}
    prompt = prompt_of(20)
    driver.add(scoring(9, prompt, "a", tokens=12))
    driver.step()

    driver.adapters.load("a", adapters["patterns"])
    with pytest.raises(StartupError, match="Open requests still use"):
        driver.adapters.load("b", adapters["some"])
    assert run_each(driver, tiny_model, {"a": folders["patterns"]}, prompt, ["a"]) == [0]
    assert_as_peft(driver.results[9], prompt, tiny_model, folders["all"])

    # A smaller adapter leaves nothing of the one whose seat it takes.
    driver.adapters.load("b", adapters["some"])
    assert run_each(driver, tiny_model, {"b": folders["some"]}, prompt, ["b"]) == [0]
    with pytest.raises(StartupError, match="all are loaded"):
        driver.adapters.load("c", adapters["all"])

    # The tree knows an adapter by its content, whatever its name and seat.
    driver.adapters.unload("a")
    assert driver.run(scoring(0, prompt, "a"))[0].finish == "error"
    driver.adapters.load("c", adapters["all"])
    assert run_each(driver, tiny_model, {"c": folders["all"]}, prompt, ["c"]) == [19]
    for salt in (adapters["all"].digest, adapters["all"].digest + ":"):
        assert driver.run(scoring(0, prompt, None, cache_salt=salt))[0].cached == 0
    assert driver.run(scoring(0, prompt, "c", cache_salt="tenant"))[0].cached == 0


def test_adapters_outlast_new_weights_and_load_in_sleep(tiny_model, folders, tmp_path, monkeypatch):
    monkeypatch.setattr("radixlm_srt.worker.sleep.MOVED_FROM", ("cpu",))  # as on a GPU
    new = shutil.copytree(tiny_model, tmp_path / "new")
    edit_tensors(new, lambda name, tensor: {name: tensor.flip(0)})
    driver = load(tiny_model, lora={"all": folders["all"]}, max_loras=2)
    files = [str(new / "model.safetensors")]

    assert driver.changes.make(Change(0, "sleep")) is None
    driver.adapters.load("some", read_adapter("", folders["some"], driver.runner.model.spec))
    assert driver.changes.make(Change(0, "update_weights", files, str(new))) is None
    assert driver.changes.make(Change(0, "wake")) is None
    run_each(driver, new, folders, prompt_of(9), ["all", "some", None])


def test_a_bad_replacement_leaves_the_old_adapter(tiny_model, folders, tmp_path):
    driver = load(tiny_model, lora={"all": folders["all"]})
    spec = driver.runner.model.spec
    copy = shutil.copytree(folders["all"], tmp_path / "copy")
    checked = read_adapter("", copy, spec)
    edit_factors(copy, lambda tensors: tensors[f"{FIRST_QUERIES}.lora_B.weight"].fill_(torch.nan))
    with pytest.raises(StartupError, match="has changed since it was checked"):
        driver.adapters.load("all", checked)
    with pytest.raises(StartupError, match="q_proj are not all finite"):
        driver.adapters.load("all", read_adapter("", copy, spec))
    run_each(driver, tiny_model, folders, prompt_of(9), ["all"])


def test_the_digest_has_the_scale_and_not_the_place(tiny_model, folders, tmp_path):
    spec = read_spec_here(tiny_model)
    digest = read_adapter("a", folders["all"], spec).digest
    copy = shutil.copytree(folders["all"], tmp_path / "copy")
    assert read_adapter("b", copy, spec).digest == digest
    edit_json(copy / "adapter_config.json", lora_alpha=7)
    assert read_adapter("b", copy, spec).digest != digest


@pytest.mark.parametrize("format_name", ["awq", "gptq-act-order", "fp8-block", "quantize"])
def test_over_a_quantised_base(tmp_path, format_name):
    base = make_model(tmp_path / "model", hidden_size=64, intermediate_size=128)
    rounded = quantize_layers(base, format_name)
    folders = {"a": make_adapter(tmp_path / "a", rounded)}
    driver = load(base, lora=folders, quantize="fp8" if format_name == "quantize" else None)
    assert "weights" in driver.ready.kernels["linear"]
    run_each(driver, rounded, folders, prompt_of(12), ["a", None], close=0.01)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("gemma4_small", "all-linear"),  # Layers share keys, and have inputs of their own.
        ("gpt_oss", ATTENTION),
        ("qwen3_5", "all-linear"),  # Rows are loaded in another order, and queries hold gates.
        (
            "qwen3_next",
            ["in_proj_qkvz", "in_proj_ba", "q_proj", *(f"shared_expert.{n}" for n in MLP)],
        ),
    ],
)
def test_the_other_families(tmp_path, kind, targets):
    base = make_kind(tmp_path / "model", kind)
    folders = {"a": make_adapter(tmp_path / "a", base, target_modules=targets)}
    run_each(load(base, lora=folders), base, folders, prompt_of(20), ["a", None])


def test_the_text_half_of_a_larger_model(tmp_path):
    base = add_other_senses(make_kind(tmp_path / "model", "gemma3"))
    whole = transformers.AutoModelForImageTextToText.from_pretrained(base)
    folders = {"a": make_adapter(tmp_path / "a", whole)}
    with pytest.raises(StartupError, match=r"changes \S*vision_tower"):
        load(base, lora=folders)

    def untrain_the_tower(tensors):
        for name, tensor in tensors.items():
            if "vision_tower" in name and "lora_B" in name:
                tensor.zero_()

    edit_factors(folders["a"], untrain_the_tower)
    run_each(load(base, lora=folders), base, folders, prompt_of(12), ["a"])


def edit_factors(folder, edit):
    tensors = load_file(folder / WEIGHTS)
    edit(tensors)
    save_file(tensors, folder / WEIGHTS)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, r"use_dora \(DoRA\)"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"alora_invocation_tokens": [5]}, "activated LoRA"),
        ({"a_later_variant": {"on": 1}}, "a_later_variant"),
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"bias": "all"}, "bias is 'all'"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights is 'pissa_niter_4'"),
        ({"r": 0}, "not valid"),
        ({"alpha_pattern": {"(": 1}}, "not valid"),
        ({"r": 5}, r"call for floats \[5, 80\]"),
    ],
)
def test_a_setting_is_refused_by_name(tiny_model, folders, tmp_path, changes, cause):
    copy = shutil.copytree(folders["all"], tmp_path / "copy")
    edit_json(copy / "adapter_config.json", **changes)
    with pytest.raises(StartupError, match=f"The adapter 'a' cannot be loaded.*{cause}"):
        load(tiny_model, lora={"a": copy})


@pytest.mark.parametrize(
    ("target", "cause"), [("lm_head", "changes lm_head"), ("embed_tokens", "lora_embedding_A")]
)
def test_a_target_is_refused_by_name(tiny_model, tmp_path, target, cause):
    with pytest.raises(StartupError, match=cause):
        load(tiny_model, lora={"a": make_adapter(tmp_path, tiny_model, target_modules=[target])})


def test_bad_files_and_options_are_refused(tiny_model, folders, tmp_path):
    def assert_refused(cause, model=tiny_model, **options):
        with pytest.raises(StartupError, match=cause):
            load(model, **options)

    assert_refused("rank is 12, and there is room for 8", lora=folders, max_lora_rank=8)
    assert_refused("max_loras is 2, but 3", lora=folders, max_loras=2)
    assert_refused("max_lora_rank needs", max_lora_rank=8)
    assert_refused("other than 'default'", lora={"default": "x"})
    assert_refused("must map names", lora="x")
    assert_refused("no adapter_config.json", lora={"a": tiny_model})
    assert_refused("Adapters take only", make_model(tmp_path / "other", "olmo2"), max_loras=1)
    routed = make_kind(tmp_path / "routed", "qwen3_moe")
    on_experts = make_adapter(tmp_path / "experts", routed, target_modules="all-linear")
    assert_refused("stacked experts", routed, lora={"a": on_experts})
    wider = make_model(tmp_path / "wider", hidden_size=64)
    assert_refused("trained on this model", wider, lora=folders)
    assert_refused("holds adapter_config.json", lora={"a": tmp_path / "missing"})

    copy = shutil.copytree(folders["all"], tmp_path / "copy")
    edit_factors(copy, lambda tensors: tensors.pop(f"{FIRST_QUERIES}.lora_A.weight"))
    assert_refused("lacks the tensor .*q_proj.lora_A", lora={"a": copy})
    (copy / WEIGHTS).write_bytes(b"cut short")
    assert_refused("is damaged", lora={"a": copy})
    (copy / WEIGHTS).rename(copy / "adapter_model.bin")
    assert_refused("Only safetensors", lora={"a": copy})


def adapted_layers(driver):
    blocks = [block for layer in driver.runner.model.layers for block in layer.blocks]
    return [each for block in blocks for each in block.linears if isinstance(each, AdaptedLinear)]


def test_only_what_an_adapter_may_change_pays(tiny_model, folders):
    plain = load(tiny_model)
    assert not (adapted_layers(plain) or plain.runner.adapters or plain.core.seating)
    assert len(adapted_layers(load(tiny_model, lora={"a": folders["some"]}))) == 2


def test_the_seats_are_planned(tiny_model):
    options = {"max_loras": 5, "max_lora_rank": 20}
    driver = load(tiny_model, **options)
    held = sum(each.factors.a.nbytes + each.factors.b.nbytes for each in adapted_layers(driver))
    spec = driver.runner.model.spec
    config = EngineConfig(model="", memory_fraction=1.0, context_length=256, **options)
    room = plan_room(config, spec, [])
    assert room.weight_bytes(spec, itemsize=4) == held

    def pool_bytes(room):
        planner = MemoryPlanner(config, spec, torch.float32, torch.device("cpu"), False, room)
        return planner.plan(free=2**26).kv_tokens * spec.kv_values * 4

    assert pool_bytes(None) - pool_bytes(room) >= held


@pytest.mark.gpu
@pytest.mark.parametrize("format_name", [None, "awq", "fp8-block"])
def test_on_a_gpu_in_graphs_and_eagerly(tmp_path, format_name):
    shape = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128}
    base = make_model(tmp_path / "model", **shape)
    rounded = quantize_layers(base, format_name) if format_name else base
    folders = {
        "a": make_adapter(tmp_path / "a", rounded, r=16),
        "b": make_adapter(tmp_path / "b", rounded, seed=1, target_modules=MLP),
    }
    on_gpu = {"device": "cuda", "dtype": "float16", "max_running": 4, "kv_tokens": 8192}
    for options in ({"step_tokens": 2048}, {"step_tokens": 64}, {"cuda_graphs": False}):
        driver = load(base, lora=folders, **on_gpu, **options)
        assert bool(driver.runner.graphs) == options.get("cuda_graphs", True)
        assert "Triton" in driver.ready.kernels["adapters"]
        run_each(driver, rounded, folders, prompt_of(400), ["a", None, "b"], close=0.05)
        run_each(driver, rounded, folders, prompt_of(9), ["b"], close=0.05)
