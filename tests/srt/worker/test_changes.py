"""New weights and sleep, on a core in this process. What they give is what a new core would."""

import shutil
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from driver import job
from families import HYBRIDS, KINDS, edit_tensors, make_kind
from harness import fake_graphs, load
from radixlm_srt.common.messages import Change
from radixlm_srt.models.bridge.load import load_with_transformers
from radixlm_srt.models.weights.in_place import tensors_in
from radixlm_srt.worker import sleep
from tiny import edit_json, make_model

QUANTIZED = Path(__file__).parents[2] / "quantized"
PROMPT = [3 + 7 * i % 50 for i in range(20)]
NORM = "model.norm.weight"
SLEEP = Change(0, "sleep")
WAKE = Change(0, "wake")


def trained(folder, target):
    """A copy of a model with every tensor changed, but for what graphs hold as constants."""
    shutil.copytree(folder, target)
    generator = torch.Generator().manual_seed(1)

    def change(name, tensor):
        if name.endswith(("layer_scalar", "weight_shape", "input_scale")) or not tensor.ndim:
            return {name: tensor}
        if tensor.is_floating_point() and tensor.itemsize > 1:
            factors = 0.5 + torch.rand(tensor.shape, generator=generator)
            return {name: (tensor * factors).to(tensor.dtype)}
        return {name: tensor.index_select(0, torch.arange(len(tensor)).flip(0))}

    edit_tensors(target, change)
    return target


def update(driver, folder):
    files = [str(folder / "model.safetensors")]
    return driver.changes.make(Change(0, "update_weights", files, str(folder)))


def scores(driver):
    (result,) = driver.run(job(0, PROMPT, 3, logprobs=3))
    driver.scheduler.flush()
    return result.logprobs


def addresses(driver):
    tensors = tensors_in([driver.runner.model])
    return [id(each) if each.is_mkldnn else each.data_ptr() for each in tensors]


def assert_updates(folder, tmp_path, **options):
    new = trained(folder, tmp_path / "new")
    driver = load(folder, **options)
    before = scores(driver)
    places = addresses(driver)
    assert update(driver, new) is None
    assert addresses(driver) == places
    assert scores(driver) == scores(load(new, **options)) != before


@pytest.fixture
def moving(monkeypatch):
    """Have sleep move a CPU's weights as it does a GPU's."""
    monkeypatch.setattr(sleep, "MOVED_FROM", ("cpu",))


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma4_experts", "gemma4_small", "qwen3_next"])
def test_experts_windows_and_states(tmp_path, kind):
    assert_updates(make_kind(tmp_path / "old", kind), tmp_path)


@pytest.mark.parametrize("options", [{"quantize": "fp8"}, {"dtype": "bfloat16"}])
def test_tied_weights_that_are_rounded_as_they_load(tmp_path, options):
    settings = {"hidden_size": 64, "intermediate_size": 96, "tie_word_embeddings": True}
    assert_updates(make_model(tmp_path / "old", "qwen2", **settings), tmp_path, **options)


def with_tokenizer(name, tiny_model, target):
    shutil.copytree(QUANTIZED / name, target)
    for path in tiny_model.glob("tokenizer*"):
        shutil.copy(path, target)
    return target


@pytest.mark.parametrize("name", ["awq", "gptq-act-order", "ct-fp8-tensor", "ct-nvfp4"])
def test_quantised_checkpoints(tiny_model, tmp_path, name):
    assert_updates(with_tokenizer(name, tiny_model, tmp_path / "old"), tmp_path)


def test_a_gpus_layout_in_act_order_follows_an_update():
    pytest.importorskip("triton")
    from radixlm_kernels.linear.fused_quantized import FusedQuantizedLinear
    from radixlm_kernels.linear.plain import Norm
    from radixlm_srt.models.weights.formats import round_to_fp8
    from radixlm_srt.models.weights.in_place import check_fits, copy_part
    from tensors import DEVICE, randn, settle

    def block():
        order = torch.randperm(64, device=DEVICE)
        matrix = round_to_fp8("m", randn(16, 64))._replace(order=order)
        return FusedQuantizedLinear(matrix, None), Norm(randn(64), 1e-6)

    old = linear, norm = block()
    new = new_linear, new_norm = block()
    x = randn(1, 64)
    linear.normed(x, norm)
    check_fits("block", old, new)
    copy_part(old, new, memory_of=lambda tensor: tensor)
    settle()
    assert torch.equal(linear.normed(x, norm), new_linear.normed(x, new_norm))


