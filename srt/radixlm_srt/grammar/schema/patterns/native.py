"""Rewrites patterns that llguidance does not take, and asks it about those that it does.

llguidance intersects the patterns in an allOf. It has no look-around and cannot negate one.
"""

import json
import math
from contextlib import suppress
from itertools import takewhile

from llguidance import LLMatcher

from ..limits import Budget, Schema, UnenforceableError
from ..probe import UNSATISFIABLE, byte_matcher, grammar_for, objection
from .automaton import automaton_for
from .elimination import pattern_for
from .parser import parse
from .quotes import with_exact_quotes
from .tree import START, Ahead, LookAroundError, Regex, Sequence, searched, write

MAX_BEGINNINGS = 128  # of texts, that are followed to count them


def is_native(pattern: str) -> bool:
    """Whether llguidance takes a pattern as it is."""
    return not objection({"type": "string", "pattern": pattern})


def all_of_patterns(patterns: list[str]) -> Schema:
    """The keywords for a string that matches every pattern."""
    if len(patterns) == 1:
        return {"pattern": patterns[0]}
    return {"allOf": [{"pattern": pattern} for pattern in patterns]} if patterns else {}


class Patterns:
    """The patterns of one schema. `re` never runs one: it can backtrack while it holds the GIL."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._native: dict[tuple[str, bool], list[str]] = {}
        self._matchers: dict[str, LLMatcher] = {}

    def tree(self, pattern: str, holds: bool = True) -> Regex:
        """An assertion, at the start of a text, that it has a match or has none."""
        return Ahead(searched(parse(pattern, self._budget)), holds)

    def flatten(self, regex: Regex) -> str:
        """A native pattern for the texts that begin with a match."""
        return pattern_for(automaton_for(regex, self._budget), self._budget)

    def native(self, pattern: str, holds: bool = True) -> list[str]:
        """Native patterns that all match just where this one does, or just where it does not."""
        if (pattern, holds) not in self._native:
            self._budget.check()
            self._native[pattern, holds] = self._rewrite(pattern, holds)
        return self._native[pattern, holds]

    def _rewrite(self, pattern: str, holds: bool) -> list[str]:
        if not holds:
            parts = [self.flatten(self.tree(pattern, holds=False))]
        elif is_native(pattern):
            return [pattern]
        else:
            parts = self._split(parse(pattern, self._budget))
        for part in parts:
            self._budget.check()
            reason = objection({"type": "string", "pattern": part})
            if reason and not reason.startswith(UNSATISFIABLE):
                raise UnenforceableError(f"is too much for the regex engine: {reason}")
        return parts

    def _split(self, regex: Regex) -> list[str]:
        """Make each leading look-ahead a pattern of its own: together they would multiply."""
        parts = list(regex.parts) if isinstance(regex, Sequence) else [regex]
        leading = list(takewhile(lambda part: part == START or isinstance(part, Ahead), parts))
        if START not in leading:
            return [self._write(regex)]
        aheads = [part for part in leading if isinstance(part, Ahead)]
        pieces = [ahead.part if ahead.holds else ahead for ahead in aheads]
        pieces.append(Sequence(tuple(parts[len(leading) :])))
        return [self._write(Sequence((START, piece))) for piece in pieces]

    def _write(self, regex: Regex) -> str:
        with suppress(LookAroundError):
            pattern = write(regex)
            # llguidance takes an anchor only at an end of the pattern.
            if "lookarounds" not in objection({"type": "string", "pattern": pattern}):
                return pattern
        return self.flatten(searched(regex))

    def matches(self, pattern: str, text: str) -> bool:
        parts = self.native(pattern)
        if '"' in text or "\\" in text:
            parts = list(map(with_exact_quotes, parts))
        return self.admits({"type": "string", **all_of_patterns(parts)}, text)

    def admits(self, schema: Schema, text: str) -> bool:
        """Whether a text satisfies a native schema of strings."""
        self._budget.check()
        grammar = grammar_for(schema)
        if grammar not in self._matchers:
            self._matchers[grammar] = byte_matcher(grammar)
        matcher = self._matchers[grammar].deep_copy()
        quoted = json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
        tokens = list(quoted.encode(errors="surrogatepass"))
        consumed = matcher.try_consume_tokens(tokens)
        if matcher.is_error() and not matcher.get_error().startswith(UNSATISFIABLE):
            raise UnenforceableError("is too much for the regex engine")
        return consumed == len(tokens) and matcher.is_accepting()

    def count(self, schema: Schema) -> float:
        """At least as many as the texts of a native schema of strings. Many count as infinite."""
        texts = 0
        beginnings = [byte_matcher(grammar_for(schema))]
        for matcher in beginnings:  # The list grows.
            self._budget.spend(10)
            mask = matcher.compute_logit_bias()[:256]
            following = [byte for byte, allowed in enumerate(mask) if allowed]
            if matcher.is_error() or len(beginnings) + len(following) > MAX_BEGINNINGS:
                return math.inf
            for byte in following:
                longer = matcher.deep_copy()
                longer.consume_token(byte)
                if longer.is_accepting():  # It has read the closing quote.
                    texts += 1
                else:
                    beginnings.append(longer)
        return texts

    def apart(self, first: str, second: str) -> bool:
        """Whether it is known that no text matches both."""
        self._budget.check()
        keywords = all_of_patterns(self.native(first) + self.native(second))
        return objection({"type": "string", **keywords}).startswith(UNSATISFIABLE)
