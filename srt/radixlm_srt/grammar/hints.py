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
LARK_AWAITED_TAG = re.compile(r'TEXT ("(?:\\.|[^"\\])+")')  # such as the tag that ends a thought


def find_hints(grammar: str) -> tuple[bytes, ...]:
    """Texts that may help to finish a grammar. The matcher checks each before it is used."""
    patterns = list(dict.fromkeys(_patterns(json.loads(grammar))))
    hints = []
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
            yield from (re.escape(json.loads(tag)) for tag in LARK_AWAITED_TAG.findall(lark))
        for child in node.values():
            yield from _patterns(child)
