"""Writes a graph of drafts as one schema, with a definition for each formula that is shared."""

from typing import Any

from .drafts import UNIQUE_MARK, Draft, Drafts
from .formulas import KINDS, TRUE, Formula
from .graph import Graph, formulas_in
from .limits import MAX_SUBSCHEMAS, Budget, Schema, UnenforceableError

MAX_DEPTH = 16  # of formulas written in place. llguidance reads JSON of up to 128 levels.
FEW_VALUES = 1024  # that unique items may have, for their count to bound the array's length
LONGEST_REPEATED = 100  # characters. A shorter schema with no subschemas is written at each use.


class Writer:
    def __init__(self, graph: Graph, budget: Budget) -> None:
        self._graph = graph
        self._budget = budget
        self._names: dict[Formula, str] = {}
        self._pending: list[Formula] = []
        self._leaves: dict[Formula, Schema] = {}

    def write(self, root: Formula) -> Schema:
        schema = self._body(root, depth=0)
        definitions = {}
        for formula in self._pending:  # The list grows.
            definitions[self._names[formula]] = self._body(formula, depth=0)
        if len(definitions) > MAX_SUBSCHEMAS:
            raise UnenforceableError(f"is rewritten as more than {MAX_SUBSCHEMAS} subschemas")
        return schema | {"$defs": definitions} if definitions else schema

    def _use(self, formula: Formula, depth: int) -> Schema | bool:
        self._budget.spend()
        if formula is TRUE:
            return True
        if not self._graph.is_live(formula):
            self._options(formula)  # It raises if values were lost.
            return False
        if self._graph.uses[formula] == 1 and depth < MAX_DEPTH:
            return self._body(formula, depth + 1)
        if formula not in self._names and formula not in self._leaves:
            self._share(formula)
        if formula in self._leaves:
            return dict(self._leaves[formula])
        return {"$ref": f"#/$defs/{self._names[formula]}"}

    def _share(self, formula: Formula) -> None:
        options = self._options(formula)
        is_leaf = len(options) == 1 and not any(formulas_in(options[0]))
        if is_leaf and "allOf" not in options[0] and len(str(options)) <= LONGEST_REPEATED:
            self._leaves[formula] = options[0]
        else:
            self._names[formula] = f"s{len(self._names)}"
            self._pending.append(formula)

    def _body(self, formula: Formula, depth: int) -> Schema:
        options = [self._filled(schema, depth) for schema in self._options(formula)]
        return options[0] if len(options) == 1 else {"anyOf": options}

    def _options(self, formula: Formula) -> list[Schema]:
        """The drafts that have values. A kind may be lost whole only where no type was named."""
        options = []
        kinds = 0
        loss = None
        for drafts in self._graph.drafts[formula].values():
            live: Drafts = [self._with_unique_items(draft) for draft in self._graph.live(drafts)]
            kept = [draft.schema for draft in live if isinstance(draft, Draft)]
            options += kept
            if kept:
                kinds += 1
            else:
                loss = loss or self._graph.loss(live or drafts)
        if loss and kinds < len(KINDS) // 2:
            raise loss
        return options

    def _with_unique_items(self, draft: Draft) -> Draft | UnenforceableError:
        """Keep an array of unique items from growing past the values that there are."""
        place = draft.schema.get(UNIQUE_MARK)
        if not place:
            return draft
        schema = draft.schema | {UNIQUE_MARK: True}
        count = self._graph.count(list(formulas_in(schema)))
        if count < schema.get("minItems", 0):
            reason = f"leaves {count:g} different items, but minItems is {schema['minItems']}"
            return UnenforceableError(reason, place)
        if count <= FEW_VALUES:
            schema["maxItems"] = int(min(count, schema.get("maxItems", count)))
        return Draft(schema)

    def _filled(self, draft: Schema, depth: int) -> Schema:
        schema: dict[str, Any] = dict(draft)
        for key in draft.keys() & {"items", "additionalProperties"}:
            schema[key] = self._use(draft[key], depth)
        if "prefixItems" in draft:
            schema["prefixItems"] = [self._use(item, depth) for item in draft["prefixItems"]]
        for key in ("properties", "patternProperties"):
            if key in draft:
                schema[key] = {name: self._use(sub, depth) for name, sub in draft[key].items()}
        return schema
