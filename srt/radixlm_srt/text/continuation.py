"""Tokenises a program's text: after ids that are settled, and without reading a shared beginning twice.

Text is only ever cut at the space between two words, and only where its own tokenisation has a boundary.
"""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Literal

from .tokenizer import Tokenizer

# Text begins a plain prompt, begins a chat (whose template writes BOS), or follows other tokens.
Start = Literal["plain", "chat", "more"]
Key = tuple[str, Start, str, str]

WORD_GAP = re.compile(r"(?<=[\w.,:;?!]) (?=\w)")  # not after a special token, where SentencePiece adds a space
CHUNK = 512  # characters, up to the next gap
LOOK_AHEAD = 64
CACHED_CHUNKS = 16_384


class Continuations:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._chunks: OrderedDict[Key, array[int]] = OrderedDict()
        self._cache_lock = threading.Lock()
        # Forks arrive together, each in a thread: one reads their document, and the others wait for it.
        self._reading = [threading.Lock() for _ in range(64)]

    def encode(self, text: str, start: Start, salt: str) -> "array[int]":
        ids, rest, start = self.split(text, start, salt) if len(text) > 2 * CHUNK else (array("i"), text, start)
        return ids + self.encode_rest(rest, start)

    def split(self, text: str, start: Start, salt: str) -> "tuple[array[int], str, Start]":
        """The ids of all but the last words, which no further text can change; and the rest, with how it starts."""
        ids, at, chunks = array("i"), 0, list(_chunks(text, start, salt))
        for i, (key, end) in enumerate(chunks):
            if (known := self._cached(key)) is None:
                with self._reading[hash(key) % len(self._reading)]:
                    if (known := self._cached(key)) is None:
                        return self._read(ids, text, at, start, chunks[i:])
            ids += known
            at, start = end, "more"
        return self._read(ids, text, at, start, [])

    def encode_rest(self, text: str, start: Start) -> "array[int]":
        return array("i", self._encode(text, start)[0])

    def _read(
        self, ids: "array[int]", text: str, at: int, start: Start, chunks: Sequence[tuple[Key, int]]
    ) -> "tuple[array[int], str, Start]":
        new, ends = self._encode(text[at:], start)
        counts = {at + end: count for count, end in enumerate(ends, 1)}  # of the tokens before each boundary
        first = 0
        with self._cache_lock:
            for key, end in chunks:
                if end not in counts:
                    break
                self._chunks[key], first = array("i", new[first : counts[end]]), counts[end]
            while len(self._chunks) > CACHED_CHUNKS:
                self._chunks.popitem(last=False)
        gaps = [gap.start() for gap in WORD_GAP.finditer(text, max(at, len(text) - CHUNK)) if gap.start() in counts]
        if not gaps:
            return ids, text[at:], start
        return ids + array("i", new[: counts[gaps[-1]]]), text[gaps[-1] :], "more"

    def _cached(self, key: Key) -> "array[int] | None":
        with self._cache_lock:
            if key in self._chunks:
                self._chunks.move_to_end(key)
            return self._chunks.get(key)

    def _encode(self, text: str, start: Start) -> tuple[list[int], list[int]]:
        """The ids, and where in the text each ends."""
        if start == "more" and self._tokenizer.drops_first_space:
            # Such a tokenizer would put a space first, so the text goes behind a character that takes it.
            for anchor in "\n\x01\u2603":
                lead = self._tokenizer.encode([anchor], False)[0]
                ids, ends = self._tokenizer.encode_with_ends(anchor + text, False)
                if ids[: len(lead)] == lead:
                    return ids[len(lead) :], [end - 1 for end in ends[len(lead) :]]
        return self._tokenizer.encode_with_ends(text, start == "plain")


def _chunks(text: str, start: Start, salt: str) -> Iterator[tuple[Key, int]]:
    """The salt is in the key, so that one tenant cannot time another's text."""
    at = 0
    while (gap := WORD_GAP.search(text, at + CHUNK, at + 4 * CHUNK)) and gap.start() + LOOK_AHEAD < len(text):
        end = gap.start()
        yield (salt, start, text[at:end], text[end : end + LOOK_AHEAD]), end
        at, start = end, "more"
