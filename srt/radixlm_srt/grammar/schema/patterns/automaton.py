"""Turns a regex with look-arounds into a minimal deterministic automaton.

A state of that automaton is a set of threads. A thread is a position in the regex, with the
look-aheads that it has passed and that are still undecided. Each of those is a set of threads too.
"""

from itertools import pairwise
from typing import NamedTuple

from ..limits import Budget, UnenforceableError
from .tree import (
    LAST_CHARACTER,
    Ahead,
    Behind,
    Chars,
    Choice,
    Regex,
    Repeat,
    Sequence,
    chars,
)

MAX_POSITIONS = 10_000
MAX_STATES = 2000
MATCHED = 0  # the position after the regex, where a thread stays whatever follows

Doubts = frozenset[tuple[bool, "Threads"]]  # whether each look-ahead must match, and its threads
Threads = frozenset[tuple[int, Doubts]]
NO_DOUBTS: Doubts = frozenset()
CERTAIN: Threads = frozenset([(MATCHED, NO_DOUBTS)])


class Automaton(NamedTuple):
    """State 0 is the first."""

    letters: list[Chars]  # classes of the characters that the regex does not tell apart
    moves: list[list[int]]  # by state and then by letter
    accepting: list[bool]


def automaton_for(regex: Regex, budget: Budget) -> Automaton:
    """The automaton of the texts that begin with a match."""
    machine = _Machine(budget)
    first = machine.add(regex, MATCHED)
    letters = machine.letters()
    states = [machine.settle([(first, NO_DOUBTS)], previous=None)]
    numbers = {states[0]: 0}
    moves = []
    for state in states:  # The list grows as states are found.
        row = []
        for letter in letters:
            after = machine.step(state, letter.ranges[0][0])
            if after not in numbers:
                numbers[after] = len(states)
                states.append(after)
            row.append(numbers[after])
        moves.append(row)
        if len(states) > MAX_STATES:
            raise UnenforceableError(f"needs an automaton of more than {MAX_STATES} states")
    return _minimal(Automaton(letters, moves, list(map(_accepts, states))), budget)


class _Position(NamedTuple):
    test: Chars | Ahead | Behind | None
    targets: list[int]  # For a look-ahead, the second is where its own regex begins.


class _Machine:
    """The nondeterministic automaton."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._positions = [_Position(None, [])]

    def add(self, regex: Regex, then: int) -> int:
        """Add a regex that goes on to the position ``then``, and return where it begins."""
        self._budget.spend()
        match regex:
            case Chars() | Behind():
                return self._new(regex, [then])
            case Ahead(part):
                return self._new(regex, [then, self.add(part, MATCHED)])
            case Choice(parts):
                return self._new(None, [self.add(part, then) for part in parts])
            case Sequence(parts):
                for part in reversed(parts):
                    then = self.add(part, then)
                return then
            case Repeat():
                return self._add_repeat(regex, then)
        raise UnenforceableError(r"has \p where it must be negated or combined with a look-around")

    def _add_repeat(self, repeat: Repeat, then: int) -> int:
        first = then
        if repeat.most is None:
            first = self._new(None, [then])
            self._positions[first].targets.append(self.add(repeat.part, first))
        else:
            for _ in range(repeat.most - repeat.least):
                first = self._new(None, [then, self.add(repeat.part, first)])
        for _ in range(repeat.least):
            first = self.add(repeat.part, first)
        return first

    def _new(self, test: Chars | Ahead | Behind | None, targets: list[int]) -> int:
        if len(self._positions) > MAX_POSITIONS:
            raise UnenforceableError(f"is over {MAX_POSITIONS} steps long when written out")
        self._positions.append(_Position(test, targets))
        return len(self._positions) - 1

    def letters(self) -> list[Chars]:
        tests = [test.part if isinstance(test, Behind) else test for test, _ in self._positions]
        classes = {test for test in tests if isinstance(test, Chars)}
        ranges = [pair for members in classes for pair in members.ranges]
        firsts = {0, *(first for first, _ in ranges), *(last + 1 for _, last in ranges)}
        cuts = sorted(firsts | {LAST_CHARACTER + 1})
        alike: dict[tuple[bool, ...], list[tuple[int, int]]] = {}
        for first, after in pairwise(cuts):
            self._budget.spend(len(ranges))
            memberships = tuple(first in members for members in classes)
            alike.setdefault(memberships, []).append((first, after - 1))
        return list(map(chars, alike.values()))

    def step(self, threads: Threads, code: int) -> Threads:
        """The threads after one more character."""
        self._budget.spend(len(threads) + 1)
        moved = []
        for position, doubts in threads:
            test, targets = self._positions[position]
            if isinstance(test, Chars) and code not in test:
                continue
            left = _undecided([(holds, self.step(ahead, code)) for holds, ahead in doubts])
            if left is not None:
                moved.append((targets[0] if targets else MATCHED, left))
        return self.settle(moved, previous=code)

    def settle(self, threads: list[tuple[int, Doubts]], previous: int | None) -> Threads:
        """Run threads on until each waits for a character, or has matched."""
        seen = set()
        waiting = []
        while threads:
            thread = threads.pop()
            if thread in seen:
                continue
            self._budget.spend()
            seen.add(thread)
            position, doubts = thread
            test, targets = self._positions[position]
            if position == MATCHED or isinstance(test, Chars):
                waiting.append(thread)
            elif isinstance(test, Ahead):
                ahead = self.settle([(targets[1], NO_DOUBTS)], previous)
                left = _undecided([*doubts, (test.holds, ahead)])
                if left is not None:
                    threads.append((targets[0], left))
            elif test is None or test.holds == (previous is not None and previous in test.part):
                threads += [(target, doubts) for target in targets]
        return CERTAIN if (MATCHED, NO_DOUBTS) in seen else frozenset(waiting)


def _undecided(doubts: list[tuple[bool, Threads]]) -> Doubts | None:
    """The look-aheads that are still open, or None if one has gone the wrong way."""
    left = []
    for holds, threads in doubts:
        if threads and threads != CERTAIN:
            left.append((holds, threads))
        elif holds != bool(threads):
            return None
    return frozenset(left)


def _accepts(threads: Threads) -> bool:
    return any(
        position == MATCHED and all(holds == _accepts(ahead) for holds, ahead in doubts)
        for position, doubts in threads
    )


def _minimal(automaton: Automaton, budget: Budget) -> Automaton:
    """Merge the states that no text tells apart, by Moore's algorithm."""
    groups = list(map(int, automaton.accepting))
    while True:
        budget.spend(len(groups))
        numbers: dict[tuple[int, ...], int] = {}
        refined = [
            numbers.setdefault((group, *map(groups.__getitem__, row)), len(numbers))
            for group, row in zip(groups, automaton.moves, strict=True)
        ]
        if refined == groups:
            break
        groups = refined
    members = {group: state for state, group in enumerate(groups)}.values()
    moves = [[groups[after] for after in automaton.moves[state]] for state in members]
    return Automaton(automaton.letters, moves, [automaton.accepting[state] for state in members])
