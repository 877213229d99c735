"""Works a formula out, for one kind of value, as a union of shapes.

Nothing here narrows a shape, so a formula with no shapes truly has no values. The reverse does not
hold: what a shape asks of the values inside it is only glanced at.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import Any

from .formulas import (
    ANY_OF_KIND,
    FALSE,
    KINDS,
    TRUE,
    AllOf,
    AnyOf,
    Array,
    Atom,
    Blamed,
    Formula,
    Keyword,
    Kinds,
    Not,
    Object,
    OneOf,
    Scalar,
    Shape,
)
from .limits import Budget, UnenforceableError, check_alternatives
from .patterns.native import Patterns
from .scalars import merge_scalars, smaller, united

CONTAINERS = KINDS[:2]
SCALARS = KINDS[2:]


class Solver:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.patterns = Patterns(budget)
        self._shapes: dict[tuple[Formula, str], list[Any]] = {}
        self._possible: dict[tuple[Formula, str], bool] = {}
        self._hollow: dict[Formula, bool] = {}
        self._keys: dict[tuple[Formula, str], list[Any]] = {}
        self._conjunctions: dict[frozenset[Formula], Formula] = {}
        self._members: dict[Formula, tuple[Formula, ...]] = {TRUE: ()}

    def shapes(self, formula: Formula, kind: str) -> list[Any]:
        if (formula, kind) not in self._shapes:
            found = (
                self.apply([ANY_OF_KIND[kind]], formula, kind) if self.may_be(formula, kind) else []
            )
            self._shapes[formula, kind] = found
        return self._shapes[formula, kind]

    def apply(self, shapes: list[Any], formula: Formula, kind: str) -> list[Any]:
        """The shapes of the values that have one of ``shapes`` and satisfy a formula."""
        self.budget.spend()
        holds = not isinstance(formula, Not)
        bare = formula if holds else formula.negation
        if isinstance(bare, Keyword):
            try:
                return self.apply(shapes, _signed(bare.part, holds), kind)
            except UnenforceableError as error:
                raise error.at(bare.place) from None
        if isinstance(bare, Kinds):
            return shapes if (kind in bare.kinds) == holds else []
        if isinstance(bare, Atom):
            if bare.kind != kind:
                return shapes if holds else []
            return self.restrict(shapes, (bare.holds,) if holds else bare.fails)
        if isinstance(bare, OneOf):
            one_of = self._exactly_one if holds else self._not_exactly_one
            return _union([one_of(shape, bare, kind) for shape in shapes], len(bare.parts))

        assert isinstance(bare, AllOf | AnyOf)
        parts = [_signed(part, holds) for part in bare.parts]
        if isinstance(bare, AnyOf) == holds:
            return _union([self._any(shape, parts, kind) for shape in shapes], len(parts))
        for part in parts:
            shapes = shapes and self.apply(shapes, part, kind)
        return shapes

    def restrict(self, shapes: list[Any], options: Sequence[Shape]) -> list[Any]:
        """The shapes of the values that have one of ``shapes`` and one of ``options``."""
        groups = []
        for shape in shapes:
            merged = [self._merge(shape, option) for option in options]
            groups.append([shape] if shape in merged else [one for one in merged if one])
        return _union(groups, listed=len(shapes))

    def _any(self, shape: Shape, parts: list[Formula], kind: str) -> list[Any]:
        found = []
        for part in parts:
            narrowed = self.apply([shape], part, kind)
            if shape in narrowed:  # It satisfies this part already.
                return [shape]
            found += narrowed
        return found

    def _exactly_one(self, shape: Shape, one_of: OneOf, kind: str) -> list[Any]:
        branches = [self.apply([shape], part, kind) for part in one_of.parts]
        found = []
        for option, rivals in self._with_rivals(branches):
            others = [one_of.parts[index] for index in rivals]
            if isinstance(option, Scalar):
                found += self.apply([option], AnyOf(tuple(others)).negation, kind)
            else:  # They are ruled out last, when more is known and most cannot hold anyway.
                blamed = [Blamed(other, one_of.place) for other in others]
                found.append(option._replace(rivals=united(option.rivals, blamed)))
        return found

    def _not_exactly_one(self, shape: Shape, one_of: OneOf, kind: str) -> list[Any]:
        possible = [part for part in one_of.parts if self.apply([shape], part, kind)]
        check_alternatives(len(possible))
        pairs = [AllOf(pair) for pair in combinations(possible, 2)]
        return self._any(shape, [AnyOf(tuple(possible)).negation, *pairs], kind)

    def _with_rivals(self, branches: list[list[Any]]) -> list[tuple[Any, list[int]]]:
        """Each shape of each branch, with the other branches that a tag does not tell it from."""
        options = [(i, shape, self._tags(shape)) for i, own in enumerate(branches) for shape in own]
        tagged: dict[str | None, dict[Any, set[int]]] = defaultdict(lambda: defaultdict(set))
        for index, _, tags in options:
            for key, values in tags.items():
                for value in values:
                    tagged[key][value].add(index)
        key = max(tagged, key=lambda key: len(tagged[key]), default=None)
        untagged = {index for index, _, tags in options if key not in tags}
        possible = {index for index, _, _ in options}
        found = []
        for index, shape, tags in options:
            rivals = possible
            if key in tags:
                rivals = untagged.union(*(tagged[key][value] for value in tags[key]))
            self.budget.spend(len(rivals))
            found.append((shape, sorted(rivals - {index})))
        return found

    def _tags(self, shape: Shape) -> dict[str | None, Sequence[Any]]:
        """The few values that a scalar may have (under None), or that each required key may."""
        if isinstance(shape, Scalar):
            return {} if shape.values is None else {None: shape.values}
        if isinstance(shape, Array):
            return {}
        values = dict(shape.values)
        found = {key: self.few_values(values[key]) for key in shape.required if key in values}
        return {key: members for key, members in found.items() if members is not None}

    def few_values(self, formula: Formula) -> list[Any] | None:
        """A list that holds each value of a formula, if they are scalars that it lists."""
        if any(self.may_be(formula, kind) for kind in CONTAINERS):
            return None
        shapes = [shape for kind in SCALARS for shape in self.shapes(formula, kind)]
        if any(shape.values is None for shape in shapes):
            return None
        return [value for shape in shapes for value in shape.values]

    def may_be(self, formula: Formula, kind: str) -> bool:
        """False if the types in a formula are enough to rule a kind out."""
        holds = not isinstance(formula, Not)
        bare = formula if holds else formula.negation
        if isinstance(bare, Kinds):
            return (kind in bare.kinds) == holds
        if isinstance(bare, Atom):
            return holds or (bare.kind == kind and bool(bare.fails))
        if isinstance(bare, Keyword):
            try:
                return self.may_be(_signed(bare.part, holds), kind)
            except UnenforceableError as error:
                raise error.at(bare.place) from None
        assert isinstance(bare, AllOf | AnyOf | OneOf)
        if isinstance(bare, OneOf) and not holds:
            return True
        if (formula, kind) not in self._possible:
            self.budget.spend(len(bare.parts))
            combine = all if isinstance(bare, AllOf) == holds else any
            answers = (self.may_be(_signed(part, holds), kind) for part in bare.parts)
            self._possible[formula, kind] = combine(answers)
        return self._possible[formula, kind]

    def is_hollow(self, formula: Formula) -> bool:
        """Whether it shows, without opening an array or an object, that a formula has no value."""
        if formula not in self._hollow:
            has_containers = any(self.may_be(formula, kind) for kind in CONTAINERS)
            has_values = has_containers or any(self.shapes(formula, kind) for kind in SCALARS)
            self._hollow[formula] = not has_values
        return self._hollow[formula]

    def both(self, first: Formula, second: Formula) -> Formula:
        """The conjunction. The same parts give the same object, so a recursion comes to an end."""
        members = united(self._members.get(first, (first,)), self._members.get(second, (second,)))
        key = frozenset(members)
        if FALSE in key or any(member.negation in key for member in members):
            return FALSE
        if len(members) < 2:
            return members[0] if members else TRUE
        if key not in self._conjunctions:
            self._conjunctions[key] = AllOf(members)
            self._members[self._conjunctions[key]] = members
        return self._conjunctions[key]

    def _narrowed(self, old: Formula, new: Formula) -> Formula:
        """The conjunction, or the old formula itself where the new one adds nothing."""
        if old is TRUE or new is TRUE:
            return new if old is TRUE else old
        return old if self.is_hollow(self.both(old, new.negation)) else self.both(old, new)

    def key_shapes(self, keys: Formula, name: str) -> list[Any]:
        """Nothing if a name does not satisfy a formula, and else its shape with any doubts."""
        if (keys, name) not in self._keys:
            self._keys[keys, name] = self.apply([Scalar(values=(name,))], keys, "string")
        return self._keys[keys, name]

    def ruled(self, shape: Object, name: str, value: Formula) -> Formula:
        """A key's own formula, with those of the object's rules that apply to it."""
        for rule in shape.rules:
            if self.key_shapes(rule.keys, name):
                value = self.both(value, rule.value)
        return value

    def _merge(self, first: Any, second: Any) -> Shape | None:
        self.budget.spend(5)
        if isinstance(first, Scalar):
            self.budget.spend(len(first.values or ()) + len(second.values or ()))
            return merge_scalars(first, second, self.patterns)
        least = max(first.least, second.least)
        most = smaller(first.most, second.most)
        if most is not None and least > most:
            return None
        if isinstance(first, Array):
            return self._merge_arrays(first, second, least, most)
        return self._merge_objects(first, second, least, most)

    def _merge_arrays(
        self, first: Array, second: Array, least: int, most: int | None
    ) -> Array | None:
        length = max(len(first.prefix), len(second.prefix))
        self.budget.spend(length)
        prefix = [self._narrowed(first.item(i), second.item(i)) for i in range(length)]
        rest = self._narrowed(first.rest, second.rest)
        unique = united(first.unique, second.unique)
        if len(unique) > 1 or any(map(self.is_hollow, [*prefix, rest][:least])):
            return None
        while prefix and prefix[-1] is rest:
            prefix.pop()
        counts = united(first.counts, second.counts)
        return Array(tuple(prefix), rest, least, most, counts, unique, first.rivals)

    def _merge_objects(
        self, first: Object, second: Object, least: int, most: int | None
    ) -> Object | None:
        self.budget.spend(len(first.values) // 8 + len(second.values))
        values = dict(first.values)
        for name, value in second.values:
            old = values.get(name, TRUE)
            if value is not TRUE and self.ruled(first, name, old) is not FALSE:
                values[name] = self._narrowed(old, value)
        shape = Object(
            values=tuple(values.items()),
            named=united(first.named, second.named),
            required=united(first.required, second.required),
            rules=united(first.rules, second.rules),
            broken=united(first.broken, second.broken),
            least=least,
            most=most,
            sized_by=united(first.sized_by, second.sized_by),
            is_open=first.is_open or second.is_open,
            rivals=first.rivals,
        )
        if most is not None and len(shape.required) > most:
            return None
        changed = {*second.required, *(name for name, _ in second.values)}
        for name in shape.required:
            is_affected = second.rules or name in changed
            if is_affected and self.is_hollow(self.ruled(shape, name, values.get(name, TRUE))):
                return None
        return shape


def _signed(formula: Formula, holds: bool) -> Formula:
    return formula if holds else formula.negation


def _union(groups: list[list[Any]], listed: int) -> list[Any]:
    """The shapes of all groups. There may be as many as the schema itself has ``listed``."""
    if len(groups) == 1 and len(groups[0]) < 2:
        return groups[0]
    shapes = []
    values: list[Any] = []
    for shape in dict.fromkeys(shape for group in groups for shape in group):
        if isinstance(shape, Scalar) and shape.values and not shape.matches:
            values += shape.values
        else:
            shapes.append(shape)
    if len(shapes) > max(listed, len(groups)):
        check_alternatives(len(shapes))
    return [Scalar(values=united((), values)), *shapes] if values else shapes
