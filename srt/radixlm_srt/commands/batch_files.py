"""Reads a batch's input file, and the output of an earlier run of it."""

import hashlib
import json
import os
import re
import shutil
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import orjson

from ..common.errors import RequestError

ID_PREFIX = "batch_req_"
ROW_OPENING = b'{"id":"' + ID_PREFIX.encode()


class Line(NamedTuple):
    number: int
    id: str  # Resuming finds finished lines by this, so the way it is made must never change.
    data: bytes


def read_lines(path: Path) -> list[Line]:
    data = path.read_bytes()
    encoding = json.detect_encoding(data)
    if not encoding.startswith("utf-8"):
        try:
            data = data.decode(encoding, "surrogatepass").encode(errors="surrogatepass")
        except UnicodeDecodeError as error:
            raise RequestError(f"{path} begins as {encoding} but is cut short or damaged ({error})") from None
    lines, seen = [], Counter[bytes]()
    for number, line in enumerate(data.splitlines(), 1):
        if line := _bare(line):
            digest = hashlib.sha256(line).digest()
            seen[digest] += 1
            lines.append(
                Line(number, ID_PREFIX + hashlib.sha256(b"%b%d" % (digest, seen[digest])).hexdigest()[:32], line)
            )
    return lines


def _bare(line: bytes) -> bytes:
    # Files joined with cat carry a byte order mark in the middle.
    return re.sub(rb"\A(\xef\xbb\xbf)+", b"", line).strip()


def _is_cut_short(text: bytes) -> bool:
    """Whether a run was killed in the middle of this row. An editor may leave a whole row without its line end."""
    if text.endswith((b"\n", b"\r")) or not ROW_OPENING.startswith(_bare(text)[: len(ROW_OPENING)]):
        return False
    try:
        json.JSONDecoder().raw_decode(_bare(text).decode(errors="replace"))
    except (ValueError, RecursionError):
        return True
    return False


def keep_finished(path: Path, lines: list[Line], model_name: str) -> set[str]:
    """Reduce an earlier run's output to its results, and return their ids. Failed lines then run again.

    A file that holds anything else is refused and left as it is.
    """
    if not path.is_file():
        return set()
    ids, kept, rows = {line.id for line in lines}, {}, path.read_bytes().splitlines(keepends=True)
    for number, text in enumerate(rows, 1):
        if not _bare(text) or _is_cut_short(text):
            continue
        try:
            row = orjson.loads(_bare(text))
            failed = isinstance(row["error"], dict) and "line" in row["error"] and row["response"] is None
            if failed and row["id"].startswith(ID_PREFIX):
                continue
            ours = row["id"] in ids and row["response"]["body"]["model"] == model_name
        except (ValueError, KeyError, TypeError, AttributeError):
            ours = False
        if not ours:
            raise RequestError(
                f"Line {number} of {path} is not a result of this input and model, so the run cannot resume. "
                "Choose another output file, or remove that line or the file."
            )
        kept[row["id"]] = _bare(text) + b"\n"
    if list(kept.values()) != rows:
        path = path.resolve()
        spare = path.with_name(f".{path.name}.{os.getpid()}")
        spare.write_bytes(b"".join(kept.values()))
        shutil.copymode(path, spare)
        spare.replace(path)
    return set(kept)
