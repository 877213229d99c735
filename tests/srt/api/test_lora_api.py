"""Every way to choose, load and unload an adapter, on one engine."""

import json
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
from fastapi.testclient import TestClient

import radixlm as rl
from lora import adapted_reference, make_adapter
from radixlm_srt import Engine, RequestError, SamplingParams
from radixlm_srt.commands import cli
from radixlm_srt.commands.bench import offline
from radixlm_srt.commands.bench.adapters import with_random_adapters
from radixlm_srt.commands.flags import make_parser
from radixlm_srt.common.config import EngineConfig
from radixlm_srt.frontend.model_files import read_model_files
from radixlm_srt.server.app import create_app
from radixlm_srt.server.config import ServerConfig
from serving import KEY, eventually
from tiny import reference_logprobs

PROMPT = list(range(10, 30))
HELLO = [{"role": "user", "content": "the quick brown fox"}]


@pytest.fixture(scope="module")
def root(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed, (name, rank) in enumerate({"one": 4, "two": 8, "wide": 32}.items()):
        make_adapter(root / name, tiny_model, seed, r=rank)
    return root


@pytest.fixture(scope="module")
def wanted(tiny_model, root):
    """PEFT's logprobs of the prompt, by the adapter's folder."""
    models = {name: adapted_reference(tiny_model, root / name) for name in ("one", "two")}
    return {
        name: pytest.approx(reference_logprobs(model, PROMPT).tolist(), abs=1e-3)
        for name, model in models.items()
    }


@pytest.fixture(scope="module")
def engine(root):
    """It has two ranks. Its model is the adapter "one", which leaves one seat free."""
    options = {"device": "cpu", "kv_tokens": 2048, "tp": 2, "max_loras": 3, "quiet": True}
    with Engine(root / "one", lora={"org/two": root / "two"}, **options) as engine:
        yield engine


@pytest.fixture(scope="module")
def server(engine, root):
    config = ServerConfig(served_model_name="m", api_key=KEY, weights_dir=root)
    app = create_app(engine._frontend, config)
    return TestClient(app, "http://127.0.0.1", headers={"Authorization": f"Bearer {KEY}"})


def post(server, path, **body):
    response = server.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def served_scores(server, model):
    body = {"prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 0}
    reply = post(server, "/v1/completions", model=model, **body)
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:]


def engine_scores(engine, name):
    output = engine.generate(PROMPT, SamplingParams(max_tokens=0, prompt_logprobs=0, lora=name))
    return [score.logprob for score in output.prompt_logprobs[1:]]


def refusal(server, path, **body):
    response = server.post(path, json=body)
    return response.status_code, response.json()["error"]["message"]


def test_model_chooses_an_adapter(server, wanted, root):
    assert served_scores(server, "org/two") == wanted["two"]
    assert served_scores(server, "m:org/two") == wanted["two"]
    assert served_scores(server, "m") == wanted["one"]
    assert refusal(server, "/v1/completions", model="two", prompt="x")[0] == 404
    assert refusal(server, "/v1/completions", lora="org/two", prompt="x")[0] == 400

    base, adapter = server.get("/v1/models").json()["data"]
    assert (base["id"], adapter["id"], adapter["parent"]) == ("m", "org/two", "m")
    assert adapter["root"] == str(root / "two")
    assert server.get("/v1/models/org/two").json()["id"] == "org/two"


def test_every_chat_api_uses_and_names_it(server):
    def replies(model):
        common = {"model": model, "temperature": 0, "regex": "[a-z]{12}"}
        chat = post(server, "/v1/chat/completions", messages=HELLO, max_tokens=20, **common)
        message = post(server, "/v1/messages", messages=HELLO, max_tokens=20, **common)
        response = post(server, "/v1/responses", input=HELLO, max_output_tokens=20, **common)
        assert {chat["model"], message["model"], response["model"]} == {model}
        return {
            chat["choices"][0]["message"]["content"],
            message["content"][0]["text"],
            response["output"][0]["content"][0]["text"],
        }

    (adapted,) = replies("org/two")
    (plain,) = replies("m")
    assert adapted != plain


def test_generate_takes_one_for_each_prompt(server, wanted):
    body = {"input_ids": [PROMPT] * 2, "sampling_params": {"max_new_tokens": 0}}
    replies = post(server, "/generate", lora_path=["org/two", None], return_logprob=True, **body)
    for name, reply in zip(["two", "one"], replies, strict=True):
        scores = reply["meta_info"]["input_token_logprobs"][1:]
        assert [score for score, *_ in scores] == wanted[name]
    response = server.post("/generate", json=body | {"lora_path": "two"})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "lora_path")


