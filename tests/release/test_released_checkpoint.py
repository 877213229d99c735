"""A checkpoint of `run_batch` that an earlier release wrote, and was killed in its fourth state."""

import shutil
from pathlib import Path

import pytest
from batch_checkpoint.job import ITEMS, OPTIONS, Pet, describe, program

import radixlm as rl
from serving import KEY

SAMPLE = Path(__file__).parent / "batch_checkpoint" / "half_done.jsonl"


@pytest.mark.parametrize("python", [None, "another version"])
def test_a_released_checkpoint_resumes(tiny_server, tmp_path, monkeypatch, python):
    if python:
        monkeypatch.setattr("platform.python_version", lambda: python)
    path = shutil.copy(SAMPLE, tmp_path / "checkpoint.jsonl")
    with rl.OpenAI("default", base_url=f"{tiny_server.url}/v1", api_key=KEY) as backend:
        states = program.run_batch(ITEMS, backend=backend, checkpoint=path, **OPTIONS)
        with pytest.raises(ValueError, match="ending"):
            describe.bind(ending="?").run_batch(ITEMS, backend=backend, checkpoint=path, **OPTIONS)

    assert [state.ret_value for state in states] == ["A", "É", "É", "LAST"]
    for state, item in zip(states, ITEMS, strict=True):
        assert state.text() == f"the fox:{item['text']}{state['pet']}!"
        assert type(state.value("pet")) is Pet
    # The whole lines are kept. The new ones are the job's and the fourth state's.
    *whole_lines, _torn = SAMPLE.read_text().split("\n")
    lines = path.read_text().splitlines()
    assert lines[:-2] == whole_lines
    assert '"LAST"' in lines[-1]
