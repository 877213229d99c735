"""Request ids, the log, aborts, health, metrics, TLS and several names, on one server."""

import datetime
import ipaddress
import json
import re
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from fastapi import FastAPI
from fastapi.testclient import TestClient
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

import radixlm as rl
from radixlm_srt import StartupError
from radixlm_srt.commands import serve
from radixlm_srt.commands.serve_draining import DrainingServer
from radixlm_srt.server.config import ServerConfig
from radixlm_srt.server.guards import add_guards
from radixlm_srt.server.metrics import response_counter
from serving import KEY, eventually, serving

SECRET = "swordfish"
ENDLESS = {"max_tokens": 8000, "ignore_eos": True}
DANGLING = {"properties": {f"a {SECRET}": {"$ref": f"#/{SECRET}"}}}
MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A file with a certificate for 127.0.0.1, and its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    now = datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    signed = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path = tmp_path_factory.mktemp("tls") / "both.pem"
    path.write_bytes(signed.public_bytes(pem) + private)
    return path


@pytest.fixture(scope="module")
def server(tiny_model, certificate):
    config = certificate.with_name("flags.yaml")
    config.write_text(f"kv_tokens: 8192\naccess-log: true\nssl-certfile: {certificate}\n")
    with serving(tiny_model, "--served-model-name", "other", "--config", config) as server:
        trust = ssl.create_default_context(cafile=certificate)
        options = {"headers": server.http.headers, "timeout": 120, "verify": trust}
        with httpx.Client(base_url=server.url, **options) as server.http:
            yield server


def test_it_serves_https_under_several_names(server):
    assert server.url.startswith("https://")
    assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == ["m", "other"]
    assert server.post("/v1/completions", model="other", prompt="a", max_tokens=1)["model"] == "m"
    assert server.http.get("/v1/models/other").json()["id"] == "other"
    assert "is 'm' or 'other'" in server.http.get("/v1/models/third").text


def test_a_bad_certificate_is_refused_before_the_model_loads(tmp_path):
    with pytest.raises(StartupError, match="must be PEM files"):
        ServerConfig(ssl_certfile=tmp_path / "none.pem").check_certificate()
    with pytest.raises(StartupError, match="needs --ssl-certfile"):
        ServerConfig(ssl_keyfile=tmp_path / "none.pem").check_certificate()


def test_an_id_is_taken_or_made_and_the_access_log_has_it(server):
    def id_for(given):
        headers = {"X-Request-Id": given} if given else {}
        return server.http.get("/v1/models", headers=headers).headers["x-request-id"]

    assert id_for("order-17") == "order-17"
    made = {id_for(given) for given in (None, None, "two words", "x" * 129)}
    assert len(made) == 4
    assert all(re.fullmatch("[0-9a-f]{32}", each) for each in made)
    eventually(lambda: re.search(r"127.0.0.1 GET /v1/models 200 \S+ s id=order-17\n", server.log()))


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/completions", {"prompt": SECRET, "top_p": 7}, "400 .*top_p"),
        ("/v1/completions", {"prompt": "a", "model": f"it's {SECRET}"}, "404 .*does not exist"),
        ("/v1/completions", {"prompt": "a", "model": SECRET}, "404 .*does not exist"),
        ("/v1/completions", {"prompt": "a", "model": f"{SECRET} " * 30}, "404 .*The model"),
        ("/v1/completions", {"prompt": "a", "top_p": SECRET}, "Expected float . null, got str"),
        ("/v1/completions", {"prompt": "a", "grammar": f"root ::= \"'{SECRET}' \" ("}, "GBNF"),
        ("/v1/completions", {"prompt": "a", "regex": f"({SECRET}"}, "400 .*regex"),
        ("/v1/completions", {"prompt": "a", "stop_regex": f"({SECRET}"}, "400 .*stop_regex"),
        ("/v1/completions", {"prompt": "a", "json_schema": DANGLING}, "400 .*schema"),
        ("/v1/completions", {"prompt": SECRET * 9000}, "400 .*8192"),
        ("/v1/chat/completions", {"messages": [SECRET]}, "400 .*messages"),
        ("/v1/messages", {"messages": [{"role": SECRET}], "max_tokens": 1}, "400 .*role"),
        ("/no%0Awhere", {}, r"404 POST /no\?where"),
    ],
)
def test_a_failure_is_logged_with_its_cause_and_id_and_no_text(server, path, body, cause):
    request_id = server.http.post(path, json=body).headers["x-request-id"]
    line = eventually(lambda: re.search(f"WARNING .*id={request_id}:.*", server.log()))[0]
    assert re.search(cause, line)
    assert SECRET not in server.log()