@pytest.mark.parametrize("prefix", ["/v1", ""])
def test_the_routes_load_replace_and_unload(server, wanted, root, prefix):
    load = f"{prefix}/load_lora_adapter"
    unload = f"{prefix}/unload_lora_adapter"
    reply = post(server, load, lora_name="new", lora_path="two")
    assert reply["success"] and list(reply["loaded_adapters"]) == ["org/two", "new"]
    assert served_scores(server, "new") == wanted["two"]

    for name, path, cause in [
        ("new", "one", "set load_inplace"),
        ("third", "one", "all are loaded"),
        ("third", "wide", "rank is 32"),
        ("third", str(root.parent), "not a folder under"),
        ("m", "one", "base model's name"),
        ("", "one", "printable"),
    ]:
        status, message = refusal(server, load, lora_name=name, lora_path=path)
        assert status == 400 and cause in message
    response = server.post(unload, json={"lora_name": "new"}, headers={"Authorization": ""})
    assert response.status_code == 401

    post(server, load, lora_name="new", lora_path="one", load_inplace=True)
    assert served_scores(server, "new") == wanted["one"]
    post(server, unload, lora_name="new")
    assert refusal(server, unload, lora_name="new")[0] == 404
    assert refusal(server, "/v1/completions", model="new", prompt="x")[0] == 404


def test_without_the_flag_there_are_no_routes_and_no_room(tiny_server, tiny_engine, root):
    for path in ("/v1/load_lora_adapter", "/unload_lora_adapter"):
        assert tiny_server.http.post(path, json={}).status_code == 404
    with pytest.raises(RequestError, match="Start it with max_loras"):
        tiny_engine.load_lora("one", root / "one")
    with pytest.raises(RequestError, match="None is loaded"):
        tiny_engine.generate("x", SamplingParams(lora="one"))


def test_a_programs_backend_chooses_one(engine):
    @rl.function
    def program(s):
        s += "the quick" + rl.select("animal", [" fox", " dog"])
        s += rl.gen("text", regex="[a-z]{12}", temperature=0)

    def result(backend, program=program):
        state = program.run(backend=backend)
        (score, *_), *_ = state.get_meta_info("animal")["input_token_logprobs"][0]
        digest = backend._run_on_loop(backend._model)  # which a batch's checkpoint is held to
        return state["text"], round(score, 2), digest

    with rl.Engine(engine) as backend:
        with backend.with_lora("org/two") as adapted:
            with_two = result(adapted)
            assert result(adapted, program.compile()) == with_two  # Its calls go as one chain.
        assert all(a != b for a, b in zip(with_two, result(backend), strict=True))
        with pytest.raises(rl.BackendError, match="no adapter 'three'"):
            result(backend.with_lora("three"))


def test_the_engine_loads_and_unloads(engine, wanted, root, tmp_path):
    assert engine_scores(engine, None) == wanted["one"]
    assert engine_scores(engine, "org/two") == wanted["two"]
    with pytest.raises(RequestError, match="no adapter ''"):
        engine_scores(engine, "")

    # A trainer writes over its folder, and loads it again.
    for name in ("one", "two"):
        engine.load_lora("policy", shutil.copytree(root / name, tmp_path, dirs_exist_ok=True))
        assert engine_scores(engine, "policy") == wanted[name]
    assert "policy" in engine._frontend.core._start.adapters  # A restarted core would load it.
    engine.unload_lora("policy")
    assert "policy" not in engine._frontend.core._start.adapters
    with pytest.raises(RequestError, match="no adapter 'policy'"):
        engine.unload_lora("policy")


