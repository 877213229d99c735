"""Drafts every formula that the root leads to, and finds which of them have a value at all."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from .arrays import array_drafts
from .drafts import Draft, Drafts
from .formulas import FALSE, KINDS, TRUE, Formula, Keyword, Not, Scalar, exact
from .keywords import LARGEST_COUNT
from .limits import Place, Schema, UnenforceableError
from .numbers import number_drafts
from .objects import object_drafts
from .solver import Solver
from .strings import certain_values, string_drafts

COUNTING_DEPTH = 4  # levels of arrays and objects, in counting a formula's values


class Graph:
    def __init__(self, root: Formula, solver: Solver, may_close: bool) -> None:
        self._solver = solver
        self._may_close = may_close
        self.drafts: dict[Formula, dict[str, Drafts]] = {}  # by formula and then by kind
        self.uses = Counter([root])
        queue = [root]
        for formula in queue:  # The list grows.
            self.drafts[formula] = self._draft(formula)
            for draft in self._all_drafts(formula):
                for child in formulas_in(draft.schema):
                    solver.budget.spend()
                    self.uses[child] += 1
                    if self.uses[child] == 1:
                        queue.append(child)
        self._live = self._find_live()

    def _draft(self, formula: Formula) -> dict[str, Drafts]:
        found: dict[str, Drafts] = defaultdict(list)
        if formula is TRUE:
            return {"any": [Draft({})]}
        try:
            for kind in KINDS:
                for shape in self._solver.shapes(formula, kind):
                    found[kind] += self._shape_drafts(shape, kind)
        except UnenforceableError as error:
            raise error.at(some_place(formula)) from None
        return found

    def _shape_drafts(self, shape: Any, kind: str) -> Drafts:
        solver = self._solver
        solver.budget.spend(20)
        if isinstance(shape, Scalar) and shape.values is not None:
            values = certain_values(shape, solver.patterns)
            return [Draft({"enum": values})] if values else []
        if kind == "object":
            return object_drafts(shape, solver, self._may_close)
        if kind == "array":
            return array_drafts(shape, solver)
        return string_drafts(shape, solver.patterns) if kind == "string" else number_drafts(shape)

    def _all_drafts(self, formula: Formula) -> list[Draft]:
        groups = self.drafts[formula].values()
        return [draft for group in groups for draft in group if isinstance(draft, Draft)]

    def _find_live(self) -> set[Formula]:
        """A formula has a value once all the needs of one of its drafts have."""
        waiting: dict[Formula, list[tuple[Formula, set[Formula]]]] = defaultdict(list)
        ready = []
        for formula in self.drafts:
            for draft in self._all_drafts(formula):
                needs = set(draft.needs)
                for need in needs:
                    waiting[need].append((formula, needs))
                if not needs:
                    ready.append(formula)
        for found in ready:  # The list grows.
            for formula, needs in waiting.pop(found, []):
                needs.remove(found)
                if not needs:
                    ready.append(formula)
        return set(ready)

    def is_live(self, formula: Formula) -> bool:
        return formula in self._live

    def live(self, drafts: Drafts) -> list[Draft]:
        return [
            one for one in drafts if isinstance(one, Draft) and self._live.issuperset(one.needs)
        ]

    def loss(self, drafts: Drafts) -> UnenforceableError | None:
        """Why drafts that have no values might have had some, if anything had to be left out."""
        pending = list(drafts)
        seen = {FALSE}
        for draft in pending:  # The list grows.
            self._solver.budget.spend()
            if isinstance(draft, UnenforceableError):
                return draft
            for need in draft.needs:
                if need not in self._live and need not in seen:
                    seen.add(need)
                    pending += [one for group in self.drafts[need].values() for one in group]
        return None

    def count(self, formulas: list[Formula], depth: int = COUNTING_DEPTH) -> float:
        """At least as many as the values that satisfy any of the formulas. It may be infinite."""
        listed = set()
        total: float = 0
        for formula in set(formulas):
            for kind, drafts in self.drafts[formula].items():
                for schema, _ in self.live(drafts):
                    self._solver.budget.spend()
                    listed |= {(kind, value) for value in schema.get("enum", [])}
                    total += 0 if "enum" in schema else self._count_draft(schema, depth)
        return total + len(listed)

    def _count_draft(self, schema: Schema, depth: int) -> float:
        kind = schema.get("type")
        if kind == "integer" and schema.keys() >= {"minimum", "maximum"}:
            span = exact(schema["maximum"]) - exact(schema["minimum"])
            return min(span // schema.get("multipleOf", 1) + 1, LARGEST_COUNT)
        if kind == "string" and schema.keys() & {"pattern", "allOf"}:
            return self._solver.patterns.count(schema)
        if not depth:
            return math.inf
        if kind == "array" and schema.get("minItems", 0) == schema.get("maxItems"):
            prefix = schema.get("prefixItems", [])
            if len(prefix) >= schema["maxItems"]:
                items = prefix[: schema["maxItems"]]
                return math.prod(float(self.count([item], depth - 1)) for item in items)
        is_record = kind == "object" and "patternProperties" not in schema
        if is_record and not self.is_live(schema["additionalProperties"]):
            records = 1.0
            for name, value in schema["properties"].items():
                values = self.count([value], depth - 1)
                records *= values if name in schema["required"] else values + 1  # or left out
            return records
        return math.inf


def formulas_in(schema: Schema) -> Iterator[Formula]:
    yield from schema.get("prefixItems", [])
    yield from schema.get("properties", {}).values()
    yield from schema.get("patternProperties", {}).values()
    yield from (schema[key] for key in ("items", "additionalProperties") if key in schema)


def some_place(formula: Formula) -> Place | None:
    """The last keyword of a formula, which is the likeliest to have split it."""
    if isinstance(formula, Not):
        return some_place(formula.part)
    if isinstance(formula, Keyword):
        return formula.place
    places = map(some_place, reversed(getattr(formula, "parts", ())))
    return next(filter(None, places), None)