def test_a_wrong_key_is_logged_without_the_key(server):
    reply = server.http.get("/v1/models", headers={"Authorization": f"Bearer {SECRET}"})
    eventually(lambda: f"401 GET /v1/models id={reply.headers['x-request-id']}" in server.log())
    assert SECRET not in server.log()


def test_an_error_that_nothing_expected_is_logged_and_counted(caplog):
    app = FastAPI()
    app.get("/broken")(lambda: 1 / 0)
    registry = CollectorRegistry()
    add_guards(app, ServerConfig(), response_counter(registry))
    reply = TestClient(app, raise_server_exceptions=False).get("/broken")
    assert f"500 GET /broken id={reply.headers['x-request-id']}: ZeroDivision" in caplog.text
    assert registry.get_sample_value("radixlm_responses_total", {"status": "500"}) == 1


def test_a_port_that_is_taken_while_the_model_loads_is_named(monkeypatch):
    monkeypatch.setattr("gc.freeze", lambda: None)
    server = DrainingServer(FastAPI(), work=None, config=ServerConfig())
    with (
        serve._bind("127.0.0.1", 0) as ours,
        socket.create_server(ours.getsockname()),
        pytest.raises(StartupError, match="Cannot listen on"),
    ):
        server.listen(ours)


def abort_once_running(server, **body):
    eventually(lambda: server.post("/abort_request", **body)["aborted"])


@pytest.mark.parametrize(
    ("path", "body", "ending"),
    [
        ("/v1/completions", {"prompt": "a", **ENDLESS}, '"finish_reason":"abort"'),
        ("/v1/chat/completions", {"messages": MESSAGES, **ENDLESS}, '"finish_reason":"abort"'),
        ("/v1/responses", {"input": "a", "temperature": 0}, '"status":"cancelled"'),
        ("/v1/messages", {"messages": MESSAGES, "max_tokens": 8000, "temperature": 0}, "/abort_"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_an_aborted_request_never_passes_for_a_whole_one(server, path, body, ending, stream):
    headers = {"X-Request-Id": "victim"}
    with ThreadPoolExecutor() as threads:
        body = body | {"stream": stream}
        reply = threads.submit(server.http.post, path, json=body, headers=headers)
        abort_once_running(server, rid="victim")
        assert ending in reply.result().text


def test_one_prompt_of_a_batch_is_aborted_by_its_rid_and_then_all(server):
    sampling = {"max_new_tokens": 4000, "ignore_eos": True}
    body = {"text": ["a", "b"], "rid": ["first", "second"], "sampling_params": sampling}
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(server.post, "/generate", **body)
        eventually(lambda: server.stats()["running"] == 2)
        assert server.post("/abort_request", rid="unknown") == {"aborted": 0}
        assert server.post("/abort_request", rid="first") == {"aborted": 1}
        eventually(lambda: server.stats()["running"] == 1)
        assert server.http.get("/health_generate").status_code == 200
        assert server.post("/abort_request", abort_all=True) == {"aborted": 1}
        first, second = (result["meta_info"] for result in reply.result())
    assert first["finish_reason"]["type"] == second["finish_reason"]["type"] == "abort"
    assert server.http.post("/abort_request", json={}).status_code == 400


@pytest.mark.parametrize("as_chain", [False, True])
def test_an_aborted_program_gets_an_error(server, certificate, as_chain):
    @rl.function
    def program(s):
        s += "a" + rl.gen("x", **ENDLESS) + "b" + rl.gen("y")

    if as_chain:
        program = program.compile()
    with rl.RuntimeEndpoint(server.url, KEY, verify=certificate) as backend:
        state = program.run(backend=backend, stream=True)
        abort_once_running(server, abort_all=True)
        assert "/abort_request" in str(state.error())


def samples(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        (sample.name.removeprefix("radixlm_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_count_each_request_once_and_no_health_check(server):
    eventually(lambda: not server.stats()["running"])
    before = samples(server)
    assert server.http.get("/health_generate").status_code == 200
    server.post("/v1/completions", prompt=[5, 6, 7], max_tokens=4, ignore_eos=True, n=2)
    gained = {key: value - before.get(key, 0) for key, value in samples(server).items()}

    assert gained["output_tokens_total",] == 9
    assert gained["requests_finished_total", "length"] == 2
    assert gained["request_prompt_tokens_sum",] == 6
    assert gained["request_output_tokens_sum",] == 8
    assert gained["request_latency_seconds_count",] == 2
    assert gained["request_queue_time_seconds_count",] >= 2
    assert gained["request_latency_seconds_sum",] > gained["time_to_first_token_seconds_sum",]


def test_the_dashboard_asks_only_for_metrics_that_there_are(server):
    dashboard = json.loads((Path(__file__).parents[3] / "docs/grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    names = {name for query in queries for name in re.findall(r"radixlm_(\w+)", query)}
    assert len(names) > 15
    assert names <= {name for name, *_ in samples(server)}
