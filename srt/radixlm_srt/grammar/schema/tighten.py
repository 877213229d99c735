"""Makes a JSON Schema stricter where llguidance would let an invalid document through.

It also bounds the schema's size. A keyword of the wrong type is left for llguidance to refuse.
"""

import math
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

MAX_SUBSCHEMAS = 5000  # Compiling takes stack for each link of a $ref chain,
MAX_PROPERTIES = 1000  # and time for each pair of an object's properties.
INTEGER_LIMIT = 2**63
UNIQUE_MARK = "x-unique"  # in place of uniqueItems, which no grammar can express

KEYWORDS_WITH_DATA = ("const", "enum", "default", "examples")
KEYWORDS_WITH_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
OPEN_OBJECT_KEYWORDS = {"patternProperties", "additionalProperties", "minProperties"}
STRUCTURE_KEYWORDS = {"properties", "required", "items", "prefixItems", *OPEN_OBJECT_KEYWORDS}

# llguidance's formats let through what parsers refuse: the year 0, any 29 February, leap seconds
# and long addresses. These patterns apply on top of the formats, so they check only that.
YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
USUAL_DAY = r"((0[13-9]|1\d)-\d\d|02-([01]\d|2[0-8]))"  # any but 29 February
MULTIPLE_OF_FOUR = "(0[48]|[2468][048]|[13579][26])"
LEAP_YEAR = rf"(\d\d{MULTIPLE_OF_FOUR}|{MULTIPLE_OF_FOUR}00)"
DATE = f"({YEAR}-{USUAL_DAY}|{LEAP_YEAR}-02-29)"
TIME = r"\d\d:\d\d:[0-5]"
FORMAT_PATTERNS = {
    "date": f"^{DATE}",
    "date-time": f"^{DATE}.{TIME}",
    "time": f"^{TIME}",
    "email": "^[^@]{1,64}@",
}


def tighten(schema: Schema) -> bool:
    """Make a schema stricter in place, or raise ValueError if it cannot be enforced.

    Returns whether an object is left with free keys, which could be spelled like its named ones.
    """
    nodes = list(_subschemas(schema))
    if len(nodes) > MAX_SUBSCHEMAS:
        raise ValueError(f"it has more than {MAX_SUBSCHEMAS} subschemas")
    # Closing an object is safe only where no other schema describes the same value.
    may_close = not any(map(_combines_schemas, nodes))
    for node in nodes:
        _check_object(node)
        if may_close and _names_all_its_keys(node):
            node["additionalProperties"] = False
        _round_bounds_inward(node)
        _refuse_inexact_integers(node)
        _add_format_pattern(node)
        if node.pop("uniqueItems", False):
            node[UNIQUE_MARK] = True
    return any(map(_has_free_keys, nodes))


def _subschemas(node: Any) -> Iterator[Schema]:
    """Every schema at any depth. Unknown keywords are entered too: a $ref may point into one."""
    if isinstance(node, list):
        for child in node:
            yield from _subschemas(child)
    elif isinstance(node, dict):
        yield node
        for key, child in node.items():
            if key in KEYWORDS_WITH_NAMED_SCHEMAS and isinstance(child, dict):
                yield from _subschemas(list(child.values()))
            elif key not in KEYWORDS_WITH_DATA:
                yield from _subschemas(child)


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


def _check_object(node: Schema) -> None:
    if len(_properties(node)) > MAX_PROPERTIES:
        raise ValueError(f"an object has more than {MAX_PROPERTIES} properties")
    least = node.get("minProperties")
    if isinstance(least, int | float) and least > len(_required(node)) + 1:
        raise ValueError(
            "minProperties is more than one over the required keys, and a repeated key would count"
        )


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
    """Move a large integer bound to the next double inside it.

    llguidance reads every number as a double, and the nearest one may lie outside.
    """
    for key in ("minimum", "exclusiveMinimum"):
        bound = node.get(key)
        if type(bound) is int and float(bound) < bound:
            node[key] = int(math.nextafter(bound, math.inf))
    for key in ("maximum", "exclusiveMaximum"):
        bound = node.get(key)
        if type(bound) is int and float(bound) > bound:
            node[key] = int(math.nextafter(bound, -math.inf))


def _refuse_inexact_integers(node: Schema) -> None:
    """Refuse an integer that must be matched exactly, and that llguidance would round."""
    for key in ("const", "enum", "multipleOf"):
        values = [node.get(key)]
        for value in values:  # The list grows as lists and objects are opened.
            if isinstance(value, list):
                values += value
            elif isinstance(value, dict):
                values += value.values()
            elif isinstance(value, int) and (float(value) != value or abs(value) >= INTEGER_LIMIT):
                raise ValueError(f"{key} holds {value}, which is too large to be matched exactly")


def _add_format_pattern(node: Schema) -> None:
    name = node.get("format")
    if not isinstance(name, str) or name not in FORMAT_PATTERNS:
        return
    if "pattern" not in node:
        node["pattern"] = FORMAT_PATTERNS[name]
        return
    all_of = node.setdefault("allOf", [])
    if isinstance(all_of, list):
        all_of.append({"pattern": FORMAT_PATTERNS[name]})