def test_a_model_that_transformers_runs(tmp_path):
    old = make_model(tmp_path / "old", "gpt2", num_key_value_heads=4, head_dim=12)
    new = trained(old, tmp_path / "new")
    driver = load(old)
    assert update(driver, new) is None
    wanted = scores(load(new))
    assert scores(driver) == wanted

    # A core that is restarted takes the settings from one folder, and the weights from the other.
    model = driver.runner.model
    files = [str(new / "model.safetensors")]
    arguments = (driver.core._config, model.kernels, model.dtype, model.device, files)
    restarted = load_with_transformers(model.spec, str(old), *arguments)
    torch.testing.assert_close(restarted.module.state_dict(), model.module.state_dict())

    last = "transformer.ln_f.bias"
    stored = load_file(old / "model.safetensors")
    faults = {
        f"lacks the tensor {last}": {},
        f"another shape for the tensor {last}": {last: torch.zeros(3)},
        f"{last} is not finite": {last: stored[last] / 0},
        "lm_head.weight is tied": {last: stored[last], "lm_head.weight": torch.ones(320, 48)},
    }
    for number, (cause, tensors) in enumerate(faults.items()):
        assert cause in update(driver, replacing(old, tmp_path / str(number), last, tensors))
    edit_json(old / "config.json", layer_norm_epsilon=0.1)
    assert "changes layer_norm_epsilon" in update(driver, old)
    assert scores(driver) == wanted


def replacing(folder, target, replaced, tensors):
    shutil.copytree(folder, target)
    edit_tensors(target, lambda name, tensor: tensors if name == replaced else {name: tensor})
    return target


def test_a_fault_in_the_last_tensor_leaves_all_the_old_weights(tmp_path):
    old = make_model(tmp_path / "old", tie_word_embeddings=True)
    new = trained(old, tmp_path / "new")
    driver = load(old, dtype="float16")
    wanted = scores(driver)
    norm = torch.ones(48)
    faults = {
        f"lacks the tensor {NORM}": {},
        f"{NORM} is torch.float32 [47]": {NORM: norm[1:]},
        f"{NORM} is torch.int64": {NORM: norm.long()},
        f"{NORM} is not finite": {NORM: norm.index_fill(0, torch.tensor(5), torch.nan)},
        "is not finite in torch.float16": {NORM: norm * 1e6},
        "such as value_head.weight": {NORM: norm, "value_head.weight": norm},
        "lm_head is tied": {NORM: norm, "lm_head.weight": torch.ones(320, 48)},
    }
    for number, (cause, tensors) in enumerate(faults.items()):
        assert cause in update(driver, replacing(new, tmp_path / str(number), NORM, tensors))
    path = new / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    assert "is damaged" in update(driver, new)
    assert scores(driver) == wanted


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_writing_over_the_files_is_no_update(tmp_path, family):
    old = make_model(tmp_path / "old", family, num_key_value_heads=4, head_dim=12)
    new = trained(old, tmp_path / "new")
    driver = load(old)
    wanted = scores(driver)
    shutil.copyfile(new / "model.safetensors", old / "model.safetensors")
    assert scores(driver) == wanted


def test_a_number_that_graphs_hold_is_refused_by_name(tmp_path):
    old = make_kind(tmp_path / "old", "gemma4")
    name = "model.layers.1.layer_scalar"
    new = replacing(old, tmp_path / "new", name, {name: torch.tensor([0.25])})
    assert "model.layers.1.mlp.out_norm._factor would change" in update(load(old), new)


def test_files_that_change_during_the_copy_end_the_core(tiny_model, tmp_path, monkeypatch):
    new = trained(tiny_model, tmp_path / "new")
    driver = load(tiny_model)
    load_again = driver.changes._load_again

    def load_and_lose(*arguments):
        load_again(*arguments)
        (new / "model.safetensors").unlink()

    monkeypatch.setattr(driver.changes, "_load_again", load_and_lose)
    with pytest.raises(RuntimeError, match="The files changed while"):
        update(driver, new)


def stored_bytes(*roots):
    tensors = [each for each in tensors_in(roots) if not each.is_mkldnn]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


