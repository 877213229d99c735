"""Reads Pydantic's core schemas, which say all that it checks. Its JSON Schemas say only some."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pydantic import PydanticInvalidForJsonSchema

from ..schema import Schema

Core = Mapping[str, Any]  # a node of a core schema

LOWER_LIMITS = ("gt", "ge", "min_length")
UPPER_LIMITS = ("lt", "le", "max_length", "max_digits", "decimal_places")
LIMITS = (*LOWER_LIMITS, *UPPER_LIMITS, "multiple_of", "allow_inf_nan", "pattern")
BOUNDS = ("gt", "ge", "lt", "le")

# Nodes that hand their JSON input on, and the key of the node that gets it.
WRAPPERS = {
    "nullable": "schema",
    "default": "schema",
    "custom-error": "schema",
    "function-before": "schema",
    "function-after": "schema",
    "function-wrap": "schema",
    "json-or-python": "json_schema",
    "lax-or-strict": "lax_schema",
}


class RefusedTypeError(PydanticInvalidForJsonSchema):
    """No grammar makes a type always parse. In a union, Pydantic goes on with the other types."""


def own_validator(node: Core) -> str:
    """The name of the function with which a node validates, if it is one of Pydantic's own."""
    if not node.get("type", "").startswith("function-"):
        return ""
    function = node["function"]["function"]
    if isinstance(function, partial):
        function = function.func
    if not (getattr(function, "__module__", None) or "").startswith("pydantic."):
        return ""
    return getattr(function, "__qualname__", "").rpartition("<locals>.")[2]


def limits_checked_after(node: Core) -> dict[str, Any]:
    """The limit that a node checks on its inner node's result, which could not take it itself."""
    name = own_validator(node)
    if name == "forbid_inf_nan_check":
        return {"allow_inf_nan": False}
    if not name or node["type"] != "function-after":
        return {}
    return limits_of(getattr(node["function"]["function"], "keywords", {}))


def limits_of(node: Core) -> dict[str, Any]:
    return {name: node[name] for name in LIMITS if node.get(name) is not None}


def with_limits(node: Core, limits: Mapping[str, Any]) -> Core:
    """A node with further limits. Of two of a kind, the tighter holds."""
    merged = dict(node) | dict(limits)
    for name in limits.keys() & limits_of(node).keys():
        if name in LOWER_LIMITS:
            merged[name] = max(node[name], limits[name])
        elif name in UPPER_LIMITS:
            merged[name] = min(node[name], limits[name])
        elif node[name] != limits[name] and name != "allow_inf_nan":
            raise RefusedTypeError(f"{name} is given twice for one value")
    return merged


def choices_of(union: Core) -> list[Core]:
    """A union's nodes, without the labels that some have."""
    return [one[0] if isinstance(one, tuple) else one for one in union["choices"]]


def map_leaves(node: Core, change: Callable[[Core], Core], is_leaf: Callable[[Core], bool]) -> Core:
    """A copy in which each node that reads the JSON value itself has been changed."""
    # With its name, Pydantic would take the copy for the original.
    copy = {key: value for key, value in node.items() if key != "ref"}
    if node["type"] == "union":
        return copy | {"choices": [map_leaves(one, change, is_leaf) for one in choices_of(node)]}
    if node["type"] not in WRAPPERS or is_leaf(node):
        return change(copy)
    key = WRAPPERS[node["type"]]
    copy.pop("strict", None)  # With it, Pydantic would describe the other branch.
    return copy | {key: map_leaves(node[key], change, is_leaf)}


def node_for(schema: Schema) -> Core:
    """A node whose JSON Schema is the given one."""
    return {"type": "any", "metadata": {"pydantic_js_functions": [lambda *_: dict(schema)]}}


def string_matching(*patterns: str) -> Schema:
    """The schema of a string that matches all the patterns, each as a whole."""
    first, *others = ({"pattern": f"^(?:{pattern})$"} for pattern in patterns)
    schema: Schema = {"type": "string", **first}
    return schema | {"allOf": others} if others else schema
