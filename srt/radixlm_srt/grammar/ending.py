"""Finds a short way to finish a grammar from where a matcher stands.

The matcher is a black box over letters (single bytes and control tokens), so one search serves
schemas, regexes, Lark grammars and tool calls. A first walk closes whatever can be closed. Then
each of its choices is tried another way, for as long as the effort allows, and every shorter
result is kept.
"""

import math
import random
import string
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from time import perf_counter

import numpy as np
from llguidance import LLMatcher

from .hints import Tag
from .pace import TooSlowError
from .unique.letters import SteeredLetters
from .vocabulary import BYTES

Letters = LLMatcher | SteeredLetters
Move = Sequence[int]  # letters that are written together: a single one, or a whole hint

QUOTE = b'"'
SLASH = ord("/")
CLOSERS = b'"}])'
# The plain letters, best first. What opens something new is last, since it can go on for ever.
PREFERENCE = (
    CLOSERS
    + b"a0n,: "
    + (string.ascii_lowercase + string.digits + string.ascii_uppercase).encode()
    + b".-_@/!#$%&'*+;<=>?^`|~\n\t"
    + b"([{"
)
RANKS = {letter: rank for rank, letter in enumerate(dict.fromkeys(PREFERENCE))}
FILLERS = b"a0A@.:/-_ \n"  # the letters worth trying in free text
FREE_TEXT_OPTIONS = 80  # Where there are more options than this, the grammar is in free text.
RANDOM_WALKS = 8  # tried if the first walk fails
ALTERNATIVES = 12  # tried at one choice
STEERED_MASK_COST = 40  # in plain masks, since each letter in it is tried for a repeat
CACHED_MASKS = 1024


def completes(matcher: Letters, tokens: list[int]) -> bool:
    """Whether the tokens would finish the grammar. The matcher stays where it is."""
    trial = matcher.deep_copy()
    return trial.try_consume_tokens(tokens) == len(tokens) and trial.is_accepting()


class Trail:
    """The masks that a walk has met since it last closed something. One met twice is a loop."""

    def __init__(self) -> None:
        self.seen: set[bytes] = set()
        self.stale: set[bytes] = set()  # those of them from which no move leads anywhere new

    def clear(self) -> None:
        self.seen.clear()
        self.stale.clear()


