"""Moves a search on by one character, along every way through an automaton at once.

The ways are kept in the order in which a backtracking engine would try them, so the match is the
one that `re` finds. A step depends on nothing but the search and the character, and can be cached.
"""

from collections.abc import Iterable
from typing import NamedTuple

from .automaton import Accept, Anchor, Automaton, Branch, Look, Read

ENDED = -1  # in place of a state, for a way that has come to the pattern's end
END_OF_TEXT = ""
MAX_WAYS = 2**13  # tried in one step. Only look-aheads can make more than there are states.


class TooSlow(Exception):
    """A search takes more work than it is allowed."""


class Promise(NamedTuple):
    """A look-ahead that the text has not decided yet."""

    wanted: bool
    last: int
    states: frozenset[int]


Way = tuple[int, frozenset[Promise]]  # a state, and what must still turn out true
MATCHED: Way = (ENDED, frozenset())


class Search(NamedTuple):
    """How far a search has come. It holds no position, so the same one recurs."""

    ways: tuple[Way, ...] = ()  # the preferred one first
    behind: frozenset[int] = frozenset()  # the states that the look-behinds have reached
    before: str = ""  # a character that anchors cannot tell from the last one


class Step(NamedTuple):
    search: Search
    parents: list[int]  # for each way, the one that it continues. A new one comes after them all.
    ended: list[int]  # the ways whose match ends just before this character


class Stepper:
    """Works out one step."""

    def __init__(self, automaton: Automaton, search: Search, char: str, may_end: bool) -> None:
        """``may_end``: whether a match may end just before ``char``."""
        self._automaton = automaton
        self._states = automaton.states
        self._search = search
        self._char = char
        self._may_end = may_end
        self._behind = self._reach(search.behind | automaton.look_behinds)
        self._tried: set[Way] = set()
        self._parent_of: dict[Way, int] = {}  # for each new way, in order
        self._ended: list[int] = []

    def step(self) -> Step:
        begun_here: Way = (self._automaton.first, frozenset())
        for parent, (place, promises) in enumerate([*self._search.ways, begun_here]):
            if promises:
                still_open = self._follow_promises(promises)
                if still_open is None:
                    continue
                promises = still_open
            if place == ENDED:
                self._parent_of.setdefault((ENDED, promises), parent)
            else:
                self._explore((place, promises), parent)
            if MATCHED in self._parent_of:  # No later way can be preferred to it.
                break
        search = Search(tuple(self._parent_of), self._read(self._behind), _kind_of(self._char))
        return Step(search, list(self._parent_of.values()), self._ended)

    def _explore(self, start: Way, parent: int) -> None:
        """Follow a way, depth first, to each state that reads the character or ends the match."""
        stack = [start]
        while stack:
            way = stack.pop()
            if way in self._tried:
                continue
            self._tried.add(way)
            if len(self._tried) > MAX_WAYS:
                raise TooSlow("stop_regex has too many look-aheads open at once. Simplify it.")
            place, promises = way
            state = self._states[place]
            if type(state) is Read:
                if state.accepts(self._char):
                    self._parent_of.setdefault((state.next, promises), parent)
            elif type(state) is not Accept:
                stack += self._ways_on(way)
            elif self._may_end and (ENDED, promises) not in self._parent_of:
                self._ended.append(len(self._parent_of))
                self._parent_of[ENDED, promises] = parent
                if not promises:
                    return

    def _ways_on(self, way: Way) -> list[Way]:
        """Where a state leads without reading a character, the preferred way last."""
        place, promises = way
        state = self._states[place]
        if not isinstance(state, Look):
            return [(following, promises) for following in reversed(self._places_on(place))]
        if not state.ahead:
            holds = (state.last in self._behind) == state.wanted
            return [(state.next, promises)] if holds else []
        promise = Promise(state.wanted, state.last, frozenset([state.first]))
        still_open = self._follow_promises([promise])
        return [] if still_open is None else [(state.next, promises | still_open)]

    def _places_on(self, place: int) -> list[int]:
        state = self._states[place]
        if type(state) is Branch:
            return state.ways
        if type(state) is Anchor and state.holds(self._search.before, self._char):
            return [state.next]
        return []

    def _follow_promises(self, promises: Iterable[Promise]) -> frozenset[Promise] | None:
        """Those that are still open after the character, or None if it breaks one."""
        still_open = []
        for promise in promises:
            reached = self._reach(promise.states)
            has_matched = promise.last in reached
            if not has_matched and (states := self._read(reached)):
                still_open.append(promise._replace(states=states))
            elif has_matched != promise.wanted:
                return None
        return frozenset(still_open)

    def _reach(self, places: Iterable[int]) -> set[int]:
        """In a look-around, where order does not matter: all that some states lead to."""
        reached = set(places)
        stack = list(reached)
        while stack:
            new = set(self._places_on(stack.pop())) - reached
            reached |= new
            stack += new
        return reached

    def _read(self, places: Iterable[int]) -> frozenset[int]:
        states = (self._states[place] for place in places)
        reads = (state for state in states if type(state) is Read)
        return frozenset(state.next for state in reads if state.accepts(self._char))


def _kind_of(char: str) -> str:
    if char.isalnum() or char == "_":
        return "a" if char.isascii() else "é"
    return "\n" if char == "\n" else " "
