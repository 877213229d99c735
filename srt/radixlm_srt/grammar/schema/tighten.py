"""Makes a schema stricter where llguidance would let an invalid document through."""

from collections.abc import Iterator
from typing import Any

from .bounds import mend_bounds
from .formats import CORRECTIONS
from .keywords import KEYWORDS_WITH_DATA, KEYWORDS_WITH_NAMES
from .limits import Schema
from .patterns.quotes import with_exact_quotes

OPEN_OBJECT_KEYWORDS = {"patternProperties", "additionalProperties", "minProperties"}
STRUCTURE_KEYWORDS = {"properties", "required", "items", "prefixItems", *OPEN_OBJECT_KEYWORDS}


def tighten(nodes: list[Schema]) -> bool:
    """Make all the subschemas of a schema stricter in place.

    Returns whether an object is left with free keys, which could be spelled like its named ones.
    """
    closing = may_close(nodes)
    for node in nodes:
        if closing and _names_all_its_keys(node):
            node["additionalProperties"] = False
        _mend_patterns(node)
        add_format_pattern(node)
    mend_bounds(nodes)
    return any(map(_has_free_keys, nodes))


def may_close(nodes: list[Schema]) -> bool:
    """Closing an object is safe only where no other schema describes the same value."""
    return not any(map(_combines_schemas, nodes))


def subschemas(node: Any) -> Iterator[Schema]:
    """Every schema at any depth. Unknown keywords are entered too: a $ref may point into one."""
    if isinstance(node, list):
        for child in node:
            yield from subschemas(child)
    elif isinstance(node, dict):
        yield node
        for key, child in node.items():
            if key in KEYWORDS_WITH_NAMES and isinstance(child, dict):
                yield from subschemas(list(child.values()))
            elif key not in KEYWORDS_WITH_DATA:
                yield from subschemas(child)


def _combines_schemas(node: Schema) -> bool:
    """Whether the node applies more than one schema to the same value."""
    keywords = node.keys()
    if keywords & {"allOf", "oneOf", "patternProperties"}:
        return True
    if keywords >= {"anyOf", "$ref"}:
        return True
    described_elsewhere = keywords & {"anyOf", "$ref", "const", "enum"}
    described_here = keywords & STRUCTURE_KEYWORDS
    return bool(described_elsewhere and described_here)


def _properties(node: Schema) -> dict[str, Any]:
    properties = node.get("properties")
    return properties if isinstance(properties, dict) else {}


def _required(node: Schema) -> list[Any]:
    required = node.get("required")
    return required if isinstance(required, list) else []


def _names_all_its_keys(node: Schema) -> bool:
    """Whether an object lists properties, and neither needs nor mentions any other key."""
    properties = _properties(node)
    if not properties or node.keys() & OPEN_OBJECT_KEYWORDS:
        return False
    return all(isinstance(name, str) and name in properties for name in _required(node))


def _has_free_keys(node: Schema) -> bool:
    if node.get("patternProperties"):
        return True
    return bool(node.get("properties")) and node.get("additionalProperties") is not False


def _mend_patterns(node: Schema) -> None:
    if isinstance(node.get("pattern"), str):
        node["pattern"] = with_exact_quotes(node["pattern"])
    # A key cannot hold the character that these lose, since it has no \u escapes.
    by_pattern = node.get("patternProperties")
    if isinstance(by_pattern, dict):
        node["patternProperties"] = {with_exact_quotes(key): by_pattern[key] for key in by_pattern}


def add_format_pattern(node: Schema) -> None:
    name = node.get("format")
    if not isinstance(name, str) or name not in CORRECTIONS:
        return
    if "pattern" not in node:
        node["pattern"] = CORRECTIONS[name]
        return
    all_of = node.setdefault("allOf", [])
    if isinstance(all_of, list):
        all_of.append({"pattern": CORRECTIONS[name]})
