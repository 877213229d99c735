"""Tells a schema that llguidance enforces as it stands from one that must be rewritten."""

from .document import Document
from .formats import INTEGER_FORMATS, NATIVE_FORMATS
from .formulas import kind_of
from .keywords import FOREIGN, FORMS
from .limits import Budget, Schema
from .patterns import is_native, objection

APPLICATORS = {"$ref", "allOf", "anyOf", "const", "enum"}
# Beside any other key, llguidance opens a reference, which it cannot do to a recursive one.
PASSED_OVER = {
    *("$anchor", "$comment", "$defs", "$id", "$schema", "definitions", "id", "title"),
    *("description", "default", "examples", "readOnly", "writeOnly"),
}
# What llguidance fails to intersect with another schema, or to read apart from its neighbours.
FRAGILE = {"patternProperties", "minProperties", "maxProperties", "additionalItems"}
STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength")
NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
DRAFTS = ("draft-04/", "draft-06/", "draft-07/", "draft/2019-09/", "draft/2020-12/")


def is_foreign(document: Document, budget: Budget) -> bool:
    """Whether a schema has something that llguidance never enforces."""
    for node in document.nodes:
        if not FOREIGN.isdisjoint(node) or _has_foreign_format(node):
            return True
        if node.get("minProperties", 0) > len(set(node.get("required", []))) + 1:
            return True
        if "additionalItems" in node and ("prefixItems" in node or node.keys() & APPLICATORS):
            return True
        patterns = [node["pattern"]] if "pattern" in node else []
        for pattern in (*patterns, *node.get("patternProperties", {})):
            budget.check()
            if not is_native(pattern):
                return True
    return False


def _has_foreign_format(node: Schema) -> bool:
    name = node.get("format")
    if name is None or name in NATIVE_FORMATS:
        return False
    return name in INTEGER_FORMATS or node.get("type") not in ("integer", "number")


def is_doubtful(document: Document, all_nodes: list[Schema], strict: bool, budget: Budget) -> bool:
    """Whether llguidance may refuse a schema that has nothing foreign.

    If it must not fail, a schema is not trusted with an intersection, which could be empty.
    """
    nodes = document.nodes
    if any(_is_doubtful(node, budget) for node in nodes):
        return True
    if any(_names_a_resource(node, strict) for node in all_nodes):
        return True
    if not strict and (any(map(_intersects, nodes)) or document.is_recursive()):
        return True
    if not any(map(_opens_references, nodes)):
        return False
    return any(node.keys() & FRAGILE for node in nodes) or document.is_recursive()


def _opens_references(node: Schema) -> bool:
    if "allOf" in node and len(node["allOf"]) > 1:
        return True
    return bool(node.keys() & {"$ref", "anyOf", "allOf"}) and len(node.keys() - PASSED_OVER) > 1


def _intersects(node: Schema) -> bool:
    keywords = node.keys() & FORMS.keys()
    if keywords & {"enum", "const"}:
        return len(keywords - {"type"}) > 1
    return "allOf" in node or (bool(keywords & APPLICATORS) and len(keywords) > 1)


def _names_a_resource(node: Schema, strict: bool) -> bool:
    """llguidance reads each URI in a schema, even where nothing leads."""
    reference = node.get("$ref")
    if isinstance(reference, str) and not (reference.startswith("#") and _is_plain(reference)):
        return True
    dialect = node.get("$schema")
    if dialect is not None and not any(
        f"//json-schema.org/{one}" in str(dialect) for one in DRAFTS
    ):
        return True
    return not strict and bool(node.keys() & {"$id", "id"})


def _is_plain(reference: str) -> bool:
    return reference.isascii() and set(reference).isdisjoint(' "<>[\\]^`{|}')


def _is_doubtful(node: Schema, budget: Budget) -> bool:
    if "oneOf" in node or _may_be_empty(node):
        return True
    if node.keys() & {"minProperties", "maxProperties"}:
        return not node.get("properties", {}).keys() <= set(node.get("required", []))
    if len(node.get("patternProperties", {})) > 1:
        budget.check()
        return bool(
            objection({"patternProperties": dict.fromkeys(node["patternProperties"], True)})
        )
    return False


def _may_be_empty(node: Schema) -> bool:
    """Whether a schema's own keywords may leave no value, or are more than llguidance can weigh."""
    keywords = node.keys()
    if any(node.get(keyword) == [] for keyword in ("enum", "anyOf", "type")):
        return True
    for size in ("Length", "Items", "Properties"):
        if node.get(f"min{size}", 0) > node.get(f"max{size}", float("inf")):
            return True
    if "type" in node and keywords & {"enum", "const"} and not _has_value_of_its_type(node):
        return True
    if len(keywords & NUMBER_KEYWORDS) > 1:
        limits = {keyword: node[keyword] for keyword in keywords & NUMBER_KEYWORDS}
        if objection({"type": node.get("type", "number"), **dict(sorted(limits.items()))}):
            return True
    if keywords & {"pattern", "format"} and len(keywords & STRING_KEYWORDS) > 1:
        limits = {keyword: node[keyword] for keyword in STRING_KEYWORDS if keyword in node}
        if objection({"type": "string", **limits}):
            return True
    return _lacks_a_required_value(node)


def _has_value_of_its_type(node: Schema) -> bool:
    types = node["type"] if isinstance(node["type"], list) else [node["type"]]
    values = node["enum"] if "enum" in node else [node["const"]]
    return any(
        kind_of(value) in types or (type(value) is int and "integer" in types) for value in values
    )


def _lacks_a_required_value(node: Schema) -> bool:
    properties = node.get("properties", {})
    others = node.get("additionalProperties")
    if any(properties.get(name, others) is False for name in node.get("required", [])):
        return True
    if "minProperties" in node and others is False:
        return True
    if len(node.get("required", [])) > node.get("maxProperties", float("inf")):
        return True
    items = node.get("items")
    listed = items if isinstance(items, list) else node.get("prefixItems", [])
    rest = node.get("additionalItems") if isinstance(items, list) else items
    return False in [*listed, rest][: node.get("minItems", 0)]
