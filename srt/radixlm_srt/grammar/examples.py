"""Short matches for the regexes in a grammar. A search cannot guess a word that a pattern waits for."""

import json
import re
import string
from collections.abc import Iterator
from contextlib import suppress
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

MAX_EXAMPLES = 64
MAX_LENGTH = 1000


def examples(grammar: str) -> list[bytes]:
    """Only hints: the matcher checks each before it is used."""
    found: dict[bytes, None] = {}
    for pattern in list(dict.fromkeys(_patterns(json.loads(grammar))))[:MAX_EXAMPLES]:
        with suppress(re.error, ValueError, OverflowError, RecursionError, StopIteration):
            found[_shortest(_parser.parse(pattern)).encode()] = None
    return [example for example in found if example]


def _patterns(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if isinstance(node.get("pattern"), str):
            yield node["pattern"]
        if isinstance(node.get("lark_grammar"), str):
            yield from re.findall(r"/((?:\\.|[^/\\\n])+)/", node["lark_grammar"])
            yield from map(re.escape, re.findall(r'TEXT "([^"\\]+)"', node["lark_grammar"]))  # the end of a thought
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _patterns(child)


def _shortest(items: Any) -> str:
    text = ""
    for item in items:
        kind, value = item[0].name, item[1]
        if kind == "LITERAL":
            text += chr(value)
        elif kind == "BRANCH":
            text += min(map(_shortest, value[1]), key=len)
        elif kind == "SUBPATTERN":
            text += _shortest(value[3])
        elif kind.endswith("_REPEAT"):
            text += _shortest(value[2]) * min(value[0], MAX_LENGTH)
        elif kind in ("IN", "ANY", "NOT_LITERAL"):
            text += next(filter(_compiler.compile(_parser.SubPattern(items.state, [item])).match, string.printable))
        if len(text) > MAX_LENGTH:
            raise ValueError("too long to be a hint")
    return text
