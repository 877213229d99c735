"""Marked text: a prompt in which some spellings of control tokens are known to be only text.

A mark stands inside such a spelling, so the tokenizer does not find the token there. It drops the
marks just afterwards, and the model sees the characters as they were given.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

# It is all digits, which a template's tojson, upper, escape and string all leave alone. Its first
# does not occur again, so the digits next to a mark cannot shift it.
MARK = "97305184620481537026"
SEARCHED_AT_ONCE = 2**16  # characters. One search holds the GIL.


def as_marked(text: str) -> str:
    """Marked text for raw text, whose control tokens all stay control."""
    return text.replace(MARK, MARK[0] + MARK + MARK[1:])


def unmarked(marked: str) -> str:
    return marked.replace(MARK, "")


def marked_after(marked: str, count: int) -> str:
    """What follows the first ``count`` characters, among which marks are not counted."""
    at = 0
    while 0 <= (mark := marked.find(MARK, at)) <= at + count:
        count -= mark - at
        at = mark + len(MARK)
    return marked[at + count :]


class Spellings:
    """Finds any of some strings in a text, at a cost that does not grow with their number."""

    def __init__(self, spellings: Iterable[str]) -> None:
        ordered = sorted(set(spellings))
        self._longest = max(map(len, ordered), default=0)
        self._pattern = re.compile(_trie_pattern(ordered) if ordered else "(?!)")

    def starts(self, text: str) -> Iterator[int]:
        """Each place where one begins, even inside another."""
        for begin in range(0, len(text), SEARCHED_AT_ONCE):
            end = begin + SEARCHED_AT_ONCE
            at = begin
            while found := self._pattern.search(text, at, end + self._longest):
                if found.start() >= end:
                    break
                yield found.start()
                at = found.start() + 1

    def count(self, text: str) -> int:
        return sum(1 for _ in self.starts(text))

    def make_up(self, text: str) -> bool:
        """Whether the text has nothing else but whitespace."""
        return len(text) <= SEARCHED_AT_ONCE and not self._pattern.sub("", text).strip()


def _trie_pattern(ordered: list[str]) -> str:
    """A pattern for the shortest of some sorted strings, which reads what they share only once."""
    if not ordered[0]:
        return ""
    if len(ordered) == 1:
        return re.escape(ordered[0])
    branches = []
    for first, group in groupby(ordered, key=lambda spelling: spelling[0]):
        rests = [spelling[1:] for spelling in group]
        branches.append(re.escape(first) + _trie_pattern(rests))
    return f"(?:{'|'.join(branches)})"
