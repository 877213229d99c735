"""Tells a string from other values, where a format writes both without quotes.

Text is a number, a boolean, null, an object or an array only if the tool's schema lets the
parameter be one. The parser and the grammar share this rule, so they agree on every value.
"""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

Kinds = frozenset[str]

ALL_KINDS: Kinds = frozenset({"string", "number", "boolean", "null", "object", "array"})
OPENERS = {"{": "object", "[": "array"}
# Some templates print these as Python does. Each pattern is read by llguidance too.
SCALARS = {
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?",
    "boolean": "true|false|True|False",
    "null": "null|None",
}
JSON_WORDS = {"True": "true", "False": "false", "None": "null"}


def scalar_json(word: str, kinds: Kinds) -> str | None:
    """A word as JSON, if it spells a value of one of the kinds other than a string."""
    if any(re.fullmatch(SCALARS[kind], word) for kind in kinds & SCALARS.keys()):
        return JSON_WORDS.get(word, word)
    return None


def kind_of(value: object) -> str:
    names = {str: "string", bool: "boolean", dict: "object", list: "array", type(None): "null"}
    return names.get(type(value), "number")


def parameter_kinds(schema: Any, key: str | None) -> Kinds:
    """At least the kinds that a parameter may have. A key of None is one that is not named."""
    try:
        return _Search(schema).kinds(schema, key, of_member=True)
    except RecursionError:
        return ALL_KINDS


class _Search:
    """Follows one schema, which has not been checked and may refer to itself."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._found: dict[tuple[int, bool], Kinds] = {}

    def kinds(self, node: Any, key: str | None, of_member: bool) -> Kinds:
        """The kinds of the value that ``node`` describes, or of that value's member."""
        if not isinstance(node, dict):
            return frozenset() if node is False else ALL_KINDS
        place = (id(node), of_member)
        if place in self._found:
            return self._found[place]
        self._found[place] = ALL_KINDS

        kinds = self._member_kinds(node, key) if of_member else _own_kinds(node)
        for part in [self._target(node.get("$ref")), *_listed(node, "allOf")]:
            kinds &= self.kinds(part, key, of_member)
        for options in filter(None, (_listed(node, "anyOf"), _listed(node, "oneOf"))):
            kinds &= frozenset().union(*(self.kinds(one, key, of_member) for one in options))
        if node.get("nullable") and not of_member:
            kinds |= {"null"}
        self._found[place] = kinds
        return kinds

    def _member_kinds(self, node: dict[str, Any], key: str | None) -> Kinds:
        if values := _values(node):
            members = [one[key] for one in values if isinstance(one, dict) and key in one]
            return frozenset(map(kind_of, members))
        properties = node.get("properties")
        if isinstance(properties, dict) and key in properties:
            return self.kinds(properties[key], None, of_member=False)
        if "patternProperties" in node:
            return ALL_KINDS
        return self.kinds(node.get("additionalProperties"), None, of_member=False)

    def _target(self, reference: object) -> Any:
        """What a pointer such as ``#/$defs/Tag`` names, or None for any other reference."""
        if not isinstance(reference, str) or not reference.startswith("#/"):
            return None
        node = self._root
        with suppress(LookupError, TypeError):
            for step in unquote(reference).split("/")[1:]:
                node = node[step.replace("~1", "/").replace("~0", "~")]
            return node
        return None


def _own_kinds(node: dict[str, Any]) -> Kinds:
    kinds = ALL_KINDS
    types = _listed(node, "type") or [node.get("type")]
    named = {"number" if name == "integer" else str(name) for name in types}
    if named <= ALL_KINDS:
        kinds &= named
    values = _values(node)
    return kinds & set(map(kind_of, values)) if values else kinds


def _values(node: dict[str, Any]) -> list[Any]:
    return [node["const"]] if "const" in node else _listed(node, "enum")


def _listed(node: dict[str, Any], keyword: str) -> list[Any]:
    value = node.get(keyword)
    return value if isinstance(value, list) else []
