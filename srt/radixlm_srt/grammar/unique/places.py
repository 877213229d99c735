"""Says which arrays of a document must be unique, by following its schema from the root."""

from collections.abc import Iterable
from typing import Any, Self
from urllib.parse import unquote

from ..schema import UNIQUE_MARK, Schema

APPLIED_IN_PLACE = ("allOf", "anyOf", "oneOf")


class Place:
    """The schemas that may describe one value.

    Every branch of a union counts, so an array is kept unique if any of them asks for it.
    """

    def __init__(self, root: Schema, schemas: Iterable[Any]) -> None:
        self._root = root
        self._schemas = _with_branches(root, schemas)
        self.unique = any(schema.get(UNIQUE_MARK) for schema in self._schemas)

    @classmethod
    def of_root(cls, root: Schema) -> Self:
        return cls(root, [root])

    def item(self, index: int) -> "Place":
        """The place of an array's item."""
        found = []
        for schema in self._schemas:
            prefix = schema.get("prefixItems", ())
            found.append(prefix[index] if index < len(prefix) else schema.get("items"))
        return Place(self._root, found)

    def member(self, key: str) -> "Place":
        """The place of an object's value. Any of `patternProperties` is taken to match the key."""
        found = []
        for schema in self._schemas:
            properties = schema.get("properties", {})
            found.append(properties.get(key, schema.get("additionalProperties")))
            found += schema.get("patternProperties", {}).values()
        return Place(self._root, found)


def _with_branches(root: Schema, schemas: Iterable[Any]) -> list[Schema]:
    """The schemas, and all that they apply to the same value, each once."""
    found: dict[int, Schema] = {}
    unread = list(schemas)
    while unread:
        schema = unread.pop()
        if not isinstance(schema, dict) or id(schema) in found:
            continue
        found[id(schema)] = schema
        for keyword in APPLIED_IN_PLACE:
            unread += schema.get(keyword, ())
        if "$ref" in schema:
            unread.append(_resolve(root, schema["$ref"]))
    return list(found.values())


def _resolve(root: Schema, reference: str) -> Any:
    """What a JSON pointer such as ``#/$defs/Tag`` names."""
    node: Any = root
    _, *steps = unquote(reference).split("/")
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        node = node[int(key)] if isinstance(node, list) else node[key]
    return node
