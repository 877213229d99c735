"""Finds a short way to finish a grammar from where a matcher stands.

The matcher is a black box over single bytes, so this serves schemas, regexes, Lark grammars and tool
calls alike. A first walk closes whatever can be closed. Then each of its choices is tried another way,
for as long as the effort allows, and every shorter result is kept.
"""

import random
import string
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher

from .vocabulary import BYTES

CLOSERS = b'"}])'
# What opens something new comes last, since it is what can go on for ever.
PLAIN = b"a0n,: " + (string.ascii_lowercase + string.digits + string.ascii_uppercase).encode()
PLAIN += b".-_@/!#$%&'*+;<=>?^`|~\n\t([{"
RANKS = {letter: rank for rank, letter in enumerate(dict.fromkeys(CLOSERS + PLAIN))}
FILLERS = b"a0A@.:/-_ \n"
WIDE = 80  # more options than this are free text
RANDOM_WALKS = 8
ALTERNATIVES = 12  # tried at one choice


@lru_cache(1024)
def _options(mask: bytes, eos: int) -> tuple[int, ...]:
    """Best first. Escapes, and bytes that are not plain ASCII, count only where there is nothing else."""
    allowed = np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()
    controls = [letter for letter in allowed if letter >= BYTES and letter != eos]
    plain = sorted((letter for letter in allowed if letter in RANKS), key=RANKS.__getitem__)
    return tuple(controls + plain or [letter for letter in reversed(allowed) if letter != eos])


def completes(matcher: LLMatcher, tokens: list[int]) -> bool:
    trial = matcher.deep_copy()
    return trial.try_consume_tokens(tokens) == len(tokens) and trial.is_accepting()


class EndingSearch:
    def __init__(self, matcher: LLMatcher, eos: int, hints: Sequence[bytes], effort: int) -> None:
        """``effort`` counts the masks that may be computed, so a search's result never depends on the clock."""
        self._start, self._eos, self._hints, self._effort = matcher, eos, hints, effort

    def any(self, longest: int) -> list[int] | None:
        for seed in range(RANDOM_WALKS + 1):
            found = self._walk(self._start.deep_copy(), longest, random.Random(seed) if seed else None)
            if found is not None:
                return found
        return None

    def shorten(self, ending: list[int]) -> list[int]:
        matcher, at = self._start.deep_copy(), 0
        while at < len(ending) and self._effort > 0:
            for move in self._alternatives(matcher, ending[at]):
                other = matcher.deep_copy()
                other.consume_tokens(list(move))
                if (rest := self._walk(other, len(ending) - at - len(move) - 1, None)) is not None:
                    ending = [*ending[:at], *move, *rest]
            matcher.consume_token(ending[at])
            at += 1
        return ending

    def _alternatives(self, matcher: LLMatcher, taken: int) -> list[Sequence[int]]:
        options = _options(self._mask(matcher), self._eos)
        moves: list[Sequence[int]] = list(zip(options))
        if len(moves) > ALTERNATIVES:  # Of letters that lead to the same choices, the first stands for all.
            kinds: dict[bytes, Sequence[int]] = {}
            for move, after in self._peek(matcher, moves):
                kinds.setdefault(after, move)
            moves = list(kinds.values())
        hints = [hint for hint in self._hints if len(options) > 1 and hint[0] in options]
        return [move for move in moves if move[0] != taken][:ALTERNATIVES] + [h for h, _ in self._peek(matcher, hints)]

    def _walk(self, matcher: LLMatcher, longest: int, rng: random.Random | None) -> list[int] | None:
        letters: list[int] = []
        seen: set[bytes] = set()  # masks met since the last closer
        stale: set[bytes] = set()  # those of them from which no letter leads anywhere new
        while len(letters) <= longest and self._effort > 0 and not matcher.is_error():
            if matcher.is_accepting():
                return letters
            if forced := matcher.compute_ff_tokens():
                matcher.consume_tokens(forced)
                letters += forced
                if not set(CLOSERS).isdisjoint(forced):
                    seen, stale = set(), set()
                continue
            if not (options := _options(mask := self._mask(matcher), self._eos)):
                return None
            if len(options) > WIDE and options[0] < BYTES:
                # In free text a bracket closes nothing, and a quote only if it leads somewhere else.
                closes = any(after != mask for _, after in self._peek(matcher, [b'"']))
                options = tuple(letter for letter in (b'"' if closes else FILLERS) if letter in options) or options
            move: Sequence[int] = options[:1]
            if move[0] >= BYTES or move[0] in CLOSERS:
                seen, stale = set(), set()
            elif rng and (mask not in seen or mask in stale):
                seen.add(mask)
                move = [rng.choice(options)]
            elif mask in seen and mask not in stale:  # A loop, as in [a-z]+@: look for the way out.
                moves = [*zip(options), *self._hints]
                way_out = next((move for move, after in self._peek(matcher, moves) if after not in seen), None)
                move, stale = (move, stale | {mask}) if way_out is None else (way_out, stale)
            else:
                seen.add(mask)
            matcher.consume_tokens(list(move))
            letters += move
        return None

    def _peek(self, matcher: LLMatcher, moves: Iterable[Sequence[int]]) -> Iterator[tuple[Sequence[int], bytes]]:
        """The mask after each move that is allowed."""
        for move in moves:
            other = matcher.deep_copy()
            if other.try_consume_tokens(list(move)) == len(move):
                yield move, self._mask(other)

    def _mask(self, matcher: LLMatcher) -> bytes:
        self._effort -= 1
        return matcher.compute_bitmask()
