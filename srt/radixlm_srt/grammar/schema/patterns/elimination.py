"""Writes an automaton as a pattern, by taking its states out one at a time."""

import heapq
from collections import defaultdict

from ..limits import Budget, UnenforceableError
from .automaton import Automaton
from .tree import chars, write_chars

MAX_LENGTH = 50_000  # characters
BEFORE = -1  # the state before the first
AFTER = -2  # and the one after each that accepts
NO_TEXT = r"^[^\s\S]$"


def pattern_for(automaton: Automaton, budget: Budget) -> str:
    graph = _Graph(automaton)
    # The state that lengthens the pattern least goes first. Stale entries are passed over.
    costs = {state: graph.cost(state) for state in range(len(automaton.moves))}
    queue = sorted((cost, state) for state, cost in costs.items())
    while queue:
        cost, state = heapq.heappop(queue)
        if costs.get(state) != cost:
            continue
        del costs[state]
        for neighbour in graph.remove(state, budget) & costs.keys():
            costs[neighbour] = graph.cost(neighbour)
            heapq.heappush(queue, (costs[neighbour], neighbour))
    pattern = graph.leaving[BEFORE].get(AFTER)
    return NO_TEXT if pattern is None else f"^{pattern}$"


class _Graph:
    """States, with a pattern on each edge. No pattern has a bar outside its groups."""

    def __init__(self, automaton: Automaton) -> None:
        self.leaving: dict[int, dict[int, str]] = defaultdict(dict)
        self._entering: dict[int, dict[int, str]] = defaultdict(dict)
        self._connect(BEFORE, 0, "")
        for state, row in enumerate(automaton.moves):
            ranges: dict[int, list[tuple[int, int]]] = defaultdict(list)
            for letter, after in zip(automaton.letters, row, strict=True):
                ranges[after] += letter.ranges
            for after, members in ranges.items():
                self._connect(state, after, write_chars(chars(members)))
            if automaton.accepting[state]:
                self._connect(state, AFTER, "")

    def cost(self, state: int) -> int:
        """The length of the patterns that would replace a state."""
        loop = len(self.leaving[state].get(state, ""))
        ins = [len(text) for other, text in self._entering[state].items() if other != state]
        outs = [len(text) for other, text in self.leaving[state].items() if other != state]
        return sum(ins) * len(outs) + sum(outs) * len(ins) + loop * len(ins) * len(outs)

    def remove(self, state: int, budget: Budget) -> set[int]:
        """Join each edge into a state to each edge out of it. Returns its neighbours."""
        ins = self._entering.pop(state, {})
        outs = self.leaving.pop(state, {})
        ins.pop(state, None)
        loop = f"({outs.pop(state)})*" if state in outs else ""
        for after in outs:
            del self._entering[after][state]
        for before, head in ins.items():
            del self.leaving[before][state]
            budget.spend(len(outs))
            for after, tail in outs.items():
                self._connect(before, after, head + loop + tail)
        return {*ins, *outs}

    def _connect(self, before: int, after: int, pattern: str) -> None:
        other = self.leaving[before].get(after, pattern)
        if other != pattern:
            pattern = f"({other}|{pattern})"
        if len(pattern) > MAX_LENGTH:
            raise UnenforceableError(f"needs a pattern of more than {MAX_LENGTH} characters")
        self.leaving[before][after] = pattern
        self._entering[after][before] = pattern
