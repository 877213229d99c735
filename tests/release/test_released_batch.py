"""A batch that release 0.1.0 left half done can be resumed.

That release wrote batch/half_done.jsonl, from batch/input.jsonl with a wrong url in the line
"mended", under `--served-model-name tiny`. The file was then cut in the middle of a row, as a kill
would leave it. Never write it again with later code.

batch/half_done_v2.jsonl, of version 2, was made in the same way from batch/input_v2.jsonl, whose
line "short" then had too few tokens for its JSON.
"""

import json
import shutil
from pathlib import Path

import pytest
from released import assert_holds, run_command

SOURCE = Path(__file__).parent / "batch" / "input.jsonl"
HALF_DONE = SOURCE.with_name("half_done.jsonl")
RESULT = {
    "id": str,
    "custom_id": str,
    "response": {"status_code": 200, "request_id": str, "body": {"model": "tiny", "choices": list}},
    "error": None,
}
ERROR = {
    "id": str,
    "custom_id": None,
    "response": None,
    "error": {"code": "invalid_request_error", "message": str, "param": None, "line": int},
}


def resume(model, source, output, name="tiny"):
    flags = ["--served-model-name", name, "--device", "cpu", "--kv-tokens", 512]
    return run_command("batch", model, source, "-o", output, *flags)


def rows_of(path):
    return path.read_bytes().splitlines(keepends=True)


def old_results():
    return [row for row in rows_of(HALF_DONE)[:-1] if json.loads(row)["response"]]


def test_the_file_has_results_an_error_and_a_cut_row():
    *whole, cut = rows_of(HALF_DONE)
    assert len(old_results()) == 3
    assert len(whole) == 4
    assert not cut.endswith(b"\n")


def test_resuming_ends_with_a_whole_output(tiny_model, tmp_path):
    output = Path(shutil.copyfile(HALF_DONE, tmp_path / "out.jsonl"))
    result = resume(tiny_model, SOURCE, output)
    assert result.returncode == 0, result.stderr

    rows = rows_of(output)
    # A reply has a random id, so a line that ran again could not give the same bytes.
    assert set(old_results()) <= set(rows)
    results = [json.loads(row) for row in rows]
    assert_holds(results, [RESULT] * len(rows))
    asked = [json.loads(line)["custom_id"] for line in rows_of(SOURCE)]
    assert sorted(result["custom_id"] for result in results) == sorted(asked)

    # A bad line that is added gets an error row, and nothing else runs again.
    longer = tmp_path / "in.jsonl"
    longer.write_bytes(SOURCE.read_bytes() + b"not JSON\n")
    assert resume(tiny_model, longer, output).returncode == 1
    *kept, last = rows_of(output)
    assert kept == rows
    assert_holds(json.loads(last), ERROR)


@pytest.mark.parametrize(
    ("source", "half_done", "count"),
    [("input.jsonl", "half_done.jsonl", 3), ("input_v2.jsonl", "half_done_v2.jsonl", 4)],
)
def test_either_version_knows_its_results_in_a_reformatted_input(
    tmp_path, source, half_done, count
):
    *whole, _ = rows_of(SOURCE.with_name(half_done))
    results = [row for row in whole if json.loads(row)["error"] is None]
    assert len(results) == count
    finished = {json.loads(row)["custom_id"] for row in results}
    requests = map(json.loads, rows_of(SOURCE.with_name(source)))
    lines = [
        json.dumps(each, separators=(",", ":"))
        for each in requests
        if each["custom_id"] in finished
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))

    output = Path(shutil.copyfile(SOURCE.with_name(half_done), tmp_path / "out.jsonl"))
    # The folder holds no model, so no line can have run again.
    result = resume(tmp_path, tmp_path / "in.jsonl", output)
    assert result.returncode == 0, result.stderr
    assert rows_of(output) == results


def test_another_model_s_output_is_left_alone(tiny_model, tmp_path):
    output = Path(shutil.copyfile(HALF_DONE, tmp_path / "out.jsonl"))
    assert resume(tiny_model, SOURCE, output, name="another").returncode == 1
    assert output.read_bytes() == HALF_DONE.read_bytes()
