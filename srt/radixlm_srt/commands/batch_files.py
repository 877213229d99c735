"""A batch's files: reads the input, locks the output, and resumes from an earlier run's output."""

import fcntl
import hashlib
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import orjson

from ..common.errors import RequestError

ID_PREFIX = "batch_req_"
ID_DIGITS = 32
RECORD_OPENING = b'{"id":"' + ID_PREFIX.encode()  # how every record in an output begins
LEADING_BYTE_ORDER_MARKS = re.compile(rb"\A(\xef\xbb\xbf)+")


class Line(NamedTuple):
    """A line of the input that is not blank."""

    number: int  # from 1, blank lines included
    id: str
    data: bytes


def read_lines(path: Path) -> list[Line]:
    lines = []
    copies = Counter[bytes]()
    for number, text in enumerate(_read_as_utf8(path).splitlines(), 1):
        data = _bare(text)
        if not data:
            continue
        digest = hashlib.sha256(data).digest()
        copies[digest] += 1
        lines.append(Line(number, _line_id(digest, copy=copies[digest]), data))
    return lines


def _line_id(digest: bytes, copy: int) -> str:
    """Make a line's id from the hash of its text, and from which copy of that text it is.

    Resuming finds finished lines by their ids, so the way that they are made must never change.
    """
    digits = hashlib.sha256(b"%b%d" % (digest, copy)).hexdigest()
    return ID_PREFIX + digits[:ID_DIGITS]


def _read_as_utf8(path: Path) -> bytes:
    """Read a file in UTF-8, UTF-16 or UTF-32."""
    data = path.read_bytes()
    encoding = json.detect_encoding(data)
    if encoding.startswith("utf-8"):
        return data
    try:
        return data.decode(encoding, "surrogatepass").encode(errors="surrogatepass")
    except UnicodeDecodeError as error:
        message = f"{path} begins as {encoding} but is cut short or damaged ({error})"
        raise RequestError(message) from None


def _bare(text: bytes) -> bytes:
    """Strip a line of blanks and byte order marks, which files joined with cat have on any line."""
    return LEADING_BYTE_ORDER_MARKS.sub(b"", text).strip()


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
) -> set[str]:
    """Reduce an earlier run's output to its results, and return their ids.

    Failed lines then run again. A file that holds anything else is refused and left as it is.
    """
    if not path.is_file():
        return set()
    line_ids = {line.id for line in lines}
    models = {model_name, *adapters}
    texts = path.read_bytes().splitlines(keepends=True)
    results: dict[str, bytes] = {}
    for number, text in enumerate(texts, 1):
        data = _bare(text)
        if not data or _is_cut_short(text):
            continue
        try:
            record = orjson.loads(data)
            if _is_our_error(record):
                continue
            ours = record["id"] in line_ids and record["response"]["body"]["model"] in models
        except (ValueError, KeyError, TypeError, AttributeError):  # not JSON, or of another shape
            ours = False
        if not ours:
            raise RequestError(
                f"Line {number} of {path} is not a result of this input and model, so the run "
                "cannot resume. Choose another output file, or remove that line or the file."
            )
        results[record["id"]] = data + b"\n"

    if list(results.values()) != texts:
        _replace_contents(path, b"".join(results.values()))
    return set(results)


def _is_cut_short(text: bytes) -> bool:
    """Whether a run was killed in the middle of this record.

    A missing line end does not prove it, since an editor may leave a whole record without one.
    """
    if text.endswith((b"\n", b"\r")):
        return False
    data = _bare(text)
    if not RECORD_OPENING.startswith(data[: len(RECORD_OPENING)]):
        return False
    try:
        json.JSONDecoder().raw_decode(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        return True
    return False


def _is_our_error(record: Any) -> bool:
    """Whether this is a failed line's record, and not one that another program wrote."""
    error = record["error"]
    if not isinstance(error, dict) or "line" not in error:
        return False
    return record["response"] is None and bool(record["id"].startswith(ID_PREFIX))


def _replace_contents(path: Path, data: bytes) -> None:
    """Rewrite a file in one step, so that a run killed meanwhile loses nothing."""
    path = path.resolve()  # A symbolic link stays one.
    spare = path.with_name(f".{path.name}.{os.getpid()}")
    spare.write_bytes(data)
    shutil.copymode(path, spare)
    spare.replace(path)