@pytest.mark.parametrize("kind", ["qwen3_5_moe", "gemma4_small"])
def test_sleep_frees_everything_and_takes_an_update(tmp_path, monkeypatch, moving, kind):
    old = make_kind(tmp_path / "old", kind)
    new = trained(old, tmp_path / "new")
    driver = load(old, host_kv_tokens=512, max_running=4)
    runner = driver.runner
    before = scores(driver)
    for _ in range(2):
        assert driver.changes.make(SLEEP) is None
    assert stored_bytes(runner.kv, runner.model) == 0
    for _ in range(2):
        assert driver.changes.make(WAKE) is None
    assert scores(driver) == before

    assert driver.changes.make(SLEEP) is None
    assert update(driver, new) is None
    assert stored_bytes(runner.model) == 0
    assert driver.changes.make(WAKE) is None
    assert scores(driver) == scores(load(new)) != before


def test_graphs_outlast_an_update_but_not_a_sleep(tiny_model, monkeypatch):
    driver = load(tiny_model, max_running=4)
    replayed = fake_graphs(driver.runner, monkeypatch)
    wanted = scores(driver)
    graphs = weakref.ref(driver.runner.graphs)
    assert update(driver, tiny_model) is None
    assert driver.runner.graphs is graphs()

    driver.changes.make(SLEEP)
    assert graphs() is None
    driver.changes.make(WAKE)
    replayed.clear()
    assert scores(driver) == wanted
    assert len(replayed) == 3


def test_too_little_memory_changes_nothing(tiny_model, monkeypatch, moving):
    driver = load(tiny_model)
    wanted = scores(driver)
    with monkeypatch.context() as patch:
        patch.setattr(sleep, "free_memory", lambda device: 0)
        assert "cannot sleep. It takes" in driver.changes.make(SLEEP)
    assert scores(driver) == wanted

    driver.changes.make(SLEEP)
    reserve = sleep.Sleep.reserve

    def reserve_and_fail(self):
        reserve(self)
        raise torch.OutOfMemoryError("No room. If only")

    with monkeypatch.context() as patch:
        patch.setattr(sleep.Sleep, "reserve", reserve_and_fail)
        assert "still asleep. No room. Free some" in driver.changes.make(WAKE)
    assert stored_bytes(driver.runner.kv, driver.runner.model) == 0
    assert driver.changes.make(WAKE) is None
    assert scores(driver) == wanted


GPU = {"device": "cuda", "dtype": "bfloat16", "max_running": 4}


def gpu_model(name, tiny_model, target):
    if name in KINDS | HYBRIDS:
        return make_kind(target, name, head_dim=64)
    if name == "gpt2":
        return make_model(target, name, hidden_size=256, num_key_value_heads=4, head_dim=64)
    if name == "qwen3":
        return make_model(target, name, head_dim=128, hidden_size=64, tie_word_embeddings=True)
    return with_tokenizer(name, tiny_model, target)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3", "gpt_oss", "qwen3_5_moe", "gptq-act-order", "gpt2"])
def test_on_a_gpu(tiny_model, tmp_path, name):
    old = gpu_model(name, tiny_model, tmp_path / "old")
    new = trained(old, tmp_path / "new")
    wanted = scores(load(new, **GPU))
    driver = load(old, **GPU)
    before = scores(driver)
    graphs = driver.runner.graphs
    assert len(graphs)
    assert update(driver, new) is None
    assert driver.runner.graphs is graphs
    assert scores(driver) == wanted != before

    count = len(graphs)
    del graphs
    assert driver.changes.make(SLEEP) is None
    assert stored_bytes(driver.runner.kv, driver.runner.model) == 0
    assert update(driver, old) is None
    in_the_way = torch.full((2**26,), torch.nan, device="cuda")  # so that addresses change
    assert driver.changes.make(WAKE) is None
    assert len(driver.runner.graphs) == count
    assert scores(driver) == before
    assert in_the_way.isnan().all()


@pytest.mark.gpu
def test_a_gpus_memory_comes_back_each_time(tiny_model, tmp_path):
    driver = load(gpu_model("qwen3", tiny_model, tmp_path), kv_tokens=2**20, **GPU)
    pool = stored_bytes(driver.runner.kv)
    asleep = []
    for _ in range(3):
        awake = torch.cuda.memory_reserved()
        driver.changes.make(SLEEP)
        asleep.append(torch.cuda.memory_reserved())
        assert awake - asleep[-1] >= pool
        driver.changes.make(WAKE)
    assert asleep[-1] <= asleep[0] + 2**25
