"""Tells a schema that llguidance enforces as it stands from one that must be rewritten."""

import math

from ...text.formats.kinds import kind_of
from .document import Document
from .formats import INTEGER_FORMATS, NATIVE_FORMATS
from .keywords import FOREIGN, FORMS
from .limits import Schema

APPLICATORS = {"$ref", "allOf", "anyOf", "const", "enum"}
ANNOTATIONS = {"$comment", "$defs", "definitions", "title", "description", "default", "examples"}
RANGES = [("minLength", "maxLength"), ("minItems", "maxItems"), ("minimum", "maximum")]
PLAIN_KEYWORDS = {
    *("type", "properties", "required", "additionalProperties", "items", "format"),
    *(keyword for ends in RANGES for keyword in ends),
}
DRAFTS = ("draft-04/", "draft-06/", "draft-07/", "draft/2019-09/", "draft/2020-12/")
DIALECTS = {f"json-schema.org/{draft}schema" for draft in DRAFTS}


def is_foreign(node: Schema) -> bool:
    """Whether a subschema has something that llguidance always refuses, or takes but ignores."""
    if not FOREIGN.isdisjoint(node) or node.get("nullable"):
        return True
    if node.get("format") in INTEGER_FORMATS:
        return True
    if node.get("minProperties", 0) > len(set(node.get("required", []))) + 1:
        return True  # It would count a repeated key.
    return "additionalItems" in node and bool(node.keys() & {"prefixItems", *APPLICATORS})


def is_plain(document: Document, all_nodes: list[Schema]) -> bool:
    """Whether llguidance is sure to take a schema that has nothing foreign."""
    if not all(map(_has_plain_keywords, document.nodes)):
        return False
    return all(map(_has_plain_uris, all_nodes)) and not document.in_place_cycle()


def _has_plain_uris(node: Schema) -> bool:
    """llguidance reads each URI in a schema, even where nothing leads."""
    if node.keys() & {"$id", "id", "$anchor"}:
        return False
    if "$schema" in node and str(node["$schema"]).rstrip("#").partition("//")[2] not in DIALECTS:
        return False
    reference = str(node.get("$ref", "#"))
    name = reference.removeprefix("#/$defs/").removeprefix("#/definitions/")
    return reference == "#" or (name != reference and name.isascii() and name.isidentifier())


def _has_plain_keywords(node: Schema) -> bool:
    """Whether a subschema's own keywords plainly leave it a value."""
    keywords = node.keys() & FORMS.keys()
    if keywords & {"$ref", "anyOf"}:
        return len(node.keys() - ANNOTATIONS) == 1 and all(node.get("anyOf") or ["$ref" in node])
    if keywords - {"type"} in ({"enum"}, {"const"}):
        return _has_value_of_its_type(node)
    if not keywords <= PLAIN_KEYWORDS or node.get("type") == []:
        return False
    if "format" in node and (keywords - {"type", "format"} or node["format"] not in NATIVE_FORMATS):
        return False
    return _has_room(node) and _allows_what_it_needs(node)


def _has_value_of_its_type(node: Schema) -> bool:
    values = node["enum"] if "enum" in node else [node["const"]]
    kinds = ("integer" if type(value) is int else kind_of(value) for value in values)
    return any(node.get("type", kind) == kind for kind in kinds)


def _has_room(node: Schema) -> bool:
    for least, most in RANGES:
        low = node.get(least, -math.inf)
        high = node.get(most, math.inf)
        if low + 1 > high:
            return False
    return True


def _allows_what_it_needs(node: Schema) -> bool:
    properties = node.get("properties", {})
    if any(properties.get(name, False) is False for name in node.get("required", [])):
        return False
    return isinstance(node.get("items", {}), dict)
