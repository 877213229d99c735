"""Reads a batch's input, and gives each line the id by which a later run knows its result.

Users keep outputs that hold these ids, so the way that a version's are made must never change.
"""

import codecs
import hashlib
import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from ..api.body import parse_json
from ..common.errors import RequestError

ID_PREFIX = "batch_req_"  # Version 1's ids have only this before their digits.
VERSION_PREFIX = ID_PREFIX + "v2_"
ID_DIGITS = 32


class Line(NamedTuple):
    """A line of the input that is not blank."""

    number: int  # from 1, blank lines included
    id: str
    custom_id: str | None  # None if it has none, or one that is no string
    data: bytes


def read_lines(path: Path) -> list[Line]:
    lines = []
    copies = Counter[bytes]()
    for number, text in enumerate(_read_as_utf8(path).splitlines(), 1):
        data = bare(text)
        if not data:
            continue
        custom_id, meaning = _read_request(data)
        digest = hashlib.sha256(meaning).digest()
        copies[digest] += 1
        line_id = VERSION_PREFIX + _digits(digest, copy=copies[digest])
        lines.append(Line(number, line_id, custom_id, data))
    return lines


def version_1_ids(line: Line) -> set[str]:
    """The ids that a valid line may have had in version 1, which hashed its very text.

    The line may have been reformatted since, so the spellings of Python and of jq are tried too.
    """
    request = parse_json(line.data)
    texts = [line.data]
    for separators in ((", ", ": "), (",", ":")):
        for ensure_ascii in (True, False):
            text = json.dumps(request, separators=separators, ensure_ascii=ensure_ascii)
            texts.append(text.encode())
    return {ID_PREFIX + _digits(hashlib.sha256(text).digest(), copy=1) for text in texts}


def bare(text: bytes) -> bytes:
    """Strip a line of blanks, and of the byte order mark that cat leaves where it joins files."""
    return text.removeprefix(codecs.BOM_UTF8).strip()


def _read_as_utf8(path: Path) -> bytes:
    """Read a file in any of JSON's encodings. A bad byte of UTF-8 stays, to fail its line alone."""
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data), errors="surrogateescape")
    except UnicodeDecodeError as error:
        raise RequestError(f"{path} is cut short or damaged ({error})") from None
    return text.encode(errors="surrogateescape")


def _read_request(data: bytes) -> tuple[str | None, bytes]:
    """A line's custom_id, and a text that is the same for every way to write its request."""
    try:
        request = parse_json(data)
    except RequestError:  # Running the line will report it.
        return None, data
    custom_id = request.get("custom_id")
    meaning = json.dumps(_canonical(request)).encode()
    return (custom_id if isinstance(custom_id, str) else None), meaning


def _canonical(value: Any, keeps_order: bool = False) -> Any:
    """Sort keys, and make 1 of 1.0. A schema's properties keep the order they are generated in."""
    if isinstance(value, dict):
        names = value if keeps_order else sorted(value)
        return {name: _canonical(value[name], keeps_order=name == "properties") for name in names}
    if isinstance(value, list):
        return [_canonical(member) for member in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _digits(digest: bytes, copy: int) -> str:
    """Tell apart the copies of a line, which have one digest."""
    return hashlib.sha256(b"%b%d" % (digest, copy)).hexdigest()[:ID_DIGITS]
