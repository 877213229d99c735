"""Tokenises a program's text, which may follow ids that are already settled.

A long text is tokenised in cached chunks, so a beginning that calls share is read only once.
Text is only ever cut at the space between two words, and only where its own tokenisation has a
boundary, so the ids are those of the whole text. All text here is marked text (marks.py).
"""

from __future__ import annotations  # array[int] cannot be evaluated before Python 3.12.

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

WORD_GAP = re.compile(r"(?<=\S) (?=\w)")
MIN_CHUNK = 1024  # characters. A chunk goes on from there to the next gap between words.
MAX_CHUNK = 4 * MIN_CHUNK
LOOK_AHEAD = 64  # characters: enough to tell whether a token crosses a cut
CACHED_CHUNKS = 8192
READING_LOCKS = 64
ANCHORS = "\n\x01\u2603"  # characters that are unlikely to merge with the text after them


class Chunk(NamedTuple):
    """A piece of a text, with all that its ids depend on. This is the cache's key."""

    salt: str  # so that one tenant cannot time another's text
    start: TextStart
    text: str
    following: str  # the text just after it


class SplitText(NamedTuple):
    """A text whose beginning has been tokenised."""

    ids: array[int]
    rest: str
    rest_start: TextStart


class Continuations:
    """Tokenises texts through a cache of chunks. Several threads may use it at once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Each chunk's ids, or None if a token crosses its end. The least recently used is first.
        self._chunks: OrderedDict[Chunk, array[int] | None] = OrderedDict()
        self._cache_lock = threading.Lock()
        # Forks arrive together, each in a thread. One reads their document, and the others wait.
        self._reading_locks = [threading.Lock() for _ in range(READING_LOCKS)]

    def encode(self, text: str, start: TextStart, salt: str) -> array[int]:
        ids, rest, rest_start = self._encode_beginning(text, start, salt)
        (rest_ids,) = self.encode_each([rest], rest_start)
        return ids + rest_ids

    def split(self, text: str, start: TextStart, salt: str) -> SplitText:
        """Tokenise all but the last word, so that no further text can change the ids."""
        beginning = self._encode_beginning(text, start, salt)
        rest = beginning.rest
        gaps = list(WORD_GAP.finditer(rest, max(len(rest) - MIN_CHUNK, 0)))
        if not gaps:
            return beginning
        cut = gaps[-1].start()
        chunk = Chunk(salt, beginning.rest_start, text=rest[:cut], following=rest[cut:])
        (chunk_ids,) = self._encode_chunks([chunk])
        if chunk_ids is None:
            return beginning
        return SplitText(beginning.ids + chunk_ids, rest[cut:], rest_start="more")

    def encode_each(self, texts: Sequence[str], start: TextStart) -> list[array[int]]:
        """Tokenise short texts, without the cache."""
        if start == "more" and self._tokenizer.drops_first_space:
            return [self._encode_behind_anchor(text) for text in texts]
        encoded = self._tokenizer.encode(texts, add_special_tokens=start == "plain", marked=True)
        return [array("i", ids) for ids in encoded]

    def _encode_behind_anchor(self, text: str) -> array[int]:
        """Tokenise without the space that SentencePiece puts first: an anchor takes it instead."""
        for anchor in ANCHORS:
            anchor_ids, ids = self._tokenizer.encode(
                [anchor, anchor + text], add_special_tokens=False, marked=True
            )
            if ids[: len(anchor_ids)] == anchor_ids:
                return array("i", ids[len(anchor_ids) :])
        raise RequestError(
            f"This model's tokenizer cannot continue a text with {text[:20]!r}", "text"
        )

    def _encode_beginning(self, text: str, start: TextStart, salt: str) -> SplitText:
        """Tokenise as many whole chunks as end on a boundary between tokens."""
        chunks = list(_cut_into_chunks(text, start, salt))
        ids_of = self._look_up_or_encode(chunks)
        ids = array("i")
        length = 0
        for chunk in chunks:
            chunk_ids = ids_of[chunk]
            if chunk_ids is None:
                break
            ids += chunk_ids
            length += len(chunk.text)
            start = "more"
        return SplitText(ids, text[length:], start)

    def _look_up_or_encode(self, chunks: Sequence[Chunk]) -> dict[Chunk, array[int] | None]:
        known = self._look_up(chunks)
        missing = [chunk for chunk in chunks if chunk not in known]
        if not missing:
            return known
        with self._reading_locks[hash(missing[0]) % READING_LOCKS]:
            known |= self._look_up(missing)  # Another thread may have read them meanwhile.
            missing = [chunk for chunk in missing if chunk not in known]
            encoded = dict(zip(missing, self._encode_chunks(missing), strict=True))
            self._keep(encoded)
        return known | encoded

    def _encode_chunks(self, chunks: Sequence[Chunk]) -> list[array[int] | None]:
        """Each chunk's ids, or None for a chunk whose end is no boundary between tokens."""
        wholes: list[array[int]] = []
        for start, group in groupby(chunks, key=lambda chunk: chunk.start):
            wholes += self.encode_each([chunk.text + chunk.following for chunk in group], start)
        tails = self.encode_each([chunk.following for chunk in chunks], "more")
        return [_without_tail(whole, tail) for whole, tail in zip(wholes, tails, strict=True)]

    def _look_up(self, chunks: Sequence[Chunk]) -> dict[Chunk, array[int] | None]:
        with self._cache_lock:
            known = {chunk: self._chunks[chunk] for chunk in chunks if chunk in self._chunks}
            for chunk in known:
                self._chunks.move_to_end(chunk)
            return known

    def _keep(self, encoded: dict[Chunk, array[int] | None]) -> None:
        with self._cache_lock:
            self._chunks.update(encoded)
            while len(self._chunks) > CACHED_CHUNKS:
                self._chunks.popitem(last=False)


def _cut_into_chunks(text: str, start: TextStart, salt: str) -> Iterator[Chunk]:
    """Cut chunks off the text, until too little is left or no gap between words is in reach."""
    at = 0
    while gap := WORD_GAP.search(text, at + MIN_CHUNK, at + MAX_CHUNK):
        end = gap.start()
        if end + LOOK_AHEAD >= len(text):
            return
        yield Chunk(salt, start, text=text[at:end], following=text[end : end + LOOK_AHEAD])
        at = end
        start = "more"


def _without_tail(whole: array[int], tail: array[int]) -> array[int] | None:
    """The ids before ``tail``, or None if ``whole`` does not end with it."""
    if tail and whole[-len(tail) :] == tail:
        return whole[: -len(tail)]
    return None
