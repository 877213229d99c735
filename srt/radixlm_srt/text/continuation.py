"""Tokenises a program's text: after ids that are settled, and without reading a shared beginning twice.

Text is only ever cut at the space between two words, and only where its own tokenisation has a boundary.
"""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from ..common.errors import RequestError
from .tokenizer import Tokenizer

# Text begins a plain prompt, begins a chat (whose template writes BOS), or follows other tokens.
TextStart = Literal["plain", "chat", "more"]


class Chunk(NamedTuple):
    salt: str  # so that one tenant cannot time another's text
    start: TextStart
    text: str
    following: str  # enough to tell whether a token crosses the cut


WORD_GAP = re.compile(r"(?<=\S) (?=\w)")
CHUNK = 1024  # characters, up to the next gap
LOOK_AHEAD = 64
CACHED_CHUNKS = 8192


class Continuations:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._chunks: OrderedDict[Chunk, array[int] | None] = OrderedDict()
        self._cache_lock = threading.Lock()
        # Forks arrive together, each in a thread: one reads their document, and the others wait for it.
        self._reading = [threading.Lock() for _ in range(64)]

    def encode(self, text: str, start: TextStart, salt: str) -> "array[int]":
        ids, rest, start = self._beginning(text, start, salt)
        return ids + self.encode_each([rest], start)[0]

    def split(self, text: str, start: TextStart, salt: str) -> "tuple[array[int], str, TextStart]":
        """The ids of all but the last word, which no further text can change; and the rest, with how it starts."""
        ids, rest, start = self._beginning(text, start, salt)
        if gaps := [gap.start() for gap in WORD_GAP.finditer(rest, max(len(rest) - CHUNK, 0))]:
            (head,) = self._read([Chunk(salt, start, rest[: gaps[-1]], rest[gaps[-1] :])])
            if head is not None:
                return ids + head, rest[gaps[-1] :], "more"
        return ids, rest, start

    def encode_each(self, texts: Sequence[str], start: TextStart) -> "list[array[int]]":
        if start == "more" and self._tokenizer.drops_first_space:
            # Such a tokenizer would put a space first, so the text goes behind a character that takes it.
            return [self._behind_anchor(text) for text in texts]
        return [array("i", ids) for ids in self._tokenizer.encode(texts, start == "plain", together=True)]

    def _behind_anchor(self, text: str) -> "array[int]":
        for anchor in "\n\x01\u2603":
            lead, ids = self._tokenizer.encode([anchor, anchor + text], False)
            if ids[: len(lead)] == lead:
                return array("i", ids[len(lead) :])
        raise RequestError(f"This model's tokenizer cannot continue a text with {text[:20]!r}", "text")

    def _beginning(self, text: str, start: TextStart, salt: str) -> "tuple[array[int], str, TextStart]":
        chunks = list(_chunks(text, start, salt))
        known = self._cached(chunks)
        if missing := [chunk for chunk in chunks if chunk not in known]:
            with self._reading[hash(missing[0]) % len(self._reading)]:
                known |= self._cached(missing)
                missing = [chunk for chunk in missing if chunk not in known]
                known |= self._keep(dict(zip(missing, self._read(missing), strict=True)))
        ids, at = array("i"), 0
        for chunk in chunks:
            if (own := known[chunk]) is None:
                break
            ids += own
            at, start = at + len(chunk.text), "more"
        return ids, text[at:], start

    def _read(self, chunks: Sequence[Chunk]) -> "list[array[int] | None]":
        """None for a chunk whose end is no boundary between tokens."""
        wholes: list[array[int]] = []
        for start, group in groupby(chunks, lambda chunk: chunk.start):
            wholes += self.encode_each([chunk.text + chunk.following for chunk in group], start)
        tails = self.encode_each([chunk.following for chunk in chunks], "more")
        pairs = zip(wholes, tails, strict=True)
        return [whole[: -len(tail)] if tail and whole[-len(tail) :] == tail else None for whole, tail in pairs]

    def _cached(self, chunks: Sequence[Chunk]) -> "dict[Chunk, array[int] | None]":
        with self._cache_lock:
            known = {chunk: self._chunks[chunk] for chunk in chunks if chunk in self._chunks}
            for chunk in known:
                self._chunks.move_to_end(chunk)
            return known

    def _keep(self, new: "dict[Chunk, array[int] | None]") -> "dict[Chunk, array[int] | None]":
        with self._cache_lock:
            self._chunks.update(new)
            while len(self._chunks) > CACHED_CHUNKS:
                self._chunks.popitem(last=False)
        return new


def _chunks(text: str, start: TextStart, salt: str) -> Iterator[Chunk]:
    at = 0
    while (gap := WORD_GAP.search(text, at + CHUNK, at + 4 * CHUNK)) and gap.start() + LOOK_AHEAD < len(text):
        end = gap.start()
        yield Chunk(salt, start, text[at:end], text[end : end + LOOK_AHEAD])
        at, start = end, "more"
