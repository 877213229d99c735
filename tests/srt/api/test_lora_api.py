"""Every way to choose, load and unload an adapter, on one server and one engine."""

import json
import shutil

import pytest

import radixlm as rl
from lora import adapted_reference, make_adapter
from radixlm_srt import Engine, RequestError, SamplingParams
from radixlm_srt.commands import cli
from radixlm_srt.commands.bench import offline
from radixlm_srt.commands.bench.adapters import with_random_adapters
from radixlm_srt.commands.flags import make_parser
from radixlm_srt.common.config import EngineConfig
from radixlm_srt.frontend.model_files import read_model_files
from serving import KEY, eventually, serving, workers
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
    models[None] = adapted_reference(tiny_model, None)
    return {
        name: pytest.approx(reference_logprobs(model, PROMPT).tolist(), abs=1e-3)
        for name, model in models.items()
    }


@pytest.fixture(scope="module")
def server(tiny_model, root):
    flags = ["--lora", f"org/one={root / 'one'}", "--max-loras", 2, "--weights-dir", root]
    with serving(tiny_model, "--kv-tokens", 2048, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def engine(root):
    """Its model is an adapter's folder, and it has two ranks."""
    options = {"device": "cpu", "kv_tokens": 2048, "tp": 2, "quiet": True}
    with Engine(root / "one", lora={"two": root / "two"}, **options) as engine:
        yield engine


def served_scores(server, model):
    body = {"prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 0}
    reply = server.post("/v1/completions", model=model, **body)
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:]


def engine_scores(engine, name):
    output = engine.generate(PROMPT, SamplingParams(max_tokens=0, prompt_logprobs=0, lora=name))
    return [score.logprob for score in output.prompt_logprobs[1:]]


def refusal(server, path, **body):
    response = server.http.post(path, json=body)
    return response.status_code, response.json()["error"]["message"]


def test_model_chooses_an_adapter(server, wanted, root):
    assert served_scores(server, "org/one") == wanted["one"]
    assert served_scores(server, "m:org/one") == wanted["one"]
    assert served_scores(server, "m") == wanted[None]
    assert refusal(server, "/v1/completions", model="two", prompt="x")[0] == 404
    assert refusal(server, "/v1/completions", lora="org/one", prompt="x")[0] == 400

    base, adapter = server.client.models.list().data
    assert (base.id, adapter.id, adapter.parent) == ("m", "org/one", "m")
    assert adapter.root == str(root / "one")
    assert server.http.get("/v1/models/org/one").json()["id"] == "org/one"


def test_every_chat_api_uses_and_names_it(server):
    def replies(model):
        common = {"model": model, "temperature": 0, "regex": "[a-z]{12}"}
        chat = server.post("/v1/chat/completions", messages=HELLO, max_tokens=20, **common)
        message = server.post("/v1/messages", messages=HELLO, max_tokens=20, **common)
        response = server.post("/v1/responses", input=HELLO, max_output_tokens=20, **common)
        assert {chat["model"], message["model"], response["model"]} == {model}
        return {
            chat["choices"][0]["message"]["content"],
            message["content"][0]["text"],
            response["output"][0]["content"][0]["text"],
        }

    (adapted,) = replies("org/one")
    (plain,) = replies("m")
    assert adapted != plain


def test_generate_takes_one_for_each_prompt(server, wanted):
    body = {"input_ids": [PROMPT] * 2, "sampling_params": {"max_new_tokens": 0}}
    replies = server.post("/generate", lora_path=["org/one", None], return_logprob=True, **body)
    for name, reply in zip(["one", None], replies, strict=True):
        scores = reply["meta_info"]["input_token_logprobs"][1:]
        assert [score for score, *_ in scores] == wanted[name]
    response = server.http.post("/generate", json=body | {"lora_path": "two"})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "lora_path")


