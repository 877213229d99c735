"""Encodes a large reply a little at a time.

One call of orjson holds the GIL until it ends, and a million logprobs as Python objects take half a
gigabyte. So a long list is encoded as it is made, and the reply is sent in pieces.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

import orjson

ITEMS_AT_ONCE = 64
CHUNK_BYTES = 2**18
HOLE = b"\0"  # No JSON text has this byte.

T = TypeVar("T")


class JsonList:
    """A list that is kept as JSON text. `encode` takes it anywhere in a value."""

    def __init__(self) -> None:
        self.pieces: list[bytes] = []  # of the text between the brackets

    def extend(self, items: Iterable[Any], at_once: int = ITEMS_AT_ONCE) -> None:
        remaining = iter(items)
        while some := list(islice(remaining, at_once)):
            pieces = encode(some)
            pieces[0] = (b"," if self.pieces else b"") + pieces[0].removeprefix(b"[")
            pieces[-1] = pieces[-1].removesuffix(b"]")
            self.pieces += pieces


def json_list(
    write: Callable[[T], Any], items: Sequence[T], at_once: int = ITEMS_AT_ONCE
) -> list[Any] | JsonList:
    """What ``write`` makes of each item: a plain list if they are no more than ``at_once``."""
    if len(items) <= at_once:
        return [write(item) for item in items]
    encoded = JsonList()
    encoded.extend(map(write, items), at_once)
    return encoded


def encode(value: Any) -> list[bytes]:
    """The pieces of a value's JSON text."""
    try:
        return [orjson.dumps(value)]
    except TypeError:  # It holds a `JsonList`.
        pass
    lists: list[JsonList] = []

    def leave_hole(encoded: JsonList) -> orjson.Fragment:
        lists.append(encoded)
        return orjson.Fragment(b"[%b]" % HOLE)

    first, *rest = orjson.dumps(value, default=leave_hole).split(HOLE)
    pieces = [first]
    for encoded, following in zip(lists, rest, strict=True):
        pieces += encoded.pieces
        pieces.append(following)
    return pieces


def in_chunks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Join pieces into chunks that are worth sending, and quick to copy."""
    gathered = []
    size = 0
    for piece in pieces:
        gathered.append(piece)
        size += len(piece)
        if size >= CHUNK_BYTES:
            yield b"".join(gathered)
            gathered = []
            size = 0
    if size:
        yield b"".join(gathered)