def test_a_request_that_waits_for_new_weights_keeps_its_adapter(engine, wanted, root, tiny_model):
    core = engine._frontend.core
    engine.load_lora("policy", root / "two")
    leader = psutil.Process(core.process.child.pid)
    with ThreadPoolExecutor(2) as threads:
        leader.suspend()  # So none of these has ended when the next is sent.
        try:
            earlier = engine.stream(PROMPT, SamplingParams(max_tokens=20, ignore_eos=True))
            update = threads.submit(engine.update_weights, tiny_model)
            eventually(lambda: core._calls)
            params = SamplingParams(max_tokens=0, prompt_logprobs=0, lora="policy")
            held = engine.stream(PROMPT, params)
            unload = threads.submit(engine.unload_lora, "policy")
            eventually(lambda: len(core._calls) == 2)
        finally:
            leader.resume()
    (output,) = held
    assert [score.logprob for score in output.prompt_logprobs[1:]] == wanted["two"]
    assert list(earlier)[-1].weight_version != output.weight_version == update.result()
    unload.result()


def test_an_interrupted_load_is_still_recorded(engine, wanted, root):
    with (
        mock.patch.object(Future, "result", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        engine.load_lora("policy", root / "two")
    engine.flush_cache()  # The core answers in order.
    assert engine_scores(engine, "policy") == wanted["two"]
    engine.unload_lora("policy")


def test_replicas_are_given_whole_paths(root, monkeypatch):
    launch = pytest.importorskip("radixlm_srt.replicas.launch")
    monkeypatch.chdir(root)
    config = EngineConfig(model="m", lora={"near": "one", "far": "org/name"})
    config, _ = launch._with_whole_paths(config, ServerConfig())
    assert config.lora == {"near": str(root / "one"), "far": "org/name"}


def test_a_batch_file_names_adapters_and_resumes(engine, root, wanted, tmp_path, monkeypatch):
    monkeypatch.setattr("radixlm_srt.commands.batch.Frontend", lambda config: engine._frontend)
    monkeypatch.setattr(engine._frontend, "close", lambda: None)
    body = {"model": "org/two", "prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 0}
    line = {"custom_id": "0", "method": "POST", "url": "/v1/completions", "body": body}
    source = tmp_path / "in.jsonl"
    source.write_text(json.dumps(line))
    target = tmp_path / "out.jsonl"
    command = ["batch", "m", str(source), "-o", str(target), "--lora", "org/two=x", "--quiet"]
    assert cli.main(command) == 0
    written = target.read_text()
    (choice,) = json.loads(written)["response"]["body"]["choices"]
    assert choice["logprobs"]["token_logprobs"][1:] == wanted["two"]
    assert cli.main(command) == 0
    assert target.read_text() == written


def test_the_bench_makes_up_adapters_and_spreads_requests_over_them(tiny_model):
    with with_random_adapters(EngineConfig(model=str(tiny_model)), 3) as config:
        adapters, room = read_model_files(config).adapters
    assert (room.seats, room.rank, len(room.matrices)) == (3, 16, 14)
    assert len({adapter.digest for adapter in adapters.values()}) == 3
    requests = [offline.Request([first, 7], 1) for first in range(9)]
    assert {offline._params(each, list(adapters)).lora for each in requests} == set(adapters)


def test_the_terminal_chat_is_with_the_adapter(monkeypatch):
    chat = mock.Mock()
    monkeypatch.setattr("radixlm_srt.commands.chat.chat", chat)
    monkeypatch.setattr(cli, "Engine", mock.MagicMock())
    assert cli.main(["chat", "m", "--lora", "a=x"]) == 0
    assert cli.Engine.call_args.kwargs["lora"] == {"a": "x"}
    assert chat.call_args.args[1].lora == "a"
    with pytest.raises(SystemExit, match="2"):
        cli.main(["chat", "m", "--lora", "a=x", "--lora", "b=y"])


@pytest.mark.parametrize("flags", [["x"], ["=x"], ["a="], ["a=x", "--lora", "a=y"]])
def test_a_wrong_flag(flags):
    with pytest.raises(SystemExit, match="2"):
        make_parser().parse_args(["serve", "m", "--lora", *flags])
