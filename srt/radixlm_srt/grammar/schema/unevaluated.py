"""Finds what the subschemas beside unevaluatedProperties or unevaluatedItems evaluate."""

from collections.abc import Callable
from typing import NamedTuple

from .document import Document
from .formulas import TRUE, AllOf, Atom, Formula, Object
from .keywords import REFERENCES
from .limits import MAX_SUBSCHEMAS, Place, Schema, UnenforceableError


class Evaluation(NamedTuple):
    """A subschema that describes the same value."""

    node: Schema
    condition: Formula  # under which it counts


def evaluations(
    place: Place, document: Document, formula: Callable[[Schema | bool], Formula]
) -> list[Evaluation]:
    own = {key: value for key, value in place.node.items() if key != place.keyword}
    found = []
    queue: list[tuple[Schema | bool, Formula]] = [(place.node, TRUE)]
    for node, condition in queue:  # The list grows.
        if isinstance(node, bool):
            continue
        if len(queue) > MAX_SUBSCHEMAS:
            raise UnenforceableError("is beside too many subschemas")
        found.append(Evaluation(own if node is place.node else node, condition))
        targets = [document.target(node, keyword) for keyword in REFERENCES if keyword in node]
        queue += [(child, condition) for child in (*node.get("allOf", []), *targets)]
        for child, test in _conditional_children(node, formula):
            queue.append((child, AllOf((condition, test))))
    return found


def _conditional_children(
    node: Schema, formula: Callable[[Schema | bool], Formula]
) -> list[tuple[Schema | bool, Formula]]:
    found = [(child, formula(child)) for child in (*node.get("anyOf", []), *node.get("oneOf", []))]
    if "if" in node:
        test = formula(node["if"])
        found += [(node["if"], test), (node.get("then", True), test)]
        found.append((node.get("else", True), test.negation))
    for keyword in ("dependentSchemas", "dependencies"):
        for name, child in node.get(keyword, {}).items():
            if not isinstance(child, list):
                absent = Object(values=((name, TRUE.negation),))
                found.append((child, Atom("object", Object(required=(name,)), (absent,))))
    return found


class Evaluated:
    """The keys that are evaluated, and under which conditions."""

    def __init__(self, found: list[Evaluation]) -> None:
        self.patterns: list[str] = []
        self.conditions_for_all: list[Formula] = []
        conditions: dict[str, list[Formula]] = {}
        for node, condition in found:
            if node.keys() & {"additionalProperties", "unevaluatedProperties"}:
                self.conditions_for_all.append(condition)
            elif node.get("patternProperties") and condition is not TRUE:
                raise UnenforceableError("depends on patternProperties that may not apply")
            else:
                self.patterns += node.get("patternProperties", {})
            for name in node.get("properties", {}):
                conditions.setdefault(name, []).append(condition)

        self.names = list(conditions)
        # Names, by the conditions of which one must hold for them to be evaluated.
        self.conditional_names: dict[tuple[Formula, ...], tuple[str, ...]] = {}
        for name, options in conditions.items():
            if TRUE not in options:
                key = tuple(options)
                self.conditional_names[key] = (*self.conditional_names.get(key, ()), name)


def unevaluated_start(found: list[Evaluation]) -> int | None:
    """The index of the first item that is not evaluated, or None if all are."""
    start = 0
    for node, condition in found:
        if not node.keys() & {"prefixItems", "items", "unevaluatedItems", "contains"}:
            continue
        if condition is not TRUE or "contains" in node:
            raise UnenforceableError("depends on contains, or on items that may not apply")
        items = node.get("items", [])
        has_rest = "items" in node and "additionalItems" in node
        if has_rest or not isinstance(items, list) or "unevaluatedItems" in node:
            return None
        start = max(start, len(items), len(node.get("prefixItems", [])))
    return start