@pytest.mark.parametrize("prefix", ["/v1", ""])
def test_the_routes_load_replace_and_unload(server, wanted, root, prefix):
    load = f"{prefix}/load_lora_adapter"
    unload = f"{prefix}/unload_lora_adapter"
    reply = server.post(load, lora_name="new", lora_path="two")
    assert reply["success"] and list(reply["loaded_adapters"]) == ["org/one", "new"]
    assert served_scores(server, "new") == wanted["two"]

    for name, path, cause in [
        ("new", "one", "loaded already"),
        ("third", "one", "all are loaded"),
        ("third", "wide", "rank is 32"),
        ("third", str(root.parent), "not a folder under"),
        ("m", "one", "base model's name"),
        ("", "one", "printable"),
    ]:
        status, message = refusal(server, load, lora_name=name, lora_path=path)
        assert status == 400 and cause in message
    response = server.http.post(unload, json={"lora_name": "new"}, headers={"Authorization": ""})
    assert response.status_code == 401

    server.post(load, lora_name="new", lora_path="one", load_inplace=True)
    assert served_scores(server, "new") == wanted["one"]
    server.post(unload, lora_name="new")
    assert refusal(server, unload, lora_name="new")[0] == 404
    assert refusal(server, "/v1/completions", model="new", prompt="x")[0] == 404


def test_without_the_flag_there_are_no_routes_and_no_room(tiny_server, tiny_engine, root):
    for path in ("/v1/load_lora_adapter", "/unload_lora_adapter"):
        assert tiny_server.http.post(path, json={}).status_code == 404
    with pytest.raises(RequestError, match="Start it with max_loras"):
        tiny_engine.load_lora("one", root / "one")
    with pytest.raises(RequestError, match="None is loaded"):
        tiny_engine.generate("x", SamplingParams(lora="one"))


def test_a_programs_backend_chooses_one(server, engine):
    @rl.function
    def program(s):
        s += "the quick" + rl.gen("text", regex="[a-z]{12}", temperature=0)
        s += rl.select("animal", [" fox", " dog"])

    def result(backend):
        state = program.run(backend=backend)
        scores = state.get_meta_info("animal")["input_token_logprobs"]
        return state["text"], pytest.approx([each[0][0] for each in scores], abs=1e-3)

    def model(backend):
        return backend._run_on_loop(backend._model)

    with rl.RuntimeEndpoint(server.url, api_key=KEY) as remote, rl.Engine(engine) as local:
        with remote.with_lora("org/one") as adapted:
            text, scores = result(adapted)
            assert model(adapted) != model(remote)  # A checkpoint of one does not resume the other.
        local_text, local_scores = result(local)
        assert (local_text, local_scores.expected) == (text, scores)
        assert result(remote)[0] != text
        assert result(local.with_lora("two"))[0] != text
        with pytest.raises(rl.BackendError, match="no adapter 'three'"):
            result(local.with_lora("three"))


def test_a_new_core_gets_the_adapters_of_the_last(server, wanted):
    server.post("/load_lora_adapter", lora_name="late", lora_path="two")
    (core,) = workers(server.process.pid)
    core.kill()
    eventually(lambda: server.http.get("/health").status_code != 200)
    eventually(lambda: server.http.get("/health").status_code == 200, seconds=200)
    assert served_scores(server, "late") == wanted["two"]
    server.post("/unload_lora_adapter", lora_name="late")


def test_the_engine_on_two_ranks(engine, wanted, root, tmp_path):
    assert engine_scores(engine, None) == wanted["one"]
    assert engine_scores(engine, "two") == wanted["two"]
    with pytest.raises(RequestError, match="no adapter ''"):
        engine_scores(engine, "")

    # A trainer writes over its folder, and loads it again.
    for name in ("one", "two"):
        engine.load_lora("two", shutil.copytree(root / name, tmp_path, dirs_exist_ok=True))
        assert engine_scores(engine, "two") == wanted[name]
    engine.unload_lora("two")
    with pytest.raises(RequestError, match="no adapter 'two'"):
        engine.unload_lora("two")
    engine.load_lora("two", root / "two")


def test_a_batch_file_names_adapters_and_resumes(engine, root, wanted, tmp_path, monkeypatch):
    monkeypatch.setattr("radixlm_srt.commands.batch.Frontend", lambda config: engine._frontend)
    monkeypatch.setattr(engine._frontend, "close", lambda: None)
    body = {"model": "two", "prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 0}
    line = {"custom_id": "0", "method": "POST", "url": "/v1/completions", "body": body}
    source = tmp_path / "in.jsonl"
    source.write_text(json.dumps(line))
    target = tmp_path / "out.jsonl"
    command = ["batch", "m", str(source), "-o", str(target), "--lora", "two=x", "--quiet"]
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


@pytest.mark.parametrize("flags", [["x"], ["=x"], ["a="], ["a=x", "--lora", "a=y"]])
def test_a_wrong_flag(flags):
    with pytest.raises(SystemExit, match="2"):
        make_parser().parse_args(["serve", "m", "--lora", *flags])
