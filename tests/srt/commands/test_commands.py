"""radixlm batch, chat and bench."""

import json
import random
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from families import make_kind
from radixlm_srt import RequestError, SamplingParams
from radixlm_srt.commands import batch
from radixlm_srt.commands.batch_input import read_lines
from radixlm_srt.commands.batch_output import keep_finished
from radixlm_srt.commands.bench import workloads
from radixlm_srt.commands.bench.floor import Floor, Sizes
from radixlm_srt.commands.bench.trace import Idle, decode_idle
from radixlm_srt.commands.cli import main
from radixlm_srt.common.config import EngineConfig
from radixlm_srt.models.read import read_spec
from serving import COMMAND, KEY, eventually, serving
from tiny import edit_json, make_model

SMALL = ["--device", "cpu", "--kv-tokens", "2048"]
PROMPT = "é fox\u2028"
GREEDY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def line(custom_id, url="/v1/completions", **fields):
    body = {"prompt": PROMPT} | GREEDY | fields
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False)


def records(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


def results(path):
    return [record for record in records(path) if not record["error"]]


def failed_lines(path):
    return sorted(record["error"]["line"] for record in records(path) if record["error"])


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"


def test_a_bad_line_gets_an_error_and_the_rest_go_on(
    tiny_model, tiny_engine, source, target, capfd
):
    messages = [{"role": "user", "content": "a"}]
    chat = line("chat", "/v1/chat/completions", prompt=None, messages=messages)
    bad = [
        "{oops",
        "[]",
        line("a"),
        line("url", "/v1/embeddings"),
        line("hot", temperature=-1),
        line("s", stream=True),
        line(5),
    ]
    source.write_bytes("\n".join([line("a"), "", *bad, chat]).encode() + b'\n{"custom_id": "\xff"}')

    assert main(["batch", str(tiny_model), str(source), "-o", str(target), *SMALL]) == 1
    assert "2 results, 8 errors" in capfd.readouterr().err
    assert failed_lines(target) == [3, 4, 5, 6, 7, 8, 9, 11]
    bodies = {record["custom_id"]: record["response"]["body"] for record in results(target)}
    wanted = tiny_engine.generate(PROMPT, SamplingParams(**GREEDY))
    assert bodies["a"]["choices"][0]["text"] == wanted.text
    assert bodies["chat"]["object"] == "chat.completion"


def test_responses_and_messages_run_and_resume(tiny_model, tiny_engine, source, target, capfd):
    messages = [{"role": "user", "content": "the fox"}]
    bodies = [
        ("/v1/responses", {"input": messages, "max_output_tokens": 16}),
        ("/v1/messages", {"messages": messages, "max_tokens": 16}),
        ("/v1/messages", {"messages": [], "max_tokens": 16}),
    ]
    lines = [
        json.dumps({"custom_id": str(number), "url": url, "body": body | {"temperature": 0}})
        for number, (url, body) in enumerate(bodies)
    ]
    source.write_text("\n".join(lines))
    arguments = ["batch", str(tiny_model), str(source), "-o", str(target), *SMALL]
    assert main(arguments) == 1
    assert failed_lines(target) == [3]

    source.write_text("\n".join(lines[:2]))
    assert main(arguments) == 0
    assert "2 results (2 from an earlier run), 0 errors" in capfd.readouterr().err
    replies = {record["custom_id"]: record["response"]["body"] for record in results(target)}
    wanted = tiny_engine.chat(messages, SamplingParams(max_tokens=16, temperature=0)).content
    assert replies["0"]["output"][0]["content"][0]["text"] == wanted
    assert replies["1"]["content"][0]["text"] == wanted


def test_an_interrupted_batch_resumes(tiny_model, tiny_engine, source, target, monkeypatch):
    lines = "\n".join(line(str(number), max_tokens=30) for number in range(30))
    source.write_text(lines)
    arguments = ["batch", str(tiny_model), str(source), "-o", str(target)]
    arguments += ["--max-running", "1", *SMALL]

    def stop_after_a_row(how):
        size = target.stat().st_size
        with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as process:
            eventually(lambda: target.stat().st_size > size)
            process.send_signal(how)
            _, errors = process.communicate()
        assert not re.search("Traceback|Warning|Exception", errors)
        return process.returncode

    target.touch()
    assert stop_after_a_row(signal.SIGINT) == 130
    assert stop_after_a_row(signal.SIGTERM) == 143
    assert 1 < len(records(target)) < 30

    monkeypatch.setattr(batch, "Frontend", lambda config: tiny_engine._frontend)
    written = target.read_bytes()
    target.write_bytes(written + written[:50])  # As if it had been killed inside a record.
    source.write_text(line("0", max_tokens=1) + "\n" + lines)  # It takes a finished line's id.
    assert main(arguments) == 1
    assert failed_lines(target) == [1]
    assert target.read_bytes().startswith(written)
    assert sorted(int(record["custom_id"]) for record in results(target)) == list(range(30))

    source.write_text(lines)
    assert main(arguments) == 0
    assert len(records(target)) == 30


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \r\n\r\n"])
def test_other_spellings_of_a_file_read_like_the_clean_one(tmp_path, encoding, newline):
    texts = [line("a"), line("b")]
    (tmp_path / "clean").write_bytes("\n".join(texts).encode())
    (tmp_path / "other").write_bytes((newline.join(texts) + newline).encode(encoding))
    clean = read_lines(tmp_path / "clean")
    other = read_lines(tmp_path / "other")
    assert [(each.id, each.data) for each in other] == [(each.id, each.data) for each in clean]
    assert [each.data.decode() for each in other] == texts


def test_stored_output_resumes_and_a_foreign_file_is_left_alone(source, target):
    source.write_text('{"custom_id": "a"}')
    # Users keep files with such ids: this one must match in every release.
    stored = '{"id":"batch_req_b0069d4876d91c4ba08c53453b6e6469",'
    stored += '"custom_id":"a","response":{"body":{"model":"m"}},"error":null}\n'
    failed = '{"id":"batch_req_00000000000000000000000000000000",'
    failed += '"custom_id":"b","response":null,"error":{"line":2}}\n'
    target.write_text(stored + failed)
    assert len(keep_finished(target, read_lines(source), "m").finished_ids) == 1
    assert target.read_text() == stored

    foreign = [
        (stored, "other"),
        (stored.replace("req_", "req_0"), "m"),
        (stored.replace("req_", "req_v3_"), "m"),
        ("my notes", "m"),
        ("[1]\n", "m"),
    ]
    for text, model in foreign:
        target.write_text(text)
        with pytest.raises(RequestError, match="cannot resume"):
            keep_finished(target, read_lines(source), model)
        assert target.read_text() == text


@pytest.mark.parametrize("second_starts", ["before", "after"])
def test_of_two_runs_that_resume_together_one_is_refused_and_changes_nothing(
    source, target, monkeypatch, second_starts
):
    """Resuming replaces the file, which leaves the first run's lock on the old one."""
    source.write_text("")
    target.write_text("\n")
    left_by_second = []

    def run():
        batch.run_batch(EngineConfig(model="m", quiet=True), source, target, model_name=None)

    def second_run():
        with pytest.raises(RequestError, match="Another run"):
            run()
        left_by_second.append(target.read_text())

    def second_run_then_resume(*given):
        second_run()
        return keep_finished(*given)

    def second_run_then_exit(config):
        second_run()
        sys.exit()

    if second_starts == "before":
        monkeypatch.setattr(batch, "keep_finished", second_run_then_resume)
    else:
        source.write_text(line("a"))
        monkeypatch.setattr(batch, "Frontend", second_run_then_exit)
    with suppress(SystemExit):
        run()
    assert left_by_second == ["\n" if second_starts == "before" else ""]


@pytest.mark.parametrize(
    "wrong",
    [
        "serve --memory-fraction 5",
        "serve --port 99999",
        "serve --max-queue 0",
        "chat --temperature -1",
        "chat --speculate -1",
        "batch in -o out --lease-seconds -1",
        "bench --device foo",
    ],
)
def test_a_wrong_flag_exits_with_2_before_the_model_is_read(wrong, capsys):
    command, *flags = wrong.split()
    with pytest.raises(SystemExit, match="2"):
        main([command, "./absent", *flags])
    name = flags[-2].removeprefix("--")
    message = capsys.readouterr().err.splitlines()[-1]
    assert name in message.replace("_", "-")


def test_chat_keeps_the_conversation(tiny_model, tiny_engine):
    flags = ["--temperature", "0", "--max-tokens", "5", *SMALL]
    command = [*COMMAND, "chat", str(tiny_model), *flags]
    typed = b"fox\ndog\n/clear\nfox\n"
    result = subprocess.run(command, input=typed, capture_output=True, check=True)

    params = SamplingParams(temperature=0, max_tokens=5)
    messages = [{"role": "user", "content": "fox"}]
    first = tiny_engine.chat(messages, params).text
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "dog"}]
    second = tiny_engine.chat(messages, params).text
    assert result.stdout.decode() == f"{first}\n{second}\n{first}\n"


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """A model with all the ids that a server is sent, which go up to 32,000."""
    return make_model(tmp_path_factory.mktemp("wide"), vocab_size=32_000, num_hidden_layers=1)


