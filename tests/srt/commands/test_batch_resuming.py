"""A batch whose input changes between runs, and replies whose JSON is cut short."""

import json
import os
from pathlib import Path

import pytest

from radixlm_srt.commands import batch, batch_output
from radixlm_srt.commands.cli import main

SCHEMA = {
    "type": "object",
    "properties": {"b": {"const": "the lazy dog"}, "a": {"const": 1}},
    "required": ["b", "a"],
    "additionalProperties": False,
}
MESSAGES = [{"role": "user", "content": "the fox"}]
AS_JSON = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
CHAT = "/v1/chat/completions"
NAME = ["--served-model-name", "m"]


def request(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": "é/", "max_tokens": 2, "temperature": 0.0}
    return {"custom_id": custom_id, "url": url, "body": body}


class Files:
    def __init__(self, folder):
        self.source = folder / "in.jsonl"
        self.target = folder / "out.jsonl"

    def run(self, requests, **style):
        self.source.write_text("".join(json.dumps(each, **style) + "\n" for each in requests))
        return main(["batch", "m", str(self.source), "-o", str(self.target), *NAME])

    def rows(self):
        rows = [json.loads(text) for text in self.target.read_bytes().splitlines()]
        assert len(rows) == len({row["custom_id"] for row in rows})
        return {row["custom_id"]: row for row in rows}


@pytest.fixture
def files(tmp_path, tiny_engine, monkeypatch):
    monkeypatch.setattr(batch, "Frontend", lambda config: tiny_engine._frontend)
    return Files(tmp_path)


def test_a_reformatted_input_runs_nothing_and_a_changed_line_runs_alone(files, capfd):
    requests = [request(name) for name in "abc"]
    assert files.run(requests) == 0
    first = files.rows()  # A reply has a random id, so a line that ran again would show.

    for each in requests:
        each["body"]["temperature"] = 0
    style = {"separators": (" ,", ":"), "sort_keys": True, "ensure_ascii": False}
    assert files.run(reversed(requests), **style) == 0
    assert files.rows() == first

    requests[1]["body"]["max_tokens"] = 1
    assert files.run(requests) == 0
    assert "1 changed lines run again" in capfd.readouterr().err
    rows = files.rows()
    assert rows.pop("b")["response"]["body"]["usage"]["completion_tokens"] == 1
    assert rows == {"a": first["a"], "c": first["c"]}


def test_the_order_of_a_schema_s_properties_counts(files):
    requests = [request("a"), request("json", CHAT, messages=MESSAGES, response_format=AS_JSON)]
    for sort_keys, order in [(False, ["b", "a"]), (True, ["a", "b"])]:
        assert files.run(requests, sort_keys=sort_keys) == 0
        (choice,) = files.rows()["json"]["response"]["body"]["choices"]
        assert list(json.loads(choice["message"]["content"])) == order


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ([request("a")], "result of 'b', a custom_id that the input lacks"),
        ([request("a"), request("b", top_p=float("nan"))], "Mend the input's line 2"),
        ([request(name, prompt="x") for name in "ab"], "Every result in"),
    ],
)
def test_the_results_of_another_input_are_not_lost(files, capfd, other, message):
    files.run([request("a"), request("b")])
    written = files.target.read_bytes()
    assert files.run(other) == 1
    assert message in capfd.readouterr().err
    assert files.target.read_bytes() == written


