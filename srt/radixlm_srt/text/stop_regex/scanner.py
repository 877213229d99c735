"""Passes on text up to the first match of some patterns, and holds back what may begin one.

A match counts once the text has gone past it, since the next character may lengthen or undo it.
Of the matches that come to count at one character, the one that begins first wins.
"""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from ..scanners import StopScanner
from .automaton import Automaton
from .steps import END_OF_TEXT, MATCHED, Search, Step, Stepper, TooSlow

CACHED_WAYS = 2**16
# The CPU time that one request's searches may take. Each token is given some, and for the rest
# there is a reserve, which refills with a share of the time that passes.
SECONDS_PER_TOKEN = 1e-4
RESERVE_SECONDS = 0.1
REFILL_SHARE = 0.25
LONGEST_CHARGE = 0.025  # More than this at once may be the garbage collector's.


class Allowance:
    """Keeps one request's searches from holding up the thread that all requests share."""

    def __init__(self) -> None:
        self._reserve = RESERVE_SECONDS
        self._refilled_at = time.monotonic()
        self._paid_until = 0.0  # on the thread's clock

    def begin_token(self) -> None:
        now = time.monotonic()
        refill = REFILL_SHARE * (now - self._refilled_at)
        self._reserve = min(self._reserve + refill, RESERVE_SECONDS)
        self._refilled_at = now
        self._paid_until = time.thread_time() + SECONDS_PER_TOKEN
        self.charge()

    def charge(self) -> None:
        """Pay for the work so far, or raise `TooSlow`."""
        owed = time.thread_time() - self._paid_until
        if owed > 0:
            self._paid_until += owed
            self._reserve -= min(owed, LONGEST_CHARGE)
        if self._reserve < 0:
            raise TooSlow("stop_regex takes too long. Simplify it, or ask for fewer choices.")


class Steps:
    """Gives steps through a cache, which the choices of one request share."""

    def __init__(self, allowance: Allowance | None = None) -> None:
        self.allowance = allowance
        self._known: dict[tuple[Automaton, Search, str, bool], Step] = {}
        self._known_ways = 0

    def after(self, automaton: Automaton, search: Search, char: str, may_end: bool) -> Step:
        key = (automaton, search, char, may_end)
        step = self._known.get(key)
        if step is None:
            step = Stepper(*key).step()
            self._keep(key, step)
            if self.allowance:
                self.allowance.charge()
        return step

    def _keep(self, key: tuple[Automaton, Search, str, bool], step: Step) -> None:
        if self._known_ways > CACHED_WAYS:
            self._known.clear()
            self._known_ways = 0
        self._known[key] = step
        self._known_ways += 1 + len(step.parents) + len(step.search.behind)
        for _, promises in step.search.ways:
            self._known_ways += sum(len(promise.states) for promise in promises)


class Span(NamedTuple):
    start: int
    end: int


class PatternSearch:
    """One pattern's search through one text."""

    def __init__(self, automaton: Automaton, steps: Steps) -> None:
        self._automaton = automaton
        self._steps = steps
        self._search = Search()
        self._spans: list[tuple[int, int]] = []  # for each way. Only one that has ended has an end.

    @property
    def earliest_start(self) -> float:
        return self._spans[0][0] if self._spans else math.inf

    def read(self, char: str, position: int, may_end: bool) -> Span | None:
        """Go on by one character. Returns the match, if it has come to count."""
        step = self._steps.after(self._automaton, self._search, char, may_end)
        self._search = step.search
        if not step.parents:
            self._spans = []
            return None

        earlier = [*self._spans, (position, position)]
        self._spans = [earlier[parent] for parent in step.parents]
        for way in step.ended:
            self._spans[way] = (self._spans[way][0], position)
        if step.search.ways[-1] != MATCHED:
            return None
        # Were the text to end here, a preferred way might match. Then the match is still growing.
        at_end = self._steps.after(self._automaton, step.search, END_OF_TEXT, may_end)
        return Span(*self._spans[-1]) if at_end.parents == [len(self._spans) - 1] else None


class PatternScanner:
    """Does for patterns what `StopScanner` does for strings, on the text that ``stops`` passes."""

    def __init__(
        self, automata: Sequence[Automaton], steps: Steps, stops: Sequence[str], include_stop: bool
    ) -> None:
        self._searches = [PatternSearch(automaton, steps) for automaton in automata]
        self._allowance = steps.allowance
        self._stops = StopScanner(stops, include_stop)
        self._include_stop = include_stop
        self._held: list[str] = []
        self._passed = 0  # how many characters came before those
        self._length = 0
        self._may_end = False  # whether a match may end with the last character read
        self.matched: str | None = None  # the stop string, or the text of the match

    def push(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that became certain. Only with ``may_stop`` can a match end in it."""
        text = self._stops.push(text, may_stop)
        if self._stops.matched is None:
            return self._scan(text, may_stop, final=False)
        certain = self._scan(text, may_stop, final=True)
        if self.matched is None:
            self.matched = self._stops.matched
        return certain

    def flush(self, last_text: str = "") -> str:
        """End the text. A match that touches its end now counts."""
        return self._scan(self._stops.flush(last_text), self._may_end, final=True)

    def _scan(self, text: str, may_stop: bool, final: bool) -> str:
        if self._allowance:
            self._allowance.begin_token()
        if not self._length:
            self._may_end = may_stop
        self._held.append(text)
        for char in [*text, END_OF_TEXT] if final else text:
            found = [search.read(char, self._length, self._may_end) for search in self._searches]
            if any(found):
                return self._cut(min(filter(None, found), key=lambda span: span.start))
            self._length += len(char)
            self._may_end = may_stop
        if self._allowance:
            self._allowance.charge()
        earliest = min(search.earliest_start for search in self._searches)
        return self._pass_on(until=int(min(earliest, self._length)))

    def _cut(self, match: Span) -> str:
        before = self._pass_on(until=match.start)
        self.matched = self._pass_on(until=match.end)
        return before + self.matched if self._include_stop else before

    def _pass_on(self, until: int) -> str:
        count = until - self._passed
        if not count:  # So a long stretch that is held back is not copied for each token.
            return ""
        held = "".join(self._held)
        self._held = [held[count:]]
        self._passed = until
        return held[:count]