def test_bench_prints_a_line_for_each_workload(tiny_model, capsys):
    flags = ["--random-weights", "--workloads", "single", "long"]
    assert main(["bench", str(tiny_model), *SMALL, *flags]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"^single +[\d.]+ +[\d,]+ +[\d,]+ +0\.0% +[\d.]+ +\d+%$", printed, re.M)
    assert re.search(r"^long +skipped: .*2048 tokens", printed, re.M)


def test_bench_times_and_traces_prompts_of_a_given_size_on_random_4_bit_weights(tmp_path, capsys):
    folder = make_model(tmp_path, hidden_size=64, intermediate_size=96)
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    edit_json(folder / "config.json", quantization_config=gptq)
    trace = tmp_path / "trace.json"
    flags = ["--random-weights", "--requests", "2", "--prompt-tokens", "30", "--output-tokens", "5"]
    assert main(["bench", str(folder), *SMALL, *flags, "--profile", str(trace)]) == 0
    assert re.search(r"^random ", capsys.readouterr().out, re.M)
    assert json.loads(trace.read_text())["traceEvents"]


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma4_experts"])
def test_bench_counts_experts_which_random_weights_spread_as_chance_would(tmp_path, capsys, kind):
    count = {"num_local_experts" if kind == "gpt_oss" else "num_experts": 32}
    make_kind(tmp_path, kind)
    deep = {"num_hidden_layers": 16, "layer_types": None, "drop": ["per_layer_config"]}
    edit_json(tmp_path / "config.json", **count, **deep)
    flags = ["--random-weights", "--requests", "12", "--prompt-tokens", "2", "--output-tokens", "6"]
    assert main(["bench", str(tmp_path), *SMALL, *flags]) == 0
    heading, line = capsys.readouterr().out.splitlines()[-2:]
    assert heading.endswith("experts a step  by chance")
    touched, by_chance = map(float, line.split()[-2:])
    assert by_chance > 10
    assert touched == pytest.approx(by_chance, rel=0.1)


