"""Walks the part of a schema that applies to something, follows its references, and checks it."""

from collections import Counter
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urljoin

from .keywords import (
    COUNTS,
    FORMS,
    KEYWORDS_WITH_DATA,
    KEYWORDS_WITH_NAMES,
    NEGATING,
    WITH_SUBSCHEMAS,
    children,
    escape,
    fault,
    is_schema,
    says_nothing,
)
from .limits import MAX_PROPERTIES, Place, Schema, UnenforceableError

ROOT_URI = "https://schema.invalid/"  # only for joining relative identifiers: nothing is fetched
IN_PLACE = {"allOf", "anyOf", "then", "else", "dependencies", "dependentSchemas", *NEGATING}
ANCHORS = ("$anchor", "$dynamicAnchor")


class Document:
    """A schema's subschemas and their places. Its tables are keyed by ``id`` of a subschema."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self.nodes: list[Schema] = []  # those that can be reached
        self.faults: list[UnenforceableError] = []
        self.negators: dict[int, Place] = {}  # the outermost "not", "if" or "oneOf" above each
        self._pointers: dict[int, str] = {}
        self._targets: dict[int, Schema | bool] = {}
        self._index: _Index | None = None
        self._walk()

    def place(self, node: Schema, keyword: str) -> Place:
        return Place(node, self._pointers[id(node)], keyword)

    def target(self, node: Schema) -> Schema | bool:
        return self._targets[id(node)]

    def needed(self, node: Schema) -> list[Schema]:
        """Subschemas that may leave a schema without a value if they have none."""
        properties = node.get("properties", {})
        found = [properties.get(name) for name in node.get("required", [])]
        found += [*node.get("allOf", []), self._targets.get(id(node))]
        if node.get("minItems"):
            found.append(node.get("items"))
        return [child for child in found if isinstance(child, dict)]

    def may_be_endless(self) -> bool:
        """Whether a subschema needs itself. llguidance would write such a value for ever."""
        return bool(self._on_or_after_a_cycle(self.needed))

    def in_place_cycle(self) -> Place | None:
        """A reference that may lead back to itself without going into an array or an object."""
        for node in self._on_or_after_a_cycle(self._in_place):
            if "$ref" in node:
                return self.place(node, "$ref")
        return None

    def _on_or_after_a_cycle(self, leads_to: Callable[[Schema], list[Schema]]) -> list[Schema]:
        """The subschemas that are left when those that nothing leads to are peeled off."""
        if not self._targets:
            return []
        below = {id(node): list(map(id, leads_to(node))) for node in self.nodes}
        parents = Counter(key for keys in below.values() for key in keys)
        peeled = [key for key in below if not parents[key]]
        for key in peeled:  # The list grows.
            for child in below[key]:
                parents[child] -= 1
                if not parents[child]:
                    peeled.append(child)
        return [node for node in self.nodes if parents[id(node)]]

    def _in_place(self, node: Schema) -> list[Schema]:
        found: list[Any] = [self._targets.get(id(node))]
        for keyword in node.keys() & IN_PLACE:
            found += [child for _, child in children(keyword, node[keyword])]
        return [child for child in found if isinstance(child, dict)]

    def _walk(self) -> None:
        """Visit each subschema once, and once more if it is then found under a negation."""
        queue: list[tuple[Schema, str, Place | None]] = [(self.root, "#", None)]
        for node, pointer, negator in queue:  # The list grows.
            is_new = id(node) not in self._pointers
            if is_new:
                self._pointers[id(node)] = pointer
                self.nodes.append(node)
                self._check(node)
            elif not negator or id(node) in self.negators:
                continue
            if negator:
                self.negators[id(node)] = negator
            for keyword, value in node.items():
                if keyword in WITH_SUBSCHEMAS:
                    above = negator or (self.place(node, keyword) if keyword in NEGATING else None)
                    for path, child in children(keyword, value):
                        queue.append((child, f"{pointer}/{keyword}{path}", above))
                elif keyword == "$ref" and isinstance(value, str):
                    target, place = self._follow(node, report=is_new)
                    if isinstance(target, dict):
                        queue.append((target, place, negator))

    def _check(self, node: Schema) -> None:
        for keyword in [keyword for keyword in node if says_nothing(node, keyword)]:
            del node[keyword]
        for keyword, value in node.items():
            if keyword not in FORMS:
                continue
            reason = fault(keyword, value)
            if not reason and keyword == "properties" and len(value) > MAX_PROPERTIES:
                reason = f"has more than {MAX_PROPERTIES} properties"
            if reason:
                self.faults.append(UnenforceableError(reason, self.place(node, keyword)))
            elif keyword in COUNTS:
                node[keyword] = int(value)

    def _follow(self, node: Schema, report: bool) -> tuple[Any, str]:
        self._index = self._index or _Index(self.root)
        try:
            target, pointer = self._index.resolve(node, node["$ref"])
        except UnenforceableError as error:
            if report:
                self.faults.append(error.at(self.place(node, "$ref")))
            return None, ""
        self._targets[id(node)] = target
        return target, pointer


class _Index:
    """The identifiers and anchors in a schema, and the base URI of each reference."""

    def __init__(self, root: Schema) -> None:
        self._bases: dict[int, str] = {}
        self._named: dict[tuple[str, str], tuple[Schema, str]] = {(ROOT_URI, ""): (root, "#")}
        id_keyword = "id" if "draft-04" in str(root.get("$schema")) else "$id"
        queue: list[tuple[Any, str, str]] = [(root, "#", ROOT_URI)]
        for node, pointer, base in queue:  # The list grows.
            if isinstance(node, list):
                queue += [(child, f"{pointer}/{i}", base) for i, child in enumerate(node)]
            if not isinstance(node, dict):
                continue
            base = self._register(node, pointer, base, node.get(id_keyword))
            for key, value in node.items():
                if key in KEYWORDS_WITH_NAMES and isinstance(value, dict):
                    for name, child in value.items():
                        queue.append((child, f"{pointer}/{key}/{escape(name)}", base))
                elif key not in KEYWORDS_WITH_DATA and isinstance(value, dict | list):
                    queue.append((value, f"{pointer}/{escape(key)}", base))

    def _register(self, node: Schema, pointer: str, base: str, identifier: Any) -> str:
        """Note the names of a subschema, and return its base URI."""
        anchors = [node.get(keyword) for keyword in ANCHORS]
        if isinstance(identifier, str):
            base, anchor = _join(base, identifier)
            anchors += ["", anchor]
        for name in anchors:
            if isinstance(name, str):
                self._named.setdefault((base, name), (node, pointer))
        self._bases[id(node)] = base
        return base

    def resolve(self, node: Schema, reference: str) -> tuple[Schema | bool, str]:
        uri, fragment = _join(self._bases.get(id(node), ROOT_URI), reference)
        anchor, *steps = unquote(fragment).split("/")
        if (uri, "") not in self._named:
            raise UnenforceableError(f"points outside the schema, to {reference:.200}")
        target: Any
        target, pointer = self._named.get((uri, anchor), (None, ""))
        for step in steps:
            pointer += f"/{step}"
            if isinstance(target, list):
                target = {str(index): child for index, child in enumerate(target)}
            name = step.replace("~1", "/").replace("~0", "~")
            target = target.get(name) if isinstance(target, dict) else None
        if not is_schema(target):
            raise UnenforceableError(f"points to {reference:.200}, where there is no schema")
        return target, pointer


def _join(base: str, reference: str) -> tuple[str, str]:
    """The URI that a reference names, and its fragment."""
    path, _, fragment = reference.partition("#")
    try:
        return (urljoin(base, path) if path else base), fragment
    except ValueError:
        return path, fragment
