"""Makes a schema stricter where llguidance would let an invalid document through."""

import math
from collections.abc import Iterator
from typing import Any

from .formats import CORRECTIONS
from .keywords import BOUNDS, KEYWORDS_WITH_DATA, KEYWORDS_WITH_NAMES, LARGEST_BOUND
from .limits import Schema

EXACT_INTEGERS = 2**53  # A double holds every integer below this.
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
        _round_bounds_inward(node)
        add_format_pattern(node)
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


def _round_bounds_inward(node: Schema) -> None:
    """Move a large bound to the next double inside it, and into the range of 64 bits.

    llguidance reads every number as a double, and the nearest one may lie outside. It also adds 1
    to an exclusive bound, which does nothing to a large double.
    """
    for key in node.keys() & BOUNDS:
        bound, inward = node[key], BOUNDS[key]
        if type(bound) not in (int, float) or abs(bound) < EXACT_INTEGERS:
            continue
        is_exclusive = key.startswith("exclusive") or node.get(f"exclusive{key.title()}") is True
        if inward * bound < -LARGEST_BOUND:
            node[key] = -inward * LARGEST_BOUND
        elif is_exclusive or inward * float(bound) < inward * bound:
            node[key] = int(math.nextafter(bound, inward * math.inf))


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