def test_bench_loads_a_server(wide_model, capsys):
    with serving(wide_model, "--kv-tokens", 2048) as server:
        sizes = ["--requests", "9", "--prompt-tokens", "7", "--output-tokens", "5"]
        bench = ["bench", "m", "--url", server.url, *sizes]

        assert main([*bench, "--api-key", KEY, "--rate", "200", "--concurrency", "2"]) == 0
        assert server.stats()["output_tokens"] == 9 * 5 + 4  # with the warm-up's
        printed = capsys.readouterr().out
        assert re.search(r"9 of 9 requests.*p99\n +first token( +[\d.]+){3}", printed, re.S)

        assert main([*bench, "--api-key", KEY]) == 0
        assert " 0.0% cache hits" in capsys.readouterr().out

        assert main(bench) == 1
        assert "HTTP 401" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("shape", "name", "seconds"),
    [
        ("llama-8b", "single", [2.48]),
        ("llama-8b", "long", [6.50, 3.68]),
        ("llama-8b", "shared", [1.45]),
        ("llama-8b", "nucleus", [2.52]),
        ("qwen3-30b-a3b", "single", [1.00]),
        ("qwen3-30b-a3b", "mixed", [24.36]),
        ("gpt-oss-20b", "mixed", [6.37]),
        ("gpt-oss-20b", "shared", [0.98]),
        ("gemma-4-26b-a4b", "single", [1.27]),
        ("gemma-4-26b-a4b", "docs", [5.37]),
        ("qwen3.5-9b", "single", [2.63]),
        ("qwen3.5-9b", "docs", [3.88]),
        ("qwen2.5-32b-int4", "summary", [3.99]),
        ("llama-8b+fp8", "single", [1.33]),
        ("llama-8b+fp8", "long", [3.67, 3.23]),
    ],
)
def test_the_floor_on_an_h100(request, shape, name, seconds):
    folder, _, fp8 = shape.partition("+")
    model = read_spec(request.config.rootpath / "bench/models" / folder)
    sizes = Sizes(
        layer_weight=model.bytes_per_weight(2, quantize=fp8),
        expert_weight=model.bytes_per_expert_weight(2, quantize=fp8),
        head_weight=2,
        kv=2,
        has_fp8_inputs=bool(fp8),
    )
    floor = Floor(model, sizes, flops=790e12, bytes_per_s=3.105e12)
    floors = []

    def generate(requests):
        outputs = [[0] * each.max_tokens for each in requests]
        floors.append(floor.seconds(requests, outputs))
        return outputs

    workloads.WORKLOADS[name](generate, random.Random(f"{name}-0"))
    assert floors == pytest.approx(seconds, abs=0.01)


def test_idle_time_counts_gaps_in_and_between_graphs_but_not_prefill(tmp_path):
    def kernels(launch, starts):
        common = {"cat": "kernel", "dur": 10, "args": {"correlation": launch}}
        return [common | {"ts": start} for start in starts]

    events = [{"name": "cudaGraphLaunch", "args": {"correlation": launch}} for launch in (1, 2, 4)]
    events += kernels(1, starts=[0, 8, 20])
    events += kernels(2, starts=[40, 50, 60])
    events += kernels(3, starts=[100, 200, 300])  # a prefill, which is no graph
    events += kernels(4, starts=[900])
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    assert decode_idle(tmp_path / "trace.json") == Idle(steps=1, step_ms=0.04, share=12 / 40)
