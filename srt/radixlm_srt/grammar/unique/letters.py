"""Shows steering as a matcher over letters, so that the search for an ending repeats no item."""

from typing import Self

import numpy as np

from .spelling import QUOTE
from .steering import Steering

# With more options than this the grammar is in a string, where only its end needs a trial.
MOST_TRIED = 40
AFTER_NUMBER = b"]},"


class SteeredLetters:
    """Has the methods of `LLMatcher` that `EndingSearch` and `Closer` call."""

    def __init__(self, steering: Steering, probe: int) -> None:
        self._steering = steering
        self._probe = probe
        self._stuck = False

    def deep_copy(self) -> Self:
        return type(self)(self._steering.deep_copy(), self._probe)

    def try_consume_tokens(self, letters: list[int]) -> int:
        """Takes all of the letters, or none."""
        is_allowed = self._steering.matcher.validate_tokens(letters) == len(letters)
        return len(letters) if is_allowed and self._steering.admit(letters) else 0

    def consume_tokens(self, letters: list[int]) -> None:
        if not self._steering.admit(letters):
            self._stuck = True

    def compute_ff_tokens(self) -> list[int]:
        return self._steering.matcher.compute_ff_tokens()

    def compute_bitmask(self) -> bytes:
        mask = np.frombuffer(self._steering.matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(mask, bitorder="little")
        allowed[self._probe] = False
        # A number ends as soon as it may. The search would rather add zeros to it for ever.
        ends = self._ends_of_number(allowed)
        if ends:
            allowed[:] = False
            allowed[ends] = True
        elif self._steering.may_repeat:
            options = np.flatnonzero(allowed).tolist()
            for letter in options if len(options) <= MOST_TRIED else QUOTE:
                if allowed[letter]:
                    allowed[letter] = self._admits(letter)
        return np.packbits(allowed, bitorder="little").tobytes()

    def _ends_of_number(self, allowed: np.ndarray) -> list[int]:
        if not self._steering.is_in_number:
            return []
        return [letter for letter in AFTER_NUMBER if allowed[letter] and self._admits(letter)]

    def _admits(self, letter: int) -> bool:
        return self._steering.deep_copy().admit([letter])

    def is_accepting(self) -> bool:
        return not self._stuck and self._steering.matcher.is_accepting()

    def is_error(self) -> bool:
        return self._stuck or self._steering.matcher.is_error()
