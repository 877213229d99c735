"""Which keywords there are, where they hold subschemas, and what a well-formed value of each is."""

from collections.abc import Callable, Iterator
from typing import Any

from .limits import Schema

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
INTEGER_LIMIT = 2**63
LARGEST_BOUND = 2**63 - 1024  # the last double below that. llguidance fails on a range beyond it.
LARGEST_COUNT = 2**64 - 1
LARGEST_STEP = 2**32 - 1  # llguidance keeps the digits of a multipleOf in 32 bits.

DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
UNSUPPORTED = ("unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef")
NEGATING = ("not", "if", "oneOf")  # A looser subschema makes these stricter.
COUNTS = (
    *("minLength", "maxLength", "minItems", "maxItems"),
    *("minProperties", "maxProperties", "minContains", "maxContains"),
)
# Each bound, with the direction in which it allows numbers.
BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
KEYWORDS_WITH_DATA = ("const", "enum", "default", "examples")
KEYWORDS_WITH_NAMES = ("properties", "patternProperties", "$defs", "definitions")
WITH_SCHEMA = {
    *("additionalProperties", "propertyNames", "items", "additionalItems", "contains"),
    *("not", "if", "then", "else"),
}
WITH_LISTED_SCHEMAS = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
WITH_NAMED_SCHEMAS = {"properties", "patternProperties", "dependencies", "dependentSchemas"}
WITH_SUBSCHEMAS = WITH_SCHEMA | WITH_LISTED_SCHEMAS | WITH_NAMED_SCHEMAS
# llguidance refuses these.
FOREIGN = {
    *("not", "if", "then", "else", *DEPENDENCIES, "propertyNames"),
    *("contains", "minContains", "maxContains", "uniqueItems"),
    *("$dynamicAnchor", "$recursiveAnchor"),
}


def children(keyword: str, value: Any) -> Iterator[tuple[str, Schema]]:
    """The subschemas of a keyword that are objects, each with its path from the keyword."""
    if isinstance(value, list) and keyword in WITH_LISTED_SCHEMAS:
        found = [(f"/{index}", child) for index, child in enumerate(value)]
    elif isinstance(value, dict) and keyword in WITH_NAMED_SCHEMAS:
        found = [(f"/{escape(name)}", child) for name, child in value.items()]
    else:
        found = [("", value)] if keyword in WITH_SCHEMA else []
    return ((path, child) for path, child in found if isinstance(child, dict))


def escape(name: str) -> str:
    """A name as a step of a JSON pointer."""
    return name.replace("~", "~0").replace("/", "~1")


def is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_schemas(value: Any) -> bool:
    return isinstance(value, list) and all(map(is_schema, value))


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1.79e308


def _is_type(value: Any) -> bool:
    return all(name in TYPES for name in (value if isinstance(value, list) else [value]))


def _is_count(value: Any) -> bool:
    return _is_number(value) and value == int(value) and 0 <= value <= LARGEST_COUNT


def _is_map_of(is_member: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(is_member, value.values()))


def _is(kind: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kind)


def _forms(keywords: Any, test: Callable[[Any], bool], name: str) -> dict[str, Any]:
    return dict.fromkeys(keywords, (test, name))


# For each keyword that constrains a value: a test of its form, and that form in words.
FORMS: dict[str, tuple[Callable[[Any], bool], str]] = {
    **_forms(WITH_SCHEMA, is_schema, "a schema"),
    **_forms(WITH_LISTED_SCHEMAS, _is_schemas, "a list of schemas"),
    **_forms(WITH_NAMED_SCHEMAS, _is_map_of(is_schema), "an object of schemas"),
    **_forms(COUNTS, _is_count, "a count"),
    **_forms(["minimum", "maximum"], _is_number, "a number"),
    **_forms(["pattern", "format", "$ref"], _is(str), "a string"),
    **_forms(["uniqueItems", "nullable"], _is(bool), "a boolean"),
    **_forms(
        ["exclusiveMinimum", "exclusiveMaximum"],
        lambda value: isinstance(value, bool) or _is_number(value),
        "a number or a boolean",
    ),
    "items": (lambda value: is_schema(value) or _is_schemas(value), "a schema or a list of them"),
    "dependencies": (
        _is_map_of(lambda value: is_schema(value) or _is_names(value)),
        "an object of schemas or of lists of names",
    ),
    "dependentRequired": (_is_map_of(_is_names), "an object of lists of names"),
    "required": (_is_names, "a list of names"),
    "type": (_is_type, f"one or more of {', '.join(TYPES)}"),
    "multipleOf": (lambda value: _is_number(value) and value > 0, "a number above 0"),
    "enum": (_is(list), "a list"),
    **_forms(["const", *UNSUPPORTED], lambda value: True, "a value"),
}


def says_nothing(node: Schema, keyword: str) -> bool:
    """Whether a keyword is malformed in one of the harmless ways that generators have."""
    value = node[keyword]
    if keyword not in FORMS or FORMS[keyword][0](value):
        return False
    if keyword == "required" and isinstance(value, bool):  # Draft 3's way
        return True
    if keyword in (*BOUNDS, "multipleOf") and node.get("type") in ("string", "array", "object"):
        return True
    return value is None or keyword == "nullable"


def fault(keyword: str, value: Any) -> str | None:
    """Why the value of a keyword in FORMS cannot be enforced, if it cannot."""
    is_well_formed, form = FORMS[keyword]
    if not is_well_formed(value):
        return f"must be {form}, not {value!r:.60}"
    if keyword in UNSUPPORTED:
        return "is not supported"
    if keyword in BOUNDS and BOUNDS[keyword] * value >= LARGEST_BOUND:
        return "leaves only numbers of more than 64 bits"
    if keyword in ("const", "enum"):
        return _inexact_integer(value)
    if keyword == "multipleOf" and has_too_many_digits(value):
        return "has too many digits"
    return None


def has_too_many_digits(step: float) -> bool:
    while step != int(step):
        step *= 10
    return step > LARGEST_STEP


def _inexact_integer(constant: Any) -> str | None:
    """llguidance reads every number as a double, and would round a large integer."""
    values = [constant]
    for value in values:  # The list grows as lists and objects are opened.
        if isinstance(value, list):
            values += value
        elif isinstance(value, dict):
            values += value.values()
        elif isinstance(value, int) and (abs(value) >= INTEGER_LIMIT or float(value) != value):
            return f"holds {value}, which is too large to be matched exactly"
    return None
