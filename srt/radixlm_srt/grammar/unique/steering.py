"""Turns down a token that would repeat an item of a unique array, or leave no other way on."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from typing import NamedTuple, Self

import numpy as np
from llguidance import LLMatcher

from ..vocabulary import BYTES, Vocabulary
from .marks import END_OF_NUMBER
from .places import Place
from .reader import Reader, Repeated
from .spelling import QUOTE

OPENERS = frozenset(b"[{")
CLOSERS = frozenset(b"]}")
NUMBER_STARTS = frozenset(bytes([letter]) for letter in b"-0123456789")
# The search tries these letters first, since they are the quickest way out of an item. The zero is
# last of all: after a point, any number of them leave the value as it was.
FIRST_TRIED = b"]},987654321"
SEARCH_ORDER = np.array(list(dict.fromkeys([*FIRST_TRIED, *range(BYTES - 1, -1, -1)])))
LONGEST_NUMBER = 40  # characters that the search writes of one
SEARCH_EFFORT = 1000  # moves for one token. This search runs on the scheduler's loop.


class Branch(NamedTuple):
    """A place that the search has reached."""

    reader: Reader
    written: int  # the letters that the matcher had taken by then
    moves: Iterator[bytes]  # those not yet tried from here


class Steering:
    """Follows one request's reply. The grammar must allow every token that it is shown."""

    def __init__(self, matcher: LLMatcher, roots: Sequence[Place], vocabulary: Vocabulary) -> None:
        """``matcher`` is of the marked grammar, over letters, and ``roots`` are its documents."""
        self.matcher = matcher
        self._roots = roots
        self._vocabulary = vocabulary
        self._reader: Reader | None = None  # None outside the documents that have unique arrays
        self._written = 0  # letters that the matcher has taken

    def deep_copy(self) -> Self:
        steering = copy(self)
        steering.matcher = self.matcher.deep_copy()
        return steering

    @property
    def may_repeat(self) -> bool:
        """Whether anything that the grammar allows next could be turned down."""
        return self._reader is not None and self._reader.may_repeat()

    @property
    def is_in_number(self) -> bool:
        return self._reader is not None and self._reader.unfinished[:1] in NUMBER_STARTS

    def narrow(self, mask: bytes, refused: int) -> bytes:
        """Take a token that was turned down out of a mask, with all that begin as badly.

        Hundreds of tokens begin with a quote, and each would otherwise cost a step to turn down.
        """
        allowed = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
        allowed[refused] = False
        heads = self._vocabulary.heads
        trial = self.deep_copy()
        head = heads[refused]
        for length, letter in enumerate(head, 1):
            if not trial.admit([letter]):
                allowed[np.flatnonzero(np.char.startswith(heads, head[:length]))] = False
                break
        return np.packbits(allowed, bitorder="little").tobytes()

    def admit(self, letters: list[int]) -> bool:
        """Move past some letters and return True, or else stay and return False."""
        start = self._written
        with suppress(Repeated, RecursionError):  # An item can be too deep to be compared.
            reader = self._read(letters)
            if reader is None or self._has_way_on(reader):
                self._reader = reader
                return True
        self._go_back_to(start)
        return False

    def _read(self, letters: list[int]) -> Reader | None:
        """Write letters, and return the reader after them. A document may begin or end in them."""
        reader = self._reader
        for run in _cut_at_brackets(letters):
            if reader is None and run[0] in OPENERS:
                reader = self._begin_document()
            self._write(run)
            if reader is not None:
                reader = reader.after(bytes(run))
                reader = None if reader.ended else reader
        return reader

    def _begin_document(self) -> Reader | None:
        """A reader for the document that the grammar begins here, if it has unique arrays."""
        probe = [self._vocabulary.probe_letter]
        if not self.matcher.try_consume_tokens(probe):
            return None
        number, _, _ = self.matcher.compute_ff_bytes().partition(END_OF_NUMBER)
        self.matcher.rollback(len(probe))
        return Reader(self._roots[int(number)])

    def _has_way_on(self, reader: Reader) -> bool:
        """Search, depth first, for text after which no item under way can be a repeat.

        If the effort runs out the answer is yes: a repeat is still turned down when it is written.
        """
        if not reader.may_repeat():
            return True
        start = self._written
        path = [Branch(reader, start, self._moves(reader))]
        for _ in range(SEARCH_EFFORT):
            branch = path[-1]
            self._go_back_to(branch.written)
            move = next(branch.moves, None)
            if move is None:
                path.pop()
                if not path:
                    return False
                continue
            with suppress(Repeated):
                reader = branch.reader.after(move)
                # Only a comma shows that a number has ended. The next item is not its concern.
                has_ended = bool(branch.reader.unfinished) and reader.awaits_item()
                if has_ended or not reader.may_repeat():
                    break
                self._write(list(move))
                path.append(Branch(reader, self._written, self._moves(reader)))
        self._go_back_to(start)
        return True

    def _moves(self, reader: Reader) -> Iterator[bytes]:
        """What the grammar allows next: the text that it forces, or else each single letter."""
        lexeme = reader.unfinished
        if len(lexeme) > LONGEST_NUMBER and not lexeme.startswith(QUOTE):
            return iter(())
        forced = list(self.matcher.compute_ff_bytes())
        if forced:
            # Forced text may run on past the document's end, so it is taken a bracket at a time.
            return iter([bytes(next(_cut_at_brackets(forced)))])
        mask = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(mask, bitorder="little").astype(bool)
        letters = SEARCH_ORDER[allowed[SEARCH_ORDER]].tolist()
        return (bytes([letter]) for letter in letters)

    def _write(self, letters: list[int]) -> None:
        self.matcher.consume_tokens(letters)
        self._written += len(letters)

    def _go_back_to(self, written: int) -> None:
        if written < self._written and not self.matcher.is_error():
            self.matcher.rollback(self._written - written)
            self._written = written


def _cut_at_brackets(letters: list[int]) -> Iterator[list[int]]:
    """Runs of letters, cut before each bracket that opens and after each that closes."""
    start = 0
    for at, letter in enumerate(letters):
        if letter in OPENERS and start < at:
            yield letters[start:at]
            start = at
        elif letter in CLOSERS:
            yield letters[start : at + 1]
            start = at + 1
    if start < len(letters):
        yield letters[start:]
