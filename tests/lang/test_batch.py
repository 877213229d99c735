"""`run_batch`: its checkpoint, and what Ctrl-C leaves."""

import gc
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from dataclasses import replace

import pytest
from short_programs import Pet

import radixlm as rl
from serving import KEY, eventually


class Probe:
    """What the bodies below report to. To a checkpoint it is opaque, as a client would be."""

    def __init__(self):
        self.ran = []
        self.failing = set()
        self.held = set()
        self.release = threading.Event()

    def __reduce__(self):
        raise TypeError


@rl.function
def double(s, number, probe):
    probe.ran.append(number)
    if number in probe.held:
        probe.release.wait(30)
    if number in probe.failing:
        raise OSError("the tool is down")
    s += f"Twice {number}"
    return number * 2


@pytest.fixture(scope="module")
def local(tiny_engine):
    with rl.Engine(tiny_engine) as backend:
        yield backend


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.jsonl"


@pytest.fixture
def probe():
    probe = Probe()
    yield probe
    probe.release.set()


@pytest.fixture
def start(local, path, probe):
    """A function that runs `double` on some numbers, with the checkpoint."""

    def start(numbers, **options):
        probe.ran.clear()
        options = {"backend": local, "checkpoint": path} | options
        return double.bind(probe=probe).run_batch(zip(numbers), **options)

    return start


def results(states):
    return [state.ret_value for state in states]


def saved_count(path):
    return path.read_bytes().count(b'\n{"item"') if path.exists() else 0


def press_ctrl_c_when(condition):
    def press():
        eventually(condition)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press).start()


def test_a_resumed_state_reads_as_it_did(backend, path):
    @rl.function
    def program(s, text):
        s += rl.user(text) + rl.assistant(rl.gen("pet", dtype=Pet) + rl.select("x", ["a", "b"]))
        return {"x": s["x"]}

    def read(state):
        meta = state.get_meta_info("pet")["completion_tokens"]
        return state.text(), state.messages(), state.value("pet"), state.ret_value, meta

    batch = [["the fox"], ["a\nline \u2028 é"], ["the fox"]]
    first = program.run_batch(batch, backend=backend, checkpoint=path, temperature=5)
    written = path.read_bytes()
    again = program.run_batch(batch, backend=backend, checkpoint=str(path), temperature=5)
    assert list(map(read, again)) == list(map(read, first))
    assert path.read_bytes() == written


def test_only_new_changed_and_failed_items_run(start, probe, caplog):
    probe.failing = {2}
    errors = [type(state.error()) for state in start([1, 2, 3, 4])]
    assert errors == [type(None), OSError, type(None), type(None)]
    probe.failing = set()
    assert results(start([9, 4, 2, 1, 1])) == [18, 8, 4, 2, 2]
    assert sorted(probe.ran) == [1, 2, 9]  # The second 1 is an item of its own.
    assert "1 states in" in caplog.text
    assert results(start([1, 1, 2, 3])) == [2, 2, 4, 6]
    assert not probe.ran


def test_with_a_seed_a_resumed_batch_equals_an_unbroken_one(local, path):
    @rl.function
    def program(s, text):
        s += text + rl.gen("x", regex="[a-z]{12}")

    def texts(batch, **options):
        states = program.run_batch(zip(batch), backend=local, seed=1, temperature=5, **options)
        return [state["x"] for state in states]

    texts("ab", checkpoint=path)
    assert texts("aab", checkpoint=path) == texts("aab")


def test_another_revision_is_another_model(start, tiny_engine, monkeypatch):
    def start_at(revision):
        frontend = tiny_engine._frontend
        monkeypatch.setattr(frontend, "config", replace(frontend.config, revision=revision))
        return results(start([1]))

    assert start_at("step-1000") == start_at("step-1000") == [2]
    for revision in ("step-2000", None):
        with pytest.raises(ValueError, match="a change to the model"):
            start_at(revision)


def test_a_change_to_the_job_is_refused_by_name(start, path, probe, caplog):
    start([1])
    written = path.read_bytes()
    with rl.OpenAI("another", base_url="http://127.0.0.1:1") as other:  # It is never called.
        for change, name in [
            ({"temperature": 0.5}, "the option temperature"),
            ({"seed": 1}, "the option seed"),
            ({"backend": other}, "the model"),
        ]:
            with pytest.raises(ValueError, match=f"a change to {name}[.] Delete it"):
                start([1], **change)
    assert path.read_bytes() == written

    start([1], timeout=60, priority=1, num_threads=2)
    assert not probe.ran
    assert results(start([1, 2], temperature=0.5, allow_changes=True)) == [2, 4]
    assert probe.ran == [2]
    assert "a change to the option temperature" in caplog.text
    with pytest.raises(ValueError, match="temperature"):  # It now holds states of both jobs.
        start([1, 2])


def test_a_fixed_argument_is_part_of_the_job(local, path, probe):
    double.bind(number=1, probe=probe).run_batch([{}], backend=local, checkpoint=path)
    with pytest.raises(ValueError, match="the argument number"):
        double.bind(number=2, probe=probe).run_batch([{}], backend=local, checkpoint=path)


def test_one_model_is_the_same_in_process_and_behind_a_server(start, probe, tiny_server):
    start([1])
    with rl.RuntimeEndpoint(tiny_server.url, KEY) as server:
        start([1], backend=server)
    assert not probe.ran


def test_a_job_that_saved_nothing_may_change(start, probe):
    probe.failing = {1}
    start([1])
    assert results(start([2], temperature=0.5)) == [4]