def test_no_temporary_file_outlasts_a_failure_or_the_run_after_a_kill(files, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    requests = [request("a"), request("bad", url="/")]
    files.run(requests)
    written = files.target.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(batch_output.os, "fsync", fail)
        assert files.run(requests) == 1
    assert files.target.read_bytes() == written
    assert sorted(os.listdir(files.target.parent)) == ["in.jsonl", "out.jsonl"]

    files.run(requests[:1])
    Path(files.target.parent, ".out.jsonl.resuming").write_text("left by a kill")
    assert files.run(requests[:1]) == 0
    assert sorted(os.listdir(files.target.parent)) == ["in.jsonl", "out.jsonl"]


def constrained(limit):
    """A request of each kind that asks for JSON. A call is cut only once its name is written."""
    function = {"name": "f", "parameters": SCHEMA}
    chat = {"messages": MESSAGES, "max_tokens": limit}
    call = {"messages": MESSAGES, "max_tokens": limit + 30}
    responses = {"input": "a", "max_output_tokens": limit}
    once = {"tool_choice": "required", "parallel_tool_calls": False}
    return [
        request("chat", CHAT, **chat, response_format=AS_JSON),
        request("completion", prompt="a", max_tokens=limit, response_format=AS_JSON, n=2),
        request(
            "responses",
            "/v1/responses",
            **responses,
            text={"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}},
        ),
        request(
            "chat call", CHAT, **call, **once, tools=[{"type": "function", "function": function}]
        ),
        request(
            "responses call",
            "/v1/responses",
            **responses | {"max_output_tokens": limit + 30},
            **once,
            tools=[{"type": "function", **function}],
        ),
        request(
            "messages call",
            "/v1/messages",
            **call,
            tools=[{"name": "f", "input_schema": SCHEMA}],
            tool_choice={"type": "any", "disable_parallel_tool_use": True},
        ),
    ]


def test_json_that_is_cut_short_is_an_error_and_runs_again(files, capfd):
    chat = {"messages": MESSAGES, "response_format": AS_JSON}
    whole = [
        request("text", prompt="a", max_tokens=1, ignore_eos=True),
        request("regex", prompt="a", max_tokens=1, regex="[a-z]{50}"),
        request("closed", CHAT, **chat, max_tokens=40, close_within_budget=True),
    ]
    cut = [*constrained(limit=16), request("stopped", CHAT, **chat, stop="lazy")]
    assert files.run(whole + cut) == 1
    assert "3 results, 7 errors (7 with JSON that was cut short)" in capfd.readouterr().err
    rows = files.rows()
    for each in cut:
        assert rows[each["custom_id"]]["error"]["code"] == "cut_short"
        assert rows[each["custom_id"]]["response"]["status_code"] == 200
    assert "limit of 16 tokens" in rows["chat"]["error"]["message"]
    assert "stop string 'lazy'" in rows["stopped"]["error"]["message"]

    assert files.run(whole + constrained(limit=500)) == 0
    assert "9 results (3 from an earlier run), 0 errors" in capfd.readouterr().err


def test_a_call_cut_before_its_name_and_json_cut_by_a_stop_token_are_errors(files, tiny_engine):
    function = {"name": "f", "parameters": SCHEMA}
    tools = [{"type": "function", "function": function}]
    chat = {"messages": MESSAGES, "tools": tools, "max_tokens": 3, "ignore_eos": True}
    named = {"type": "function", "function": {"name": "f"}}
    responses = {"input": "a", "tools": [{"type": "function", **function}]}
    responses["tool_choice"] = "required"
    messages = chat | {"tools": [{"name": "f", "input_schema": SCHEMA}]}
    one = tiny_engine.tokenize("1")[-1:]

    def allowed(mode):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named]}}

    cut = [
        request("required", CHAT, **chat, tool_choice="required"),
        request("named", CHAT, **chat, tool_choice=named),
        request("allowed", CHAT, **chat, tool_choice=allowed("required")),
        request("responses", "/v1/responses", **responses, max_output_tokens=16),
        request("in arguments", "/v1/responses", **responses, stop="lazy"),
        request("messages", "/v1/messages", **messages, tool_choice={"type": "any"}),
        request("token", CHAT, messages=MESSAGES, response_format=AS_JSON, stop_token_ids=one),
    ]
    text = [
        request("auto", CHAT, **chat),
        request("allowed auto", CHAT, **chat, tool_choice=allowed("auto")),
        request("messages auto", "/v1/messages", **messages, tool_choice={"type": "auto"}),
    ]
    assert files.run(cut + text) == 1
    codes = {name: row["error"]["code"] for name, row in files.rows().items() if row["error"]}
    assert codes == {each["custom_id"]: "cut_short" for each in cut}
