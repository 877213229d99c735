"""Takes a schema from the caller's words to llguidance's."""

import json
from typing import NamedTuple

from .document import Document
from .drafts import UNIQUE_MARK
from .formulas import AllOf, Formula
from .graph import Graph
from .limits import MAX_SUBSCHEMAS, Budget, OutOfTimeError, Schema, UnenforceableError
from .probe import can_probe, objection
from .reader import Reader
from .recent import RecentTexts
from .relax import drop, drop_all_costly, keep_first, outline
from .solver import Solver
from .tighten import may_close, subschemas, tighten
from .triage import is_foreign, is_plain
from .writer import Writer

MAX_REWRITTEN_LENGTH = 2**19  # characters
FEW_SUBSCHEMAS = 500  # that are kept of a schema that is not strict, when it is too much
REMEMBERED_LENGTH = 2**23  # characters, of schemas and what they became

_recent = RecentTexts(REMEMBERED_LENGTH)


class Enforceable(NamedTuple):
    schema: Schema
    has_free_keys: bool  # whether an object has keys that could be spelled like its named ones


def enforceable(text: str, strict: bool, simple: bool = False) -> Enforceable:
    """A schema that llguidance enforces, and that admits nothing more than the one in a JSON text.

    A keyword that cannot be enforced raises UnenforceableError if ``strict``, and else is dropped.
    With ``simple``, the result has the form that grammar/simple_schema.py describes.
    """
    key = f"{strict} {simple} {text}"
    remembered = _recent.get(key)
    if remembered:
        return Enforceable(*json.loads(remembered))
    result = _enforceable(json.loads(text), strict, simple)
    _recent.put(key, json.dumps(result))
    return result


def _enforceable(schema: Schema, strict: bool, simple: bool) -> Enforceable:
    if strict:
        nodes = _native_nodes(schema, strict=True, simple=simple, budget=Budget())
    else:
        nodes = _nodes_of_what_can_be_enforced(schema, simple)
    return Enforceable(nodes[0], tighten(nodes))


def _nodes_of_what_can_be_enforced(schema: Schema, simple: bool) -> list[Schema]:
    """Drop one keyword after another. If time runs out, drop many at once and begin again."""
    for cut in (drop_all_costly, _cut_down, None):
        budget = Budget()
        while True:
            try:
                return _native_nodes(schema, strict=False, simple=simple, budget=budget)
            except UnenforceableError as error:
                if isinstance(error, OutOfTimeError) or not error.place:
                    break
                drop(error.place, Document(schema))
        if cut:
            cut(_well_formed(schema))
    return [outline(schema)]


def _cut_down(document: Document) -> None:
    keep_first(document, min(FEW_SUBSCHEMAS, len(document.nodes) // 2 + 1))


def _well_formed(schema: Schema) -> Document:
    document = Document(schema)
    while document.faults:
        for fault in document.faults:
            assert fault.place
            drop(fault.place, document)
        document = Document(schema)
    return document


def _native_nodes(schema: Schema, strict: bool, simple: bool, budget: Budget) -> list[Schema]:
    """All the subschemas of the schema or of its rewrite, the root first."""
    try:
        nodes = list(subschemas(schema))
    except RecursionError:
        raise UnenforceableError("is nested too deeply") from None
    if strict and len(nodes) > MAX_SUBSCHEMAS:
        raise UnenforceableError(f"has more than {MAX_SUBSCHEMAS} subschemas")
    document = Document(schema) if strict else _well_formed(schema)
    if document.faults:
        raise document.faults[0]
    budget.check()
    for node in document.nodes:
        node.pop(UNIQUE_MARK, None)

    must_rewrite = len(nodes) > MAX_SUBSCHEMAS or any(map(is_foreign, document.nodes))
    must_rewrite = must_rewrite or document.may_be_endless()
    if not must_rewrite and is_plain(document, nodes):
        return nodes
    must_rewrite = must_rewrite or simple
    if not must_rewrite and can_probe(document.nodes):
        if not _objection_once_tightened(schema):
            return nodes
        must_rewrite = True
    try:
        return _rewritten(document, may_close(nodes), budget)
    except OutOfTimeError:
        if must_rewrite or not strict:
            raise
        return nodes  # It was too large to probe, and llguidance may manage.
    except RecursionError:
        reason = "refers to itself for the same value, or through too long a chain of $ref"
        raise UnenforceableError(reason, document.in_place_cycle()) from None


def _objection_once_tightened(schema: Schema) -> str:
    copy = json.loads(json.dumps(schema))
    copy.pop("x-guidance", None)  # Its options could make llguidance lenient.
    tighten(list(subschemas(copy)))
    return objection(copy)


def _rewritten(document: Document, closing: bool, budget: Budget) -> list[Schema]:
    reader = Reader(document)
    solver = Solver(budget)
    root = reader.formula(document.root)
    graph = Graph(root, solver, closing)
    schema = Writer(graph, budget).write(root)
    if not graph.is_live(root):
        raise _contradiction(reader, solver, closing)
    if len(json.dumps(schema)) > MAX_REWRITTEN_LENGTH:
        raise UnenforceableError(f"is over {MAX_REWRITTEN_LENGTH} characters once it is rewritten")
    nodes = list(subschemas(schema))
    reason = can_probe(nodes) and _objection_once_tightened(schema)
    if reason:
        raise UnenforceableError(f"is too much for the grammar engine: {reason}")
    return nodes


def _contradiction(reader: Reader, solver: Solver, closing: bool) -> UnenforceableError:
    """Find the innermost keyword that leaves the root without a value."""

    def is_live(formula: Formula) -> bool:
        return Graph(formula, solver, closing).is_live(formula)

    node = reader.document.root
    seen = {id(node)}
    while True:
        inner = [child for child in reader.document.needed(node) if id(child) not in seen]
        dead = next((child for child in inner if not is_live(reader.formula(child))), None)
        if dead is None:
            break
        node = dead
        seen.add(id(node))

    keywords = reader.keywords(node)
    count = next(i for i in range(len(keywords)) if not is_live(AllOf(keywords[: i + 1])))
    others = ", ".join(keyword.place.keyword for keyword in keywords[:count])
    reason = f"leaves no value, together with {others}" if others else "leaves no value"
    place = keywords[count].place
    if place.keyword in ("properties", "additionalProperties") and node.get("required"):
        place = place._replace(keyword="required")
        reason = "names a key that can have no value, or only an endless one"
    elif place.keyword == "$ref" and not others:
        reason = "leads to no value, or only to an endless one"
    return UnenforceableError(reason, place)
