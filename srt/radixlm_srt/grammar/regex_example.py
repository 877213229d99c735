"""Writes a short text that matches a regex.

It uses private names of `re`, as text/stop_regex/automaton.py does, because Python has no public
way to parse a regex. It was tried on CPython 3.11, 3.12, 3.13 and 3.14. test_regex_example.py
checks each name and each kind of node that it relies on.
"""

import re
import string
from contextlib import suppress
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

MAX_LENGTH = 1000  # characters
CHARACTER_CLASSES = ("IN", "ANY", "NOT_LITERAL")


class UnprintableClassError(ValueError):
    """A character class holds no printable ASCII character."""


def shortest_match(pattern: str) -> bytes | None:
    """A short match in UTF-8, or None. Anchors and look-arounds are ignored, so it may be wrong."""
    try:
        return _shortest(_parser.parse(pattern)).encode()
    except (re.error, ValueError, OverflowError, RecursionError):
        return None


def _shortest(nodes: Any) -> str:
    """The shortest text for a parsed sequence of nodes. Raises ValueError if it finds none."""
    text = ""
    for node in nodes:
        opcode, argument = node
        if opcode.name == "LITERAL":
            text += chr(argument)
        elif opcode.name in CHARACTER_CLASSES:
            text += _first_member(node, nodes.state)
        elif opcode.name == "SUBPATTERN":
            _group, _flags_on, _flags_off, inner = argument
            text += _shortest(inner)
        elif opcode.name.endswith("_REPEAT"):
            least, _most, inner = argument
            text += _shortest(inner) * min(least, MAX_LENGTH)
        elif opcode.name == "BRANCH":
            _, branches = argument
            candidates = []
            with suppress(UnprintableClassError):  # The branches before such a one still count.
                for branch in branches:
                    candidates.append(_shortest(branch))
            text += min(candidates, key=len)
        if len(text) > MAX_LENGTH:
            raise ValueError("too long to be a hint")
    return text


def _first_member(node: Any, parser_state: Any) -> str:
    """The first printable character in a class, under the flags of the whole pattern."""
    character_class = _compiler.compile(_parser.SubPattern(parser_state, [node]))
    for char in string.printable:
        if character_class.match(char):
            return char
    raise UnprintableClassError
