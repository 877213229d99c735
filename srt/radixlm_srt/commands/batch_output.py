"""A batch's output: locks it, and resumes from what an earlier run left in it."""

import fcntl
import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn

import orjson

from ..api.body import parse_json
from ..common.errors import RequestError
from .batch_input import ID_PREFIX, Line, bare, version_1_ids

RECORD_OPENING = b'{"id":"' + ID_PREFIX.encode()  # how every record in an output begins
KNOWN_ID = re.compile(ID_PREFIX + "(v2_)?[0-9a-f]{32}")


class Earlier(NamedTuple):
    """What an earlier run's output holds."""

    finished_ids: set[str]  # of the lines that have a result
    outdated: int  # results that were dropped, since their lines have changed


class Record(NamedTuple):
    """A record that a run of this model wrote."""

    number: int
    id: str
    custom_id: object
    is_result: bool
    data: bytes


@contextmanager
def open_alone(path: Path) -> Iterator[BinaryIO]:
    """Open the output for appending, with a lock that refuses any other run."""
    with path.open("ab") as file:
        if _another_run_has(file, path):
            raise RequestError(
                f"Another run is writing {path}. Wait for it, or choose another output file."
            )
        yield file


def _another_run_has(file: BinaryIO, path: Path) -> bool:
    """Try to lock the file, and return whether another run was there first."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return was_replaced(file, path)  # by a run that resumed between the opening and the lock
    except BlockingIOError:
        return True
    except OSError:  # Some network file systems have no locks.
        return False


def was_replaced(file: BinaryIO, path: Path) -> bool:
    """Whether ``path`` has come to name another file than the open one."""
    return not os.path.samestat(os.fstat(file.fileno()), path.stat())


def keep_finished(
    path: Path, lines: list[Line], model_name: str, adapters: Collection[str] = ()
) -> Earlier:
    """Reduce an earlier run's output to the results of these lines.

    Failed and changed lines then run again. A file that holds anything else is refused and left
    as it is.
    """
    if not path.is_file():
        return Earlier(set(), 0)
    _spare_path(path).unlink(missing_ok=True)  # A run was killed as it resumed.
    texts = path.read_bytes().splitlines(keepends=True)
    finder = LineFinder(lines)
    results: dict[str, bytes] = {}
    outdated = []
    is_of_this_input = False
    for record in _read_records(path, texts, model_name, adapters):
        line_id = finder.id_now(record)
        is_of_this_input |= line_id is not None
        if not record.is_result:
            continue
        if line_id:
            results[line_id] = record.data + b"\n"
        elif finder.with_custom_id(record):
            outdated.append(record)
        else:
            _refuse_unasked(path, record, lines)

    # Another input may well use the same custom_ids, and its results must not be lost.
    if outdated and not is_of_this_input:
        raise RequestError(
            f"Every result in {path} is of another request than the input has now, so the run "
            "cannot resume. Choose another output file, or remove this one to run every line again."
        )
    if list(results.values()) != texts:
        _replace_contents(path, b"".join(results.values()))
    return Earlier(set(results), len(outdated))


class LineFinder:
    """Finds the input's line for a record of either version."""

    def __init__(self, lines: list[Line]) -> None:
        self._ids = {line.id for line in lines}
        self._by_custom_id = defaultdict[str | None, list[Line]](list)
        for line in lines:
            self._by_custom_id[line.custom_id].append(line)

    def with_custom_id(self, record: Record) -> list[Line]:
        if not isinstance(record.custom_id, str):
            return []
        return self._by_custom_id.get(record.custom_id, [])

    def id_now(self, record: Record) -> str | None:
        """The id of the line that the record answers, unless that has changed or gone."""
        if record.id in self._ids:
            return record.id
        for line in self.with_custom_id(record):
            if record.id in version_1_ids(line):
                return line.id
        return None


def _read_records(
    path: Path, texts: list[bytes], model_name: str, adapters: Collection[str]
) -> Iterator[Record]:
    for number, text in enumerate(texts, 1):
        data = bare(text)
        if not data or _is_cut_short(text):
            continue
        try:
            fields = orjson.loads(data)
            response = fields["response"]
            is_ours = KNOWN_ID.fullmatch(fields["id"]) and _is_our_outcome(fields["error"])
            is_result = fields["error"] is None
            model = model_name if response is None and not is_result else response["body"]["model"]
        except (ValueError, KeyError, TypeError):  # not JSON, or of another shape
            is_ours = False
        if not is_ours:
            _refuse(path, number, "is no row that this release or an earlier one wrote")
        if model not in (model_name, *adapters):
            _refuse(path, number, f"is from the model {model!r:.200}, not {model_name!r}")
        yield Record(number, fields["id"], fields.get("custom_id"), is_result, data)


def _is_our_outcome(error: Any) -> bool:
    """Another program's errors have no line number."""
    return error is None or (isinstance(error, dict) and "line" in error)


def _refuse_unasked(path: Path, record: Record, lines: list[Line]) -> NoReturn:
    """Refuse a result whose custom_id is gone. An edit that broke its line is the likely cause."""
    result = f"is the result of {record.custom_id!r:.200}"
    for line in lines:
        try:
            parse_json(line.data)
        except RequestError as error:
            raise RequestError(
                f"Line {record.number} of {path} {result}, which no readable line asks for, "
                f"so the run cannot resume. Mend the input's line {line.number} first. {error}"
            ) from None
    _refuse(path, record.number, f"{result}, a custom_id that the input lacks")


def _refuse(path: Path, number: int, fault: str) -> NoReturn:
    raise RequestError(
        f"Line {number} of {path} {fault}, so the run cannot resume. "
        "Choose another output file, or remove that line or the file."
    )


def _is_cut_short(text: bytes) -> bool:
    """Whether a run was killed in the middle of this record.

    A missing line end does not prove it, since an editor may leave a whole record without one.
    """
    if text.endswith((b"\n", b"\r")):
        return False
    data = bare(text)
    if not RECORD_OPENING.startswith(data[: len(RECORD_OPENING)]):
        return False
    try:
        json.JSONDecoder().raw_decode(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        return True
    return False


def _replace_contents(path: Path, data: bytes) -> None:
    """Rewrite a file in one step, so that a run killed meanwhile loses nothing."""
    spare = _spare_path(path)
    try:
        with spare.open("wb") as file:
            shutil.copymode(path, spare)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # Or a power cut could leave an empty file under the old name.
        spare.replace(path.resolve())  # A symbolic link stays one.
    finally:
        spare.unlink(missing_ok=True)


def _spare_path(path: Path) -> Path:
    """Where the output is rewritten. Only the run that holds the lock touches it."""
    path = path.resolve()
    return path.with_name(f".{path.name}.resuming")
