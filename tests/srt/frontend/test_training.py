"""Updates and sleep as a trainer sees them: through an engine of two ranks, and over HTTP."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from radixlm_srt import Engine, EngineError, RequestError, SamplingParams
from seeing import picture
from serving import eventually, serving, workers
from tiny import edit_json, reference_logprobs, reference_model

PROMPT = list(range(5, 25))
SCORED = SamplingParams(max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)
LONG = SamplingParams(max_tokens=60, temperature=0, logprobs=0, ignore_eos=True)
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def old(tiny_model):
    return reference_model(tiny_model)


@pytest.fixture(scope="module")
def new(tiny_model):
    model = reference_model(tiny_model)
    torch.manual_seed(1)
    for parameter in model.parameters():
        parameter.data *= 0.5 + torch.rand_like(parameter)
    return model


@pytest.fixture(scope="module")
def ranks(tiny_model):
    options = {"kv_tokens": 256, "host_kv_tokens": 1024, "tp": 2, "quiet": True}
    with Engine(tiny_model, device="cpu", **options) as engine:
        yield engine


@pytest.fixture
def engine(ranks, tiny_model):
    ranks.update_weights(tiny_model, version="old")
    return ranks


def assert_scores(model, token_ids, logprobs):
    wanted = reference_logprobs(model, PROMPT + token_ids)[-len(token_ids) :]
    assert logprobs == pytest.approx(wanted.tolist(), abs=1e-3)


def assert_written_by(output, model, version):
    assert output.weight_version == version
    assert_scores(model, output.token_ids, [score.logprob for score in output.logprobs])


def test_an_update_comes_between_requests_and_empties_both_tiers(engine, old, new):
    core = engine._frontend.core
    with ThreadPoolExecutor(2) as threads:
        leader = psutil.Process(core.process.child.pid)
        leader.suspend()  # So none of these has ended when the next is sent.
        try:
            first = threads.submit(engine.generate, PROMPT, LONG)
            eventually(lambda: core.open_jobs)
            update = threads.submit(engine.update_weights, new.named_parameters(), version=7)
            eventually(lambda: core._calls)
            second = engine.stream(PROMPT, SamplingParams(max_tokens=1, logprobs=0))
            doomed = engine.stream(PROMPT, LONG)
            doomed.abort()
        finally:
            leader.resume()
    assert update.result() == "7"
    assert_written_by(first.result(), old, "old")
    (output,) = second
    assert_written_by(output, new, "7")
    assert output.cached_tokens == 0
    assert sum(len(part.token_ids) for part in doomed) < LONG.max_tokens
    assert core.stats.host_cached_tokens == 0


def test_partial_updates_add_up_and_leave_no_files(engine, tiny_model, old, new):
    mixed = reference_model(tiny_model)
    keys = "model.layers.0.self_attn.k_proj.weight"  # one of three in a fused matrix
    for name in (keys, NORM, NORM):
        tensor = new.state_dict()[name]
        version = engine.update_weights({name: tensor.numpy()}, partial=True)
        mixed.state_dict()[name].copy_(tensor)
    assert_written_by(engine.generate(PROMPT, SCORED), mixed, version)

    _, *temporary = [Path(file.path) for file in engine._frontend.core.weights.files]
    assert [path.exists() for path in temporary] == [True, True]
    assert int(engine.update_weights(old.state_dict())) == int(version) + 1
    assert not any(path.exists() for path in temporary)


def test_a_bad_update_changes_nothing(engine, tiny_model, old, new, tmp_path):
    tensors = new.state_dict()
    # Only the second rank reads these rows.
    head = tensors["lm_head.weight"].index_fill(0, torch.tensor(319), torch.inf)
    other = shutil.copytree(tiny_model, tmp_path / "other")
    edit_json(other / "config.json", rms_norm_eps=0.1)
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {NORM: "other/model.safetensors"}})
    )
    faults = [
        (tensors | {"lm_head.weight": head}, "lm_head.weight is not finite"),
        ({NORM: tensors[NORM]}, "lacks the tensor .* set partial"),
        (other, r"changes decoder.norm_eps from \S+ to 0.1,"),
        (tmp_path, "not a safetensors file beside it"),
        (tmp_path / "missing", "is not a folder"),
        ({}, "holds no tensor"),
        ({NORM: [1.0]}, "must be a tensor"),
        ({NORM: torch.ones(48, device="meta")}, "whole, dense"),
        ([(NORM, tensors[NORM])] * 2, "twice"),
        (new, "must be a folder, or names"),
        (new.parameters(), "such as a state_dict"),
    ]
    engine.generate(PROMPT, SCORED)
    for weights, cause in faults:
        with pytest.raises(RequestError, match=cause):
            engine.update_weights(weights)
    with pytest.raises(RequestError, match="version must"):
        engine.update_weights(tensors, version="")
    output = engine.generate(PROMPT, SCORED)
    assert_written_by(output, old, "old")
    assert output.cached_tokens


def test_a_partial_update_needs_the_files_before_it(engine, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "step")
    engine.update_weights(folder)
    (folder / "model.safetensors").touch()
    with pytest.raises(RequestError, match="has changed since it was loaded"):
        engine.update_weights({NORM: torch.ones(48)}, partial=True)


def test_sleep_lets_open_requests_end_and_refuses_new_ones(engine, old, new):
    stream = engine.stream(PROMPT, LONG)
    engine.sleep()
    assert_written_by(*stream, old, "old")
    with pytest.raises(EngineError, match="asleep"):
        engine.generate(PROMPT, SCORED)
    engine.wake()
    output = engine.generate(PROMPT, SCORED)
    assert_written_by(output, old, "old")
    assert output.cached_tokens == 0

    engine.sleep()
    engine.update_weights(new.state_dict(), version="new")
    engine.wake()
    assert_written_by(engine.generate(PROMPT, SCORED), new, "new")


def test_a_restarted_core_has_the_tower_that_updates_left_out(seeing_engine, seeing_model):
    def scores():
        question = [{"role": "user", "content": [{"type": "image", "image": picture(0)}]}]
        output = seeing_engine.chat(question, SCORED)
        return pytest.approx([score.logprob for score in output.logprobs], abs=1e-4)

    tensors = load_file(seeing_model / "model.safetensors")
    connector = {name: -tensor for name, tensor in tensors.items() if "connector" in name}
    text = {name: each for name, each in tensors.items() if "text_" in name or "lm_head" in name}
    core = seeing_engine._frontend.core
    first = scores()
    try:
        seeing_engine.update_weights(text | connector)
        seeing_engine.update_weights(text)
        wanted = scores()
        core.process.kill()
        core.restart()
        assert first != scores().expected == wanted
    finally:
        seeing_engine.update_weights(seeing_model)
    assert core.weights.tower_files == core.weights.files


def test_arrays_are_written_without_torch():
    code = """
