"""Compiles the stop patterns of one call, each once."""

import re

from ...common.errors import RequestError
from ...common.params import SamplingParams
from .automaton import Automaton, NotLinear
from .scanner import Allowance, PatternScanner, Steps

MAX_CALL_STATES = 2**16


class StopPatterns:
    """The patterns of a call's requests, which share one cache and one allowance of time."""

    def __init__(self) -> None:
        self._automata: dict[str, Automaton] = {}
        self._states = 0
        self._steps = Steps(Allowance())

    def scanner(self, params: SamplingParams) -> PatternScanner:
        """A scanner for one choice. Raises RequestError for a pattern that cannot be used."""
        automata = [self._automaton(pattern) for pattern in params.stop_regex]
        return PatternScanner(automata, self._steps, params.stop, params.include_stop)

    def _automaton(self, pattern: str) -> Automaton:
        if pattern not in self._automata:
            self._automata[pattern] = _compile(pattern)
            self._states += len(self._automata[pattern].states)
        if self._states > MAX_CALL_STATES:
            message = f"stop_regex has over {MAX_CALL_STATES} parts in all the prompts' patterns"
            raise RequestError(message, "stop_regex")
        return self._automata[pattern]


def _compile(pattern: str) -> Automaton:
    try:
        return Automaton(pattern)
    except NotLinear as error:
        problem = f"cannot be matched in linear time: {error}"
    except (re.error, ValueError) as error:
        problem = f"is not a regular expression: {error}"
    raise RequestError(f"stop_regex {pattern!r:.80} {problem}", "stop_regex")