def test_a_file_cut_anywhere_resumes(start, path, probe):
    start([0, 1, 2], num_threads=1)
    whole = path.read_bytes()
    line_ends = [at + 1 for at, byte in enumerate(whole) if byte == ord("\n")]
    for length in [0, *(end - short for end in line_ends for short in (9, 1, 0))]:
        path.write_bytes(whole[:length])
        kept = max(whole[:length].count(b"\n") - 2, 0)
        assert results(start([0, 1, 2])) == [0, 2, 4]
        assert sorted(probe.ran) == [0, 1, 2][kept:]
        assert all(json.loads(line) for line in path.read_text().splitlines())


def test_a_damaged_line_costs_only_its_item(start, path, probe, caplog):
    start([0, 1, 2], num_threads=1)
    lines = path.read_bytes().splitlines(keepends=True)
    lines[3] = lines[3][:40] + b"\0\xff\n"
    path.write_bytes(b"".join(lines))
    assert results(start([0, 1, 2])) == [0, 2, 4]
    assert probe.ran == [1]
    assert "1 lines that cannot be used" in caplog.text


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"name,age\nAda,36", "not a checkpoint"),
        (b'{"custom_id": "a"}', "not a checkpoint"),
        (b'{"format": "radixlm-checkpoint", "version": 2}\nmore', "version 2"),
    ],
)
def test_another_kind_of_file_is_left_alone(start, path, content, problem):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=problem):
        start([1])
    assert path.read_bytes() == content


def test_two_batches_cannot_share_a_file(start):
    first = start([1, 2], generator_style=True)
    next(first)
    with pytest.raises(RuntimeError, match="Another batch"):
        start([1])
    first.close()
    assert results(start([1])) == [2]


def test_an_endless_input_is_read_a_window_ahead(start, monkeypatch):
    monkeypatch.setattr("radixlm.bulk.batch.BATCH_WINDOW", 4)
    for count in (30, 60):  # The second time, the first states come from the file.
        numbers = itertools.count()
        states = start(numbers, generator_style=True)
        given = [weakref.ref(state._run) for state in itertools.islice(states, count)]
        assert next(numbers) <= count + 4
        gc.collect()
        assert sum(run() is not None for run in given) <= 4
        states.close()


def test_a_fault_in_the_input_comes_after_the_items_before_it(start, local, path, probe):
    def numbers():
        yield from (1, 2)
        raise UnicodeError

    with pytest.raises(UnicodeError):
        start(numbers())
    assert saved_count(path) == 2
    with pytest.raises(TypeError, match=r"Item 1 .* number .* a lock"):
        start([3, threading.Lock()])
    assert saved_count(path) == 3


def test_a_state_that_cannot_be_saved_stops_the_batch(local, path):
    @rl.function
    def program(s):
        return threading.Lock()

    with pytest.raises(TypeError) as caught:
        program.run_batch([{}], backend=local, checkpoint=path)
    assert "Item 0 of the batch could not be saved" in caught.value.__notes__[-1]


def test_after_ctrl_c_only_the_unfinished_run(start, path, probe):
    probe.held = {1}
    press_ctrl_c_when(lambda: saved_count(path) == 3)  # They did not wait for item 1.
    with pytest.raises(KeyboardInterrupt):
        start(range(4))
    probe.release.set()
    assert results(start(range(4))) == [0, 2, 4, 6]
    assert probe.ran == [1]


@pytest.mark.parametrize("generator_style", [False, True])
def test_ctrl_c_hands_over_what_finished(start, probe, generator_style):
    probe.held = {1, 4}
    # The second thread has ended 2 and 3 by the time that it takes 4.
    press_ctrl_c_when(lambda: {1, 4} <= set(probe.ran))
    yielded = []
    with pytest.raises(KeyboardInterrupt) as caught:
        yielded += start(range(6), checkpoint=None, num_threads=2, generator_style=generator_style)
    states = dict(enumerate(yielded)) | caught.value.finished
    assert len(yielded) + len(caught.value.finished) == 3
    assert {place: state.ret_value for place, state in states.items()} == {0: 0, 2: 4, 3: 6}


KILLED_JOB = """
import os, sys, time
import radixlm as rl

@rl.function
def program(s, number):
    os.write(2, b"%d " % number)
    if number % 10 == 3 and os.environ.get("HANG"):
        time.sleep(60)
    return number * 2

with rl.OpenAI("m", base_url="http://127.0.0.1:1") as backend:  # It is never called.
    states = program.run_batch(zip(range(30)), backend=backend, checkpoint=sys.argv[1])
print([state.ret_value for state in states])
"""


def test_after_a_kill_only_the_unfinished_run(path):
    command = [sys.executable, "-c", KILLED_JOB, path]
    with subprocess.Popen(command, env=os.environ | {"HANG": "1"}) as process:
        try:
            eventually(lambda: saved_count(path) == 27)
        finally:
            process.kill()
    resumed = subprocess.run(command, capture_output=True, text=True)
    assert json.loads(resumed.stdout) == list(range(0, 60, 2))
    assert sorted(map(int, resumed.stderr.split())) == [3, 13, 23]


def test_a_body_may_have_parameters_named_as_a_batch_s_keywords(local, path):
    @rl.function
    def echo(s, checkpoint, **others):
        return [checkpoint, others]

    arguments = {"checkpoint": "a", "allow_changes": "b"}
    states = [
        echo.run(**arguments, backend=local),
        *echo.run_batch([arguments], backend=local, checkpoint=path),
        *echo.bind(**arguments).run_batch([{}], backend=local),
    ]
    assert results(states) == [["a", {"allow_changes": "b"}]] * 3


def test_without_a_checkpoint_a_bad_item_is_refused_before_any_runs(local, probe):
    with pytest.raises(TypeError, match="Item 1"):
        double.run_batch(iter([[1, probe], []]), backend=local, generator_style=True)
    assert not probe.ran
