"""Makes a JSON Schema stricter where llguidance would let an invalid document through, and bounds its size."""

import math
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

# Compiling takes stack for each link of a $ref chain, and time for each pair of an object's properties.
MAX_SUBSCHEMAS = 5000
MAX_PROPERTIES = 1000

VALUES = ("const", "enum", "default", "examples")
NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
OBJECT_KEYWORDS = {"properties", "required", "patternProperties", "additionalProperties", "minProperties"}
BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}  # and which way is inward

YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
FOURS = "(0[48]|[2468][048]|[13579][26])"
DATE = rf"({YEAR}-((0[13-9]|1\d)-\d\d|02-([01]\d|2[0-8]))|(\d\d{FOURS}|{FOURS}00)-02-29)"
TIME = r"\d\d:\d\d:[0-5]"
# llguidance's formats let through the year 0, any 29 February, leap seconds and long addresses, which parsers refuse.
FORMATS = {"date": f"^{DATE}", "date-time": f"^{DATE}.{TIME}", "time": f"^{TIME}", "email": "^[^@]{1,64}@"}


def tighten(schema: Schema) -> bool:
    """Changes it in place, or raises ValueError. Returns whether a free key could still be spelled like a named one."""
    nodes = list(_subschemas(schema))
    if len(nodes) > MAX_SUBSCHEMAS:
        raise ValueError(f"it has more than {MAX_SUBSCHEMAS} subschemas")
    # Closing an object is safe only where no other schema describes the same value.
    combined = any(map(_combines, nodes))
    for node in nodes:
        named = node.get("properties") if isinstance(node.get("properties"), dict) else {}
        required = node["required"] if isinstance(node.get("required"), list) else []
        if len(named) > MAX_PROPERTIES:  # type: ignore[arg-type]
            raise ValueError(f"an object has more than {MAX_PROPERTIES} properties")
        plain = not combined and node.keys() & OBJECT_KEYWORDS <= {"properties", "required"}
        if named and plain and all(isinstance(name, str) and name in named for name in required):
            node["additionalProperties"] = False
        least = node.get("minProperties")
        if isinstance(least, int | float) and least > len(required) + 1:
            raise ValueError("minProperties is more than one over the required keys, and a repeated key would count")
        _keep_integers_exact(node)
        if isinstance(name := node.get("format"), str) and name in FORMATS:
            if "pattern" not in node:
                node["pattern"] = FORMATS[name]
            elif isinstance(others := node.setdefault("allOf", []), list):
                others.append({"pattern": FORMATS[name]})
    return any(
        (node.get("properties") and node.get("additionalProperties") is not False) or node.get("patternProperties")
        for node in nodes
    )


def _subschemas(node: Any) -> Iterator[Schema]:
    """Unknown keywords are entered too, since a $ref may point into one."""
    if isinstance(node, list):
        for child in node:
            yield from _subschemas(child)
    elif isinstance(node, dict):
        yield node
        for key, child in node.items():
            if key not in VALUES:
                yield from _subschemas(list(child.values()) if key in NAMED_SCHEMAS and type(child) is dict else child)


def _combines(node: Schema) -> bool:
    ways = node.keys() & {"anyOf", "$ref", "const", "enum"}
    beside = node.keys() & {*OBJECT_KEYWORDS, "items", "prefixItems"}
    return bool(node.keys() & {"allOf", "oneOf", "patternProperties"} or (ways and beside) or ways >= {"anyOf", "$ref"})


def _keep_integers_exact(node: Schema) -> None:
    """llguidance reads every number as a double."""
    for key, inward in BOUNDS.items():
        if type(bound := node.get(key)) is int and (int(rounded := float(bound)) - bound) * inward < 0:
            node[key] = int(math.nextafter(rounded, inward * math.inf))
    for key in ("const", "enum", "multipleOf"):
        values = [node.get(key)]
        for value in values:
            if isinstance(value, list | dict):
                values += value.values() if isinstance(value, dict) else value
            elif isinstance(value, int) and (float(value) != value or abs(value) >= 2**63):
                raise ValueError(f"{key} holds {value}, which is too large to be matched exactly")