import sys, numpy
from radixlm_srt.frontend.weight_files import laid_over, write_tensors
(file,) = laid_over([], write_tensors({"w": numpy.ones((2, 3)).T}))
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_tensors_are_written_in_shards(monkeypatch):
    from radixlm_srt.frontend import weight_files

    monkeypatch.setattr(weight_files, "SHARD_BYTES", 20)
    tied = torch.arange(6, dtype=torch.bfloat16).view(2, 3)
    tensors = {"a": tied, "b": tied, "c": tied.T}
    files = weight_files.write_tensors(tensors)
    first, second = (load_file(file.path) for file in files)
    torch.testing.assert_close(first | second, tensors)


def test_the_routes_exist_only_with_the_flag(tiny_server):
    for path in ("/update_weights_from_disk", "/sleep", "/release_memory_occupation"):
        assert tiny_server.http.post(path).status_code == 404


def test_a_server_restarts_with_the_new_weights_or_not_at_all(tiny_model, new, tmp_path):
    new.save_pretrained(tmp_path / "step1", max_shard_size="100KB")
    body = {"prompt": PROMPT, "max_tokens": 4, "logprobs": 0, "return_token_ids": True}
    with serving(tiny_model, "--kv-tokens", 256, "--weights-dir", tmp_path) as server:
        http = server.http

        def assert_serves_step1():
            reply = server.post("/v1/completions", **body)
            (choice,) = reply["choices"]
            assert reply["weight_version"] == "a"
            assert_scores(new, choice["token_ids"], choice["logprobs"]["token_logprobs"])

        path = "/update_weights_from_disk"
        keyless = http.post(path, json={"model_path": "step1"}, headers={"Authorization": ""})
        assert keyless.status_code == 401
        outside = http.post(path, json={"model_path": str(tiny_model)})
        assert (outside.status_code, outside.json()["error"]["param"]) == (400, "model_path")
        assert server.post(path, model_path="step1", weight_version="a")["success"]
        assert http.get("/model_info").json()["weight_version"] == "a"

        pairs = [("/sleep?level=2", "/wake_up")]
        pairs.append(("/release_memory_occupation", "/resume_memory_occupation"))
        for sleep, wake in pairs:
            assert http.post(sleep).status_code == 200
            assert http.get("/is_sleeping").json() == {"is_sleeping": True}
            assert http.get("/health").status_code == 200
            refused = http.post("/v1/completions", json=body)
            assert (refused.status_code, "asleep" in refused.text) == (503, True)
            assert http.post(f"{wake}?tags=weights").status_code == 400
            assert server.post(wake) == {"is_sleeping": False}
            assert_serves_step1()

        server.post("/sleep")
        workers(server.process.pid)[0].kill()
        eventually(lambda: "serving again" in server.log())
        assert_serves_step1()

        next((tmp_path / "step1").glob("*.safetensors")).touch()
        workers(server.process.pid)[0].kill()
        eventually(lambda: "no longer holds the weights of version a" in http.get("/health").text)
        assert http.post("/v1/completions", json=body).status_code == 503
