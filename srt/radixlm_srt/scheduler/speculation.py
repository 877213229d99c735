"""Guesses a request's next tokens from what followed its last few earlier in its own text.

A draw depends only on the logits, the seed and the position. So a step draws at every drafted position as if
the draft were right, and the draws are kept as far as it was: the output is the one that it would have been.
"""

from array import array

MOST_REQUESTS = 16  # A larger batch keeps the device busy without drafts.
MOST_DRAFTED = 128  # tokens in a step
SEARCH_EVERY = 8  # steps, while nothing is drafted. A small model's step would feel a search in each.
SEARCHED = 2**15  # the last so many tokens, which bounds the host's time
FIRST_MATCH, SHORTEST_MATCH, LONGEST_MATCH = 6, 3, 48
FORGETS_AFTER = 32  # tokens, after which a raised match falls by one


class Drafter:
    """A wrong draft costs a step's overlap, so each one raises the length of match that the next needs."""

    def __init__(self) -> None:
        self.match, self._raised_at = FIRST_MATCH, 0

    def propose(self, tokens: "array[int]", most: int) -> "array[int]":
        if self.match > FIRST_MATCH and len(tokens) >= self._raised_at + FORGETS_AFTER:
            self.match, self._raised_at = self.match - 1, len(tokens)
        text, start = tokens[-SEARCHED:].tobytes(), -1
        for length in (self.match, 4 * self.match):  # A longer match, if there is one, is the better guide.
            if (found := _after_last(text, text[-4 * length :])) < 0:
                break
            start = found
        if start < 0 or most <= 0:
            return array("i")
        following = array("i", text[start : start + 4 * most])
        return (following * most)[:most]  # Text that runs into the present is a loop.

    def learn(self, accepted: int, drafted: int, position: int) -> None:
        if accepted >= min(drafted, 3):
            self.match = max(self.match * 2 // 3, SHORTEST_MATCH)
        else:
            self.match, self._raised_at = min(self.match * 3 // 2, LONGEST_MATCH), position


def _after_last(text: bytes, ending: bytes) -> int:
    """Where the last earlier copy of the text's ending ends, or -1."""
    end = len(text) - 4
    while (at := text.rfind(ending, 0, end)) > 0 and at % 4:
        end = at + len(ending) - 1
    return at if at < 0 else at + len(ending)
