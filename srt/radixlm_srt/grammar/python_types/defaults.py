"""Lets a field keep its default where asking for it would make a document endless.

That is so for `child: "Node" = None` in the class Node, whose type does not take null.
"""

from typing import Any

from ..schema import Schema
from ..schema.tighten import subschemas

HAS_DEFAULT = "x-has-default"  # marks a field's schema until `excuse_endless_fields` has run


def excuse_endless_fields(root: Schema) -> None:
    """Stop requiring the marked fields that have no finite value, and remove the marks."""
    finite = _finite_references(root.get("$defs", {}))
    nodes = list(subschemas(root))
    for node in nodes:
        for name, field in node.get("properties", {}).items():
            has_default = isinstance(field, dict) and HAS_DEFAULT in field
            if has_default and name in node.get("required", []) and not _ends(field, finite):
                node["required"].remove(name)
    for node in nodes:
        node.pop(HAS_DEFAULT, None)


def _finite_references(definitions: dict[str, Schema]) -> set[str]:
    finite: set[str] = set()
    while True:
        found = {f"#/$defs/{name}" for name, node in definitions.items() if _ends(node, finite)}
        if found == finite:
            return finite
        finite = found


def _ends(node: Any, finite: set[str]) -> bool:
    """Whether a schema has a value that needs no reference but the ``finite`` ones."""
    if not isinstance(node, dict):
        return True
    if "$ref" in node:
        return node["$ref"] in finite
    if "anyOf" in node:
        return any(_ends(branch, finite) for branch in node["anyOf"])
    needed = [node.get("properties", {}).get(name) for name in node.get("required", [])]
    if node.get("minItems"):
        needed += node.get("prefixItems") or [node.get("items")]
    return all(_ends(child, finite) for child in needed)