class EndingSearch:
    """A search from one position, with one allowance of effort for `find` and `shorten`."""

    def __init__(
        self,
        matcher: Letters,
        eos: int,
        hints: Sequence[bytes],
        effort: int,
        deadline: float = math.inf,
    ) -> None:
        """``effort`` counts the masks that may be computed, so no result depends on the clock.

        Once `perf_counter` passes ``deadline`` there is no result: TooSlowError is raised.
        """
        self._deadline = deadline
        self._start = matcher
        self._eos = eos
        self._hints = hints
        self._tags = [hint for hint in hints if isinstance(hint, Tag)]
        self._effort = effort

    def find(self, longest: int) -> list[int] | None:
        """Any ending of at most ``longest`` letters, or None if none was found."""
        for attempt in range(RANDOM_WALKS + 1):
            rng = random.Random(attempt) if attempt else None
            ending = self._walk(self._start.deep_copy(), longest, rng)
            if ending is not None:
                return ending
        return None

    def shorten(self, ending: list[int]) -> list[int]:
        """Go along an ending, and at each letter look for a shorter way to finish from there."""
        if isinstance(self._start, SteeredLetters):
            self._effort //= STEERED_MASK_COST
        matcher = self._start.deep_copy()
        at = 0
        while at < len(ending) and self._effort > 0:
            for move in self._alternatives(matcher, taken=ending[at]):
                trial = matcher.deep_copy()
                trial.consume_tokens(list(move))
                length_to_beat = len(ending) - at - len(move)
                rest = self._walk(trial, longest=length_to_beat - 1, rng=None)
                if rest is not None:
                    ending = [*ending[:at], *move, *rest]
            matcher.consume_tokens([ending[at]])
            at += 1
        return ending

    def _alternatives(self, matcher: Letters, taken: int) -> list[Move]:
        """The moves worth trying in place of the letter ``taken``."""
        options = _options(self._mask(matcher), self._eos)
        moves = _as_moves(options)
        if len(moves) > ALTERNATIVES:
            moves = self._one_of_each_kind(matcher, moves)
        alternatives = [move for move in moves if move[0] != taken][:ALTERNATIVES]
        if len(options) > 1:
            hints = [hint for hint in self._hints if hint[0] in options]
            alternatives += [hint for hint, _ in self._peek(matcher, hints)]
        return alternatives

    def _one_of_each_kind(self, matcher: Letters, moves: list[Move]) -> list[Move]:
        """Of the moves that lead to the same mask, keep the first to stand for all."""
        first_to: dict[bytes, Move] = {}
        for move, next_mask in self._peek(matcher, moves):
            first_to.setdefault(next_mask, move)
        return list(first_to.values())

    def _walk(self, matcher: Letters, longest: int, rng: random.Random | None) -> list[int] | None:
        """Move the matcher on until it accepts, never going back. Returns the letters written."""
        letters: list[int] = []
        trail = Trail()
        while len(letters) <= longest and self._effort > 0 and not matcher.is_error():
            if matcher.is_accepting():
                return letters
            move = matcher.compute_ff_tokens()  # what the grammar forces, if anything
            if not move:
                move = list(self._choose(matcher, trail, rng))
            elif not set(CLOSERS).isdisjoint(move):
                trail.clear()
            if not move:
                return None
            matcher.consume_tokens(move)
            letters += move
        return None

    def _choose(self, matcher: Letters, trail: Trail, rng: random.Random | None) -> Move:
        """The next move where the grammar leaves a choice. It is empty at a dead end."""
        mask = self._mask(matcher)
        options = _options(mask, self._eos)
        if not options:
            return ()
        if len(options) > FREE_TEXT_OPTIONS and options[0] < BYTES:
            options = self._free_text_options(matcher, mask, options)
        best = options[0]

        if best >= BYTES and options[1:] == (SLASH,):  # After "<", the token would open a tag.
            return (SLASH,)
        if best >= BYTES or best in CLOSERS:  # A control token counts as closing something too.
            trail.clear()
            return (best,)
        if mask in trail.stale:
            for tag, next_mask in self._peek(matcher, self._tags):
                if next_mask != mask:
                    return tag
        elif mask in trail.seen:
            way_out = self._way_out_of_loop(matcher, options, trail)
            if way_out is not None:
                return way_out
            trail.stale.add(mask)
            return (best,)
        trail.seen.add(mask)
        return (best if rng is None else rng.choice(options),)

    def _free_text_options(
        self, matcher: Letters, mask: bytes, options: tuple[int, ...]
    ) -> tuple[int, ...]:
        """Narrow the options in free text to the quote that ends it, or else to a few fillers.

        A bracket closes nothing there, and a quote only if it leads somewhere else.
        """
        quote_closes = any(next_mask != mask for _, next_mask in self._peek(matcher, [QUOTE]))
        wanted = QUOTE if quote_closes else FILLERS
        narrowed = tuple(letter for letter in wanted if letter in options)
        return narrowed or options

    def _way_out_of_loop(
        self, matcher: Letters, options: tuple[int, ...], trail: Trail
    ) -> Move | None:
        """The first move that leads to a new mask, as the @ does in ``[a-z]+@``."""
        for move, next_mask in self._peek(matcher, [*_as_moves(options), *self._hints]):
            if next_mask not in trail.seen:
                return move
        return None

    def _peek(self, matcher: Letters, moves: Iterable[Move]) -> Iterator[tuple[Move, bytes]]:
        """Each move that is allowed, with the mask after it. Effort is spent only as it is read."""
        for move in moves:
            trial = matcher.deep_copy()
            if trial.try_consume_tokens(list(move)) == len(move):
                yield move, self._mask(trial)

    def _mask(self, matcher: Letters) -> bytes:
        if perf_counter() > self._deadline:
            raise TooSlowError
        self._effort -= 1
        return matcher.compute_bitmask()


@lru_cache(CACHED_MASKS)
def _options(mask: bytes, eos: int) -> tuple[int, ...]:
    """The letters worth trying among those that a mask allows, best first.

    Escapes, and bytes that are not plain ASCII, count only where there is nothing else.
    """
    bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
    allowed = [letter for letter in np.flatnonzero(bits).tolist() if letter != eos]
    controls = [letter for letter in allowed if letter >= BYTES]
    plain = sorted((letter for letter in allowed if letter in RANKS), key=RANKS.__getitem__)
    if controls or plain:
        return (*controls, *plain)
    return tuple(reversed(allowed))


def _as_moves(letters: Iterable[int]) -> list[Move]:
    return [(letter,) for letter in letters]
