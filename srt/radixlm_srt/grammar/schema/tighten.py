"""Makes a schema stricter where llguidance would let an invalid document through."""

import math
from collections.abc import Iterator
from typing import Any

from .formats import CORRECTIONS
from .keywords import BOUNDS, KEYWORDS_WITH_DATA, KEYWORDS_WITH_NAMES, LARGEST_BOUND
from .limits import Schema

EXACT_INTEGERS = 2**53  # A double holds every integer below this.
EXACT_DIGITS = 15  # of a decimal, that survive in a double
OPEN_OBJECT_KEYWORDS = {"patternProperties", "additionalProperties", "minProperties"}
STRUCTURE_KEYWORDS = {"properties", "required", "items", "prefixItems", *OPEN_OBJECT_KEYWORDS}


def tighten(nodes: list[Schema]) -> bool:
    """Make all the subschemas of a schema stricter in place.

    Returns whether an object is left with free keys, which could be spelled like its named ones.
    """
    closing = may_close(nodes)
    bounds = [node[key] for node in nodes for key in node.keys() & BOUNDS.keys()]
    split_units = {math.trunc(bound) for bound in bounds if type(bound) is float and bound % 1}
    for node in nodes:
        if closing and _names_all_its_keys(node):
            node["additionalProperties"] = False
        for key in node.keys() & BOUNDS.keys():
            _move_bound_inward(node, key, split_units)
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


def _move_bound_inward(node: Schema, key: str, split_units: set[int]) -> None:
    """``split_units`` are the whole parts of the schema's bounds that have a fraction."""
    bound, inward = node[key], BOUNDS[key]
    if type(bound) not in (int, float) or inward * bound > LARGEST_BOUND:
        return  # It is where nothing leads, or llguidance refuses it.
    is_exclusive = key.startswith("exclusive") or node.get(f"exclusive{key.title()}") is True
    if inward * bound < -LARGEST_BOUND:
        node[key] = -inward * LARGEST_BOUND
    elif abs(bound) >= EXACT_INTEGERS:
        # llguidance rounds it to the nearest double, to which adding 1 does nothing.
        if is_exclusive or inward * float(bound) < inward * bound:
            node[key] = int(math.nextafter(bound, inward * math.inf))
    elif is_exclusive and bound in split_units:
        # Between 0 and 0.5, or any bounds with one whole part, it would let the integer through.
        whole_digits = len(str(abs(int(bound))))
        node[key] = bound + inward * 10.0 ** min(whole_digits - EXACT_DIGITS, 0)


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
