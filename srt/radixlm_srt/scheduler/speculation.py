"""Guesses a request's next tokens from what followed its last few earlier in its own text.

A draw depends only on the logits, the seed and the position. So a step draws at every drafted
position as if the draft were right, and the draws are kept as far as it was: the output is the one
that it would have been.
"""

from array import array

from ..common.messages import ID_BYTES

MOST_DRAFTED = 128  # tokens in a step
SEARCHED = 2**15  # the last so many tokens, which bounds the host's time

# How many of its last tokens a request must have had before, for a draft to be made.
FIRST_MATCH = 6
SHORTEST_MATCH = 3
LONGEST_MATCH = 48
BETTER_MATCH = 4  # times that length. Such a match, if there is one, is the better guide.
FORGETS_AFTER = 32  # tokens, after which a raised match falls by one
GOOD_DRAFT = 3  # accepted tokens, or all of a shorter draft


class Drafter:
    """Makes one request's drafts, and learns how long a match to ask for.

    A wrong draft costs a step's overlap, so each one raises the length that the next needs.
    """

    def __init__(self) -> None:
        self.match = FIRST_MATCH
        self._raised_at = 0  # the position at which `match` last rose, or began to fall back

    def propose(self, tokens: "array[int]", most: int) -> "array[int]":
        """Guess the ``most`` tokens after ``tokens``, or none if their ending is new."""
        if self.match > FIRST_MATCH and len(tokens) >= self._raised_at + FORGETS_AFTER:
            self.match -= 1
            self._raised_at = len(tokens)

        text = tokens[-SEARCHED:].tobytes()
        start = _after_last_copy(text, self.match)
        if start is None or most <= 0:
            return array("i")
        better_start = _after_last_copy(text, BETTER_MATCH * self.match)
        if better_start is not None:
            start = better_start
        following = array("i", text[start : start + ID_BYTES * most])
        return (following * most)[:most]  # Text that runs into the present is a loop.

    def learn(self, accepted: int, drafted: int, position: int) -> None:
        """Ask for a shorter match after a good draft, and for a longer one after a bad draft."""
        if accepted >= min(drafted, GOOD_DRAFT):
            self.match = max(self.match * 2 // 3, SHORTEST_MATCH)
        else:
            self.match = min(self.match * 3 // 2, LONGEST_MATCH)
            self._raised_at = position


def _after_last_copy(text: bytes, length: int) -> int | None:
    """The byte just after the latest earlier copy of the text's last ``length`` tokens, if any."""
    ending = text[-ID_BYTES * length :]
    search_end = len(text) - ID_BYTES
    while (at := text.rfind(ending, 0, search_end)) >= 0:
        if at % ID_BYTES == 0:
            return at + len(ending)
        search_end = at + len(ending) - 1  # Those bytes lay across tokens, so look further back.
    return None
