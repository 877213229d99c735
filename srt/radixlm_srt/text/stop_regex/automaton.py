"""Turns a pattern in Python's syntax into a list of states, each of which names the next."""

import re
from collections.abc import Callable
from functools import partial
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

MAX_STATES = 2048
ONE_CHARACTER = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
NEED_BACKTRACKING = {
    "GROUPREF": "a back-reference",
    "GROUPREF_EXISTS": "a condition on a group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive repeat",
}
CHARACTER_SET_FLAGS = re.ASCII | re.UNICODE

# Takes the characters before and after a place. At an end of the text, that one is empty.
PlaceTest = Callable[[str, str], bool]


class NotLinear(ValueError):
    """The pattern is valid, but no automaton of the allowed size matches it."""


class Read(NamedTuple):
    accepts: Callable[[str], object]
    next: int


class Branch(NamedTuple):
    ways: list[int]  # the preferred one first


class Anchor(NamedTuple):
    holds: PlaceTest
    next: int


class Look(NamedTuple):
    """A look-around, whose own pattern goes from the state ``first`` to the state ``last``."""

    ahead: bool
    wanted: bool  # whether that pattern must match, or must not
    first: int
    last: int
    next: int


class Accept(NamedTuple):
    pass


State = Read | Branch | Anchor | Look | Accept


class Automaton:
    """One pattern's states. Raises `re.error` for a bad pattern, and `NotLinear`."""

    def __init__(self, pattern: str, flags: int = 0) -> None:
        self.states: list[State] = []
        self._tests: dict[tuple[str, int], Callable[[str], object]] = {}
        self._in_look = False
        try:
            parsed = _parser.parse(pattern, flags)
            self.first = self._sequence(parsed, parsed.state.flags, self._add(Accept()))
        except (RecursionError, OverflowError):
            raise NotLinear("it is too large") from None
        looks = [state for state in self.states if isinstance(state, Look)]
        self.look_behinds = frozenset(look.first for look in looks if not look.ahead)

    def _add(self, state: State) -> int:
        if len(self.states) == MAX_STATES:
            raise NotLinear(f"with its repeats written out, it has over {MAX_STATES} parts")
        self.states.append(state)
        return len(self.states) - 1

    def _sequence(self, nodes: Any, flags: int, then: int) -> int:
        """Add the states that match ``nodes`` and go on to ``then``. Returns the first."""
        for node in reversed(nodes.data):
            then = self._node(node, flags, then)
        return then

    def _node(self, node: Any, flags: int, then: int) -> int:
        operator, value = node
        kind = operator.name
        if kind in ONE_CHARACTER:
            return self._add(Read(self._character_test(node, flags), then))
        if kind == "AT":
            return self._add(Anchor(_place_test(value.name, flags), then))
        if kind == "FAILURE":
            return self._add(Branch([]))
        if kind == "BRANCH":
            _, options = value
            return self._add(Branch([self._sequence(nodes, flags, then) for nodes in options]))
        if kind == "SUBPATTERN":
            _, added, removed, nodes = value
            if added & CHARACTER_SET_FLAGS:
                flags &= ~CHARACTER_SET_FLAGS
            return self._sequence(nodes, (flags | added) & ~removed, then)
        if kind in ("MAX_REPEAT", "MIN_REPEAT"):
            return self._repeat(value, flags, then, greedy=kind == "MAX_REPEAT")
        if kind in ("ASSERT", "ASSERT_NOT"):
            return self._look(value, flags, then, wanted=kind == "ASSERT")
        raise NotLinear(f"it has {NEED_BACKTRACKING.get(kind, kind)}")

    def _repeat(self, value: Any, flags: int, then: int, greedy: bool) -> int:
        fewest, most, nodes = value
        endless = most == _parser.MAXREPEAT
        first = then
        for _ in range(1 if endless else most - fewest):
            branch = Branch([])
            place = self._add(branch)
            once_more = self._sequence(nodes, flags, place if endless else first)
            branch.ways.extend([once_more, then] if greedy else [then, once_more])
            first = place
        for _ in range(fewest):
            following = first
            first = self._sequence(nodes, flags, following)
            if first == following:  # It repeats nothing, however often.
                break
        return first

    def _look(self, value: Any, flags: int, then: int, wanted: bool) -> int:
        if self._in_look:
            raise NotLinear("it has a look-around inside another")
        direction, nodes = value
        last = self._add(Accept())
        self._in_look = True
        first = self._sequence(nodes, flags, last)
        self._in_look = False
        return self._add(Look(direction > 0, wanted, first, last, then))

    def _character_test(self, node: Any, flags: int) -> Callable[[str], object]:
        """Have `re` test one character, so that classes and case mean just what they do there."""
        key = (repr(node), flags)
        if key not in self._tests:
            alone = _parser.SubPattern(_parser.State(), [node])
            self._tests[key] = _compiler.compile(alone, flags).match
        return self._tests[key]


def _place_test(name: str, flags: int) -> PlaceTest:
    if name in ("AT_BOUNDARY", "AT_NON_BOUNDARY"):
        word = re.compile(r"\w", flags & re.ASCII)
        return partial(_is_boundary, word, wanted=name == "AT_BOUNDARY")
    if name == "AT_BEGINNING" and flags & re.MULTILINE:
        return lambda before, _: before in ("", "\n")
    if name in ("AT_BEGINNING", "AT_BEGINNING_STRING"):
        return lambda before, _: not before
    if name == "AT_END":  # It matches before a last newline, and each one is the last as it comes.
        return lambda _, after: after in ("", "\n")
    return lambda _, after: not after


def _is_boundary(word: re.Pattern[str], before: str, after: str, wanted: bool) -> bool:
    return (bool(word.match(before)) != bool(word.match(after))) == wanted
