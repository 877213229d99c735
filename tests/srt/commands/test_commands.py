"""radixlm batch, chat and bench."""

import json
import random
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from radixlm_srt import RequestError, SamplingParams
from radixlm_srt.checkpoint.config import read_model_config
from radixlm_srt.commands import batch
from radixlm_srt.commands.batch_files import keep_finished, read_lines
from radixlm_srt.commands.bench import workloads
from radixlm_srt.commands.bench.floor import Floor, Sizes
from radixlm_srt.commands.bench.trace import decode_idle
from radixlm_srt.commands.cli import main
from radixlm_srt.common.config import EngineConfig
from serving import COMMAND, KEY, eventually, serving
from tiny import edit_json, make_model

SMALL = ["--device", "cpu", "--kv-tokens", "2048"]


def line(custom_id, url="/v1/completions", **body):
    body = {"prompt": "é fox\u2028", "max_tokens": 4, "temperature": 0, "ignore_eos": True} | body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def rows(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


def test_a_bad_line_gets_an_error_row_and_the_rest_go_on(tiny_model, tiny_engine, tmp_path, capfd):
    chat = line("chat", "/v1/chat/completions", prompt=None, messages=[{"role": "user", "content": "a"}])
    bad = [
        "{oops",
        "[]",
        line("a"),
        line("url", "/v1/embeddings"),
        line("hot", temperature=-1),
        line("s", stream=True),
        line(5),
    ]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes("\n".join([line("a"), "", *bad, chat]).encode() + b'\n{"custom_id": "\xff"}')
    assert main(["batch", str(tiny_model), str(source), "-o", str(target), *SMALL]) == 1
    assert "2 results, 8 errors" in capfd.readouterr().err
    assert sorted(row["error"]["line"] for row in rows(target) if row["error"]) == [3, 4, 5, 6, 7, 8, 9, 11]
    bodies = {row["custom_id"]: row["response"]["body"] for row in rows(target) if not row["error"]}
    wanted = tiny_engine.generate("é fox\u2028", SamplingParams(max_tokens=4, temperature=0, ignore_eos=True))
    assert (bodies["a"]["choices"][0]["text"], bodies["chat"]["object"]) == (wanted.text, "chat.completion")


def test_an_interrupted_batch_resumes(tiny_model, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(line(str(i), max_tokens=30) for i in range(30)))
    command = [*COMMAND, "batch", str(tiny_model), str(source), "-o", str(target), "--max-running", "1", *SMALL]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        eventually(lambda: target.exists() and target.stat().st_size)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    written = target.read_bytes()
    assert process.returncode == 130 and 0 < len(rows(target)) < 30
    target.write_bytes(written + written[:50])  # As if it had been killed in the middle of a row.
    source.write_text(line("0", max_tokens=1) + "\n" + source.read_text())  # It takes a finished line's id.
    assert subprocess.run(command, capture_output=True).returncode == 1
    assert [row["error"]["line"] for row in rows(target) if row["error"]] == [1]
    assert target.read_bytes().startswith(written)
    assert sorted(int(row["custom_id"]) for row in rows(target) if not row["error"]) == list(range(30))
    source.write_text(source.read_text().partition("\n")[2])
    assert main(command[len(COMMAND) :]) == 0
    assert len(rows(target)) == 30


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \r\n\r\n"])
def test_other_spellings_of_a_file_read_like_the_clean_one(tmp_path, encoding, newline):
    clean, other, texts = tmp_path / "clean", tmp_path / "other", [line("a"), line("b")]
    clean.write_bytes("\n".join(texts).encode())
    other.write_bytes((newline.join(texts) + newline).encode(encoding))
    assert [each[1:] for each in read_lines(other)] == [each[1:] for each in read_lines(clean)]
    assert [each.data.decode() for each in read_lines(other)] == texts


def test_stored_output_resumes_and_a_foreign_file_is_left_alone(tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text('{"custom_id": "a"}')
    # Users keep files with such ids: this one must match in every release.
    stored = '{"id":"batch_req_b0069d4876d91c4ba08c53453b6e6469",'
    stored += '"custom_id":"a","response":{"body":{"model":"m"}},"error":null}\n'
    target.write_text(stored + '{"id":"batch_req_0","custom_id":"b","response":null,"error":{"line":2}}\n')
    assert len(keep_finished(target, read_lines(source), "m")) == 1
    assert target.read_text() == stored
    for text, model in ((stored, "other"), (stored.replace("req_", "req_0"), "m"), ("my notes", "m"), ("[1]\n", "m")):
        target.write_text(text)
        with pytest.raises(RequestError, match="cannot resume"):
            keep_finished(target, read_lines(source), model)
        assert target.read_text() == text


@pytest.mark.parametrize("second_starts", ["before", "after"])
def test_of_two_runs_that_resume_together_one_is_refused_and_changes_nothing(tmp_path, monkeypatch, second_starts):
    """Resuming replaces the file, which leaves the first run's lock on the old one."""
    source, target, started = tmp_path / "in.jsonl", tmp_path / "out.jsonl", []
    source.write_text("")
    target.write_text("\n")

    def run():
        return batch.run_batch(EngineConfig(model="m", quiet=True), source, target, None)

    def refused():
        with pytest.raises(RequestError, match="Another run"):
            run()
        started.append(target.read_text())

    if second_starts == "before":
        monkeypatch.setattr(batch, "keep_finished", lambda *given: refused() or keep_finished(*given))
    else:
        source.write_text(line("a"))
        monkeypatch.setattr(batch, "Runtime", lambda config: refused() or sys.exit())
    with suppress(SystemExit):
        run()
    assert started == ["\n" if second_starts == "before" else ""]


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
    assert flags[-2][2:] in capsys.readouterr().err.splitlines()[-1].replace("_", "-")


def test_chat_keeps_the_conversation(tiny_model, tiny_engine):
    command = [*COMMAND, "chat", str(tiny_model), "--temperature", "0", "--max-tokens", "5", *SMALL]
    result = subprocess.run(command, input=b"fox\ndog\n/clear\nfox\n", capture_output=True, check=True)
    messages, params = [], SamplingParams(temperature=0, max_tokens=5)
    for text in ("fox", "dog"):
        messages.append({"role": "user", "content": text})
        messages.append({"role": "assistant", "content": tiny_engine.chat(messages, params).text})
    assert result.stdout.decode() == "".join(messages[i]["content"] + "\n" for i in (1, 3, 1))


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """A server is sent ids up to 32,000."""
    return make_model(tmp_path_factory.mktemp("wide"), vocab_size=32_000, num_hidden_layers=1)


def test_bench_prints_a_row_for_each_workload(tiny_model, capsys):
    flags = ["--random-weights", "--workloads", "single", "long"]
    assert main(["bench", str(tiny_model), *SMALL, *flags]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"^single +[\d.]+ +[\d,]+ +[\d,]+ +0\.0% +[\d.]+ +\d+%$", printed, re.M)
    assert re.search(r"^long +skipped: .*2048 tokens", printed, re.M)


def test_bench_times_and_traces_prompts_of_a_given_size_on_random_4_bit_weights(tmp_path, capsys):
    folder = make_model(tmp_path, hidden_size=64, intermediate_size=96)
    edit_json(folder / "config.json", quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    flags = ["--random-weights", "--requests", "2", "--prompt-tokens", "30", "--output-tokens", "5"]
    assert main(["bench", str(folder), *SMALL, *flags, "--profile", str(tmp_path / "trace.json")]) == 0
    assert re.search(r"^random ", capsys.readouterr().out, re.M)
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_bench_loads_a_server(wide_model, capsys):
    with serving(wide_model, "--kv-tokens", 2048) as server:
        flags = ["--url", server.url, "--requests", "9", "--prompt-tokens", "7", "--output-tokens", "5"]
        assert main(["bench", "m", *flags, "--api-key", KEY, "--rate", "200", "--concurrency", "2"]) == 0
        assert server.stats()["output_tokens"] == 9 * 5 + 4
        assert re.search(r"9 of 9 requests.*p99\n +first token( +[\d.]+){3}", capsys.readouterr().out, re.S)
        assert main(["bench", "m", *flags, "--api-key", KEY]) == 0
        assert " 0.0% cache hits" in capsys.readouterr().out
        assert main(["bench", "m", *flags]) == 1
        assert "HTTP 401" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "seconds"), [("single", [2.48]), ("long", [6.50, 3.68]), ("shared", [1.45])])
def test_the_floor_of_llama_8b_on_an_h100(request, name, seconds):
    model = read_model_config(request.config.rootpath / "bench/models/llama-8b")
    floor, results = Floor(model, Sizes(2, 2, 2), flops=790e12, bytes_per_s=3.105e12), []

    def generate(requests):
        outputs = [[0] * each.max_tokens for each in requests]
        results.append(floor.seconds(requests, outputs))
        return outputs

    workloads.WORKLOADS[name](generate, random.Random(f"{name}-0"))
    assert results == pytest.approx(seconds, abs=0.01)


def test_idle_time_counts_gaps_in_and_between_graphs_but_not_prefill(tmp_path):
    def kernels(launch, *starts):
        return [{"cat": "kernel", "ts": start, "dur": 10, "args": {"correlation": launch}} for start in starts]

    events = [{"name": "cudaGraphLaunch", "args": {"correlation": launch}} for launch in (1, 2, 4)]
    events += kernels(1, 0, 8, 20) + kernels(2, 40, 50, 60) + kernels(3, 100, 200, 300) + kernels(4, 900)
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    assert decode_idle(tmp_path / "trace.json") == (1, 0.04, 12 / 40)
