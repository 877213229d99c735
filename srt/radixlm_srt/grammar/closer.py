"""Enforces close_within_budget: a request can always finish its grammar in the tokens left."""

from time import perf_counter

from .compiled import LONGEST_ENDING, Compiled
from .ending import EndingSearch, completes
from .pace import TooSlowError
from .vocabulary import Vocabulary

EFFORT_PER_TOKEN = 3000  # masks


class Closer:
    """Holds an ending that fits the budget, and admits a token only if it finds the next ending."""

    def __init__(self, compiled: Compiled, vocabulary: Vocabulary) -> None:
        assert compiled.letters is not None and compiled.shortest is not None
        self._matcher = compiled.letters.deep_copy()
        self._hints = compiled.hints
        self._vocabulary = vocabulary
        self.ending = compiled.shortest  # in tokens
        self._ending_letters = vocabulary.spell_all(self.ending)

    def admit(self, token: int, room: int, deadline: float) -> bool:
        """Whether the grammar can be finished after ``token``, in ``room`` more tokens.

        The token is consumed either way, so after a refusal only `ending` may be used.
        Raises TooSlowError once `perf_counter` has passed ``deadline``.
        """
        if perf_counter() > deadline:
            raise TooSlowError
        letters = self._vocabulary.spell(token)
        self._matcher.consume_tokens(letters)
        if self.ending and self.ending[0] == token:
            self.ending = self.ending[1:]
            self._ending_letters = self._ending_letters[len(letters) :]
            return True
        # Within a string, the ending that served before still does.
        if len(self.ending) <= room and completes(self._matcher, self._ending_letters):
            return True

        eos = self._vocabulary.eos_letter
        search = EndingSearch(self._matcher, eos, self._hints, EFFORT_PER_TOKEN, deadline)
        found: list[int] | None
        if self._ending_letters[: len(letters)] == letters:  # The same text, in other tokens.
            found = self._ending_letters[len(letters) :]
        else:
            found = search.find(LONGEST_ENDING)
        if found is None:
            return False
        return self._adopt(found, room) or self._adopt(search.shorten(found), room)

    def has_failed(self) -> bool:
        """Whether the lexer is spoilt, in which case a refusal says nothing about the token."""
        self._matcher.compute_bitmask()  # An error that another copy met shows only in use.
        return self._matcher.is_error()

    def _adopt(self, letters: list[int], room: int) -> bool:
        """Make these letters the ending, if their tokens fit."""
        tokens = self._vocabulary.tokenize(letters)
        if tokens is None or len(tokens) > room:
            return False
        self.ending = tokens
        self._ending_letters = letters
        return True
