"""Reads each keyword of a schema as a formula that is true of just the values that satisfy it."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

from ...text.formats.kinds import kind_of
from .document import Document
from .formats import INTEGER_FORMATS, STRING_FORMATS
from .formulas import (
    FALSE,
    TRUE,
    AllOf,
    AnyOf,
    Array,
    Atom,
    Blamed,
    Bound,
    Count,
    Formula,
    KeyRule,
    Keyword,
    Kinds,
    Match,
    Object,
    OneOf,
    Scalar,
    exact,
    one_of_values,
)
from .keywords import BOUNDS, DEPENDENCIES, FORMS
from .limits import Place, Schema

# Keywords apply in the schema's order, which sets the order of keys. But those that rule out
# much go first, and those that split a value go last, when most is known about it.
RANKS = {
    **dict.fromkeys(["type", "required"], -1),
    **dict.fromkeys(["not", "if", *DEPENDENCIES], 1),
}
SIZED_KINDS: dict[str, tuple[str, Any]] = {
    "Length": ("string", Scalar),
    "Items": ("array", Array),
    "Properties": ("object", Object),
}
NULL = Kinds(frozenset(["null"]))


class Reader:
    def __init__(self, document: Document) -> None:
        self.document = document
        self._formulas: dict[int, Formula] = {}
        self._readers: dict[str, Callable[[Place], Formula]] = {
            "type": _type,
            "const": lambda place: _constants([place.node["const"]], place),
            "enum": lambda place: _constants(place.node["enum"], place),
            "allOf": lambda place: AllOf(self._listed(place)),
            "anyOf": lambda place: AnyOf(self._listed(place)),
            "oneOf": lambda place: OneOf(self._listed(place), place),
            "not": lambda place: self._child(place).negation,
            "if": self._conditional,
            "$ref": lambda place: self.formula(document.target(place.node)),
            **{f"{end}{size}": _size for end in ("min", "max") for size in SIZED_KINDS},
            **dict.fromkeys(BOUNDS, _bound),
            "multipleOf": lambda place: _multiple(exact(place.node["multipleOf"]), place),
            "pattern": lambda place: _match(place.node["pattern"], place),
            "format": _format,
            "prefixItems": lambda place: _prefix(self._listed(place)),
            "items": self._items,
            "contains": self._contains,
            "uniqueItems": _unique,
            "required": lambda place: _required(place.node["required"]),
            "properties": self._properties,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "propertyNames": self._property_names,
            **dict.fromkeys(DEPENDENCIES, self._dependencies),
        }

    def formula(self, node: Schema | bool) -> Formula:
        node = self.dereferenced(node)
        if isinstance(node, bool):
            return TRUE if node else FALSE
        if id(node) not in self._formulas:
            keywords = self.keywords(node)
            formula: Formula = AllOf(keywords) if keywords else TRUE
            self._formulas[id(node)] = AnyOf((formula, NULL)) if node.get("nullable") else formula
        return self._formulas[id(node)]

    def dereferenced(self, node: Schema | bool) -> Schema | bool:
        """The schema itself, or its target if it is nothing but a reference."""
        if isinstance(node, dict) and node.keys() & FORMS.keys() == {"$ref"}:
            return self.document.target(node)
        return node

    def keywords(self, node: Schema) -> tuple[Keyword, ...]:
        names = [name for name in node if name in self._readers]
        names.sort(key=lambda name: RANKS.get(name, 0))
        return tuple(
            Keyword(self.document.place(node, name), self._readers[name]) for name in names
        )

    def _child(self, place: Place) -> Formula:
        return self.formula(place.node[place.keyword])

    def _listed(self, place: Place) -> tuple[Formula, ...]:
        return tuple(map(self.formula, place.node[place.keyword]))

    def _conditional(self, place: Place) -> Formula:
        then = self.formula(place.node.get("then", True))
        otherwise = self.formula(place.node.get("else", True))
        if then is otherwise:
            return then
        test = self._child(place)
        return AnyOf((AllOf((test, then)), AllOf((test.negation, otherwise))))

    def _items(self, place: Place) -> Formula:
        node = place.node
        if not isinstance(node["items"], list):
            return _rest(self._child(place), len(node.get("prefixItems", [])), place)
        rest = self.formula(node.get("additionalItems", True))
        return AllOf((_prefix(self._listed(place)), _rest(rest, len(node["items"]), place)))

    def _contains(self, place: Place) -> Formula:
        item = self._child(place)
        least = place.node.get("minContains", 1)
        most = place.node.get("maxContains")
        fails = []
        if least:
            fails.append(Array(counts=(Count(item, 0, 0, least - 1, place),)))
        if most is not None:
            fails.append(Array(counts=(Count(item, 0, most + 1, None, place),)))
        return Atom("array", Array(counts=(Count(item, 0, least, most, place),)), tuple(fails))

    def _properties(self, place: Place) -> Formula:
        properties = place.node["properties"]
        return _named_values({name: self.formula(child) for name, child in properties.items()})

    def _pattern_properties(self, place: Place) -> Formula:
        children = place.node["patternProperties"].items()
        rules = [_key_rule(_match(key, place), self.formula(sub), place) for key, sub in children]
        return AllOf(tuple(rules))

    def _additional_properties(self, place: Place) -> Formula:
        names = list(place.node.get("properties", {}))
        patterns = list(place.node.get("patternProperties", {}))
        return _key_rule(_other_keys(names, patterns, place), self._child(place), place)

    def _property_names(self, place: Place) -> Formula:
        rule = KeyRule(self._child(place).negation, FALSE, place)
        return Atom("object", Object(rules=(rule,)), (Object(broken=(rule,)),))

    def _dependencies(self, place: Place) -> Formula:
        parts = []
        for name, needs in place.node[place.keyword].items():
            present = AllOf((Kinds(frozenset(["object"])), _required([name])))
            then = _required(needs) if isinstance(needs, list) else self.formula(needs)
            parts.append(AnyOf((present.negation, AllOf((present, then)))))
        return AllOf(tuple(parts))


def _type(place: Place) -> Formula:
    value = place.node["type"]
    names = frozenset(value if isinstance(value, list) else [value])
    if "integer" in names and "number" not in names:
        return AllOf((Kinds(names | {"number"}), _multiple(Fraction(1), place)))
    return Kinds(names)


def _constants(values: list[Any], place: Place) -> Formula:
    options: list[Formula] = []
    scalars: dict[str, dict[Any, None]] = {}
    for value in values:
        kind = kind_of(value)
        if kind in ("array", "object"):
            options.append(AllOf((Kinds(frozenset([kind])), *_container(value, place))))
        else:
            scalars.setdefault(kind, {})[value] = None
    for kind, members in scalars.items():
        options.append(AllOf((Kinds(frozenset([kind])), one_of_values(kind, tuple(members)))))
    return AnyOf(tuple(options))


def _container(value: list[Any] | dict[str, Any], place: Place) -> list[Formula]:
    """What makes an array or an object equal to a constant."""
    if isinstance(value, dict):
        members = {name: _constants([member], place) for name, member in value.items()}
        no_others = _key_rule(_other_keys(list(value), [], place), FALSE, place)
        return [_required(list(value)), _named_values(members), no_others]
    size = len(value)
    other_sizes = (Array(least=size + 1), Array(most=size - 1))
    items = tuple(_constants([item], place) for item in value)
    return [Atom("array", Array(least=size, most=size), other_sizes), _prefix(items)]


def _size(place: Place) -> Formula:
    kind, shape = SIZED_KINDS[place.keyword[3:]]
    size = place.node[place.keyword]
    if place.keyword.startswith("min"):
        holds = shape(least=size)
        fails = shape(most=size - 1)
    else:
        holds = shape(most=size)
        fails = shape(least=size + 1)
    if kind == "object":
        blame = (Blamed(place.keyword, place),)
        holds = holds._replace(sized_by=blame, is_open=place.keyword == "minProperties")
        fails = fails._replace(sized_by=blame, is_open=place.keyword == "maxProperties")
    return Atom(kind, holds, (fails,))


def _bound(place: Place) -> Formula:
    value = place.node[place.keyword]
    is_low = place.keyword.lower().endswith("minimum")
    if value is True:  # Draft 4 and OpenAPI 3.0 say so of the bound beside it.
        value = place.node.get("minimum" if is_low else "maximum", False)
    if value is False:
        return TRUE
    return _limit(value, is_low, exclusive=place.keyword.startswith("exclusive"))


def _limit(value: float, is_low: bool, exclusive: bool) -> Formula:
    inside = Bound(exact(value), exclusive)
    outside = Bound(inside.value, not exclusive)
    if is_low:
        return Atom("number", Scalar(low=inside), (Scalar(high=outside),))
    return Atom("number", Scalar(high=inside), (Scalar(low=outside),))


def _multiple(step: Fraction, place: Place) -> Formula:
    return Atom("number", Scalar(step=step), (Scalar(off_steps=(Blamed(step, place),)),))


def _match(source: str, place: Place, is_format: bool = False) -> Formula:
    holds, fails = (Match(source, is_format, holds, place) for holds in (True, False))
    return Atom("string", Scalar(matches=(holds,)), (Scalar(matches=(fails,)),))


def _format(place: Place) -> Formula:
    name = place.node["format"]
    parts = [_match(name, place, is_format=True)] if name in STRING_FORMATS else []
    if name in INTEGER_FORMATS:
        low, high = INTEGER_FORMATS[name]
        parts += [_limit(low, True, exclusive=False), _limit(high, False, exclusive=False)]
    return AllOf(tuple(parts))


def _prefix(items: tuple[Formula, ...]) -> Formula:
    fails = tuple(
        Array(prefix=(TRUE,) * index + (item.negation,), least=index + 1)
        for index, item in enumerate(items)
    )
    return Atom("array", Array(prefix=items), fails)


def _rest(item: Formula, start: int, place: Place) -> Formula:
    fails = Array(least=start + 1, counts=(Count(item.negation, start, 1, None, place),))
    return Atom("array", Array(prefix=(TRUE,) * start, rest=item), (fails,))


def _unique(place: Place) -> Formula:
    if not place.node["uniqueItems"]:
        return TRUE
    fails = Array(least=2, unique=(Blamed(False, place),))
    return Atom("array", Array(unique=(Blamed(True, place),)), (fails,))


def _required(names: list[str]) -> Formula:
    fails = tuple(Object(values=((name, FALSE),)) for name in names)
    return Atom("object", Object(required=tuple(dict.fromkeys(names))), fails)


def _named_values(values: dict[str, Formula]) -> Formula:
    pairs = tuple(values.items())
    fails = tuple(Object(values=((key, value.negation),), required=(key,)) for key, value in pairs)
    return Atom("object", Object(values=pairs, named=tuple(values)), fails)


def _other_keys(names: list[str], patterns: list[str], place: Place) -> Formula:
    """The keys that have none of the names, and match none of the patterns."""
    if "patternProperties" in place.node:
        place = place._replace(keyword="patternProperties")
    taken = [_match(pattern, place) for pattern in patterns]
    return AnyOf((one_of_values("string", tuple(names)), *taken)).negation


def _key_rule(keys: Formula, value: Formula, place: Place) -> Formula:
    if value is TRUE:
        return Atom("object", Object(is_open=True), ())
    rule = KeyRule(keys, value, place)
    return Atom("object", Object(rules=(rule,), is_open=True), (Object(broken=(rule,)),))
