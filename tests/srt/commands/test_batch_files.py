"""Reading a batch's input and resuming its output: seeded properties, and awkward files."""

import json
import os
import random
import re
from typing import NamedTuple

import orjson
import pytest

from radixlm_srt import RequestError
from radixlm_srt.commands.batch_input import read_lines
from radixlm_srt.commands.batch_output import keep_finished
from random_text import BYTE_ATOMS, mixture

BOM = b"\xef\xbb\xbf"
UTF16_BOMS = (b"\xff\xfe", b"\xfe\xff")


class WrittenResult(NamedTuple):
    line_id: str
    row: bytes
    end: int  # its offset in the file, before the line break


def result(line, model="m", text=""):
    response = {"status_code": 200, "body": {"model": model, "text": text}}
    return orjson.dumps({"id": line.id, "custom_id": text, "response": response, "error": None})


def failure(line):
    error = {"line": line.number}
    return orjson.dumps({"id": line.id, "custom_id": None, "response": None, "error": error})


def batch_of_four(folder):
    """The lines of a small input, two of them alike, and the path for its output."""
    (folder / "in").write_bytes(b"a\nb\na\nc")
    return read_lines(folder / "in"), folder / "out"


def without_blanks(data):
    return re.sub(rb"\s|" + BOM, b"", data)


def any_input_file_is_read_or_refused(rng, folder):
    encodings = [BOM, *UTF16_BOMS, b"\0\0", b"\0\xd8"]
    structure = [b"\n", b"\r", b"\r\n", b"{}", b"\n{}\n"]
    data = mixture(rng, [*BYTE_ATOMS, *encodings, *structure], 10)
    path = folder / "in"
    path.write_bytes(data)
    try:
        lines = read_lines(path)
    except RequestError as error:
        assert re.search("utf-(16|32)", str(error))
        return

    assert len({line.id for line in lines}) == len(lines)
    assert len({line.number for line in lines}) == len(lines)
    for line in lines:
        assert line.data
        assert line.data.splitlines() == [line.data.strip()]
    if b"\0" not in data and not data.startswith(UTF16_BOMS):
        assert without_blanks(data) == without_blanks(b"".join(line.data for line in lines))


def an_output_cut_at_any_byte_keeps_its_whole_results(rng, folder):
    lines, path = batch_of_four(folder)
    opening = rng.choice([b"", b"", BOM])
    newline = rng.choice([b"\n", b"\n", b"\r\n", b"\r", b"\n\n"])
    data = opening
    results = []
    for line in lines:
        row = failure(line)
        if rng.randint(0, 3):
            row = result(line, text=mixture(rng, '}"\\\r\n\u2028\x85🦉', 4))
            results.append(WrittenResult(line.id, row, end=len(data + row)))
        data += row + newline
    cut = rng.choice([rng.randint(len(opening), len(data)), len(data) - len(newline)])
    path.write_bytes(data[:cut])

    whole = [written for written in results if written.end <= cut]
    for _ in range(2):
        assert keep_finished(path, lines, "m").finished_ids == {
            written.line_id for written in whole
        }
        assert path.read_bytes() == b"".join(written.row + b"\n" for written in whole)
    assert sorted(os.listdir(folder)) == ["in", "out"]


def foreign_row(rng, line):
    """A row that this batch cannot have written."""
    row = json.loads(rng.choice([result, failure])(line))
    odd_value = rng.choice(
        [0, True, "line", ["line"], [], {}, {"body": None}, {"body": {"model": "other"}}]
    )
    outcome = "response" if row["response"] else "error"
    row[rng.choice(["id", outcome])] = odd_value
    noise = b"x" + mixture(rng, BYTE_ATOMS, 4)
    return rng.choice([orjson.dumps(row), result(line) + b" a note", noise])


def an_output_with_a_foreign_row_is_left_as_it_was(rng, folder):
    lines, path = batch_of_four(folder)
    foreign = foreign_row(rng, lines[0])
    rows = [rng.choice([result, failure])(line) for line in lines[1:]]
    at = rng.randint(0, len(rows))
    rows.insert(at, foreign)
    newline = rng.choice([b"\n", b"\r\n", b"\r"])
    data = newline.join(rows) + rng.choice([b"", newline])
    path.write_bytes(data)

    with pytest.raises(RequestError, match=f"Line {at + 1} of"):
        keep_finished(path, lines, "m")
    assert path.read_bytes() == data


@pytest.mark.parametrize(
    "check",
    [
        any_input_file_is_read_or_refused,
        an_output_cut_at_any_byte_keeps_its_whole_results,
        an_output_with_a_foreign_row_is_left_as_it_was,
    ],
)
def test_files(check, tmp_path):
    for seed in range(200):
        check(random.Random(seed), tmp_path)


@pytest.mark.parametrize(("start", "end"), [(b"", b""), (b"", b"\r"), (BOM, b"\n")])
def test_a_result_that_an_editor_saved_is_kept_or_refused_but_never_dropped(tmp_path, start, end):
    lines, path = batch_of_four(tmp_path)
    saved = start + result(lines[0]) + end
    path.write_bytes(saved)
    with pytest.raises(RequestError, match="cannot resume"):
        keep_finished(path, lines, "other")
    assert path.read_bytes() == saved
    assert keep_finished(path, lines, "m").finished_ids == {lines[0].id}
    assert path.read_bytes() == result(lines[0]) + b"\n"


def test_an_error_row_of_another_program_is_not_dropped(tmp_path):
    lines, path = batch_of_four(tmp_path)
    path.write_text('{"id":"batch_req_1","response":null,"error":"past the deadline"}\n')
    with pytest.raises(RequestError, match="cannot resume"):
        keep_finished(path, lines, "m")
