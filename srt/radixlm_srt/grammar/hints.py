"""Finds hints for the search for an ending: a short match for each regex in a grammar.

The search goes letter by letter, so it cannot guess a whole word that a pattern waits for.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from .regex_example import shortest_match

MAX_PATTERNS = 64
LARK_REGEX = re.compile(r"/((?:\\.|[^/\\\n])+)/")
AWAITED = "awaited"  # a note in the grammar: the tags that end its free text


class Tag(bytes):
    """A hint that ends free text. No mask shows when such text has become long enough for it."""


def find_hints(grammar: str) -> tuple[bytes, ...]:
    """Texts that may help to finish a grammar. The matcher checks each before it is used."""
    parsed = json.loads(grammar)
    patterns = list(dict.fromkeys(_patterns(parsed)))
    hints: list[bytes] = [Tag(tag.encode()) for tag in parsed.get(AWAITED, ())]
    for pattern in patterns[:MAX_PATTERNS]:
        hint = shortest_match(pattern)
        if hint and hint not in hints:
            hints.append(hint)
    return tuple(hints)


def _patterns(node: Any) -> Iterator[str]:
    """The regexes at any depth of a grammar's JSON, in its schemas and in its Lark text."""
    if isinstance(node, list):
        for child in node:
            yield from _patterns(child)
    elif isinstance(node, dict):
        if isinstance(node.get("pattern"), str):
            yield node["pattern"]
        lark = node.get("lark_grammar")
        if isinstance(lark, str):
            yield from LARK_REGEX.findall(lark)
        for child in node.values():
            yield from _patterns(child)
