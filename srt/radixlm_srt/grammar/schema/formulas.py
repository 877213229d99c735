"""A schema as a formula of logic, and the shapes that its atoms are made of.

A shape is a conjunction of limits on one kind of value. What it asks of items or of properties
stays a formula, so a recursive schema is opened only one level at a time. Formulas are compared
by identity.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

from .limits import Place

KINDS = ("object", "array", "string", "number", "boolean", "null")


class Formula:
    @cached_property
    def negation(self) -> "Formula":
        return Not(self)


@dataclass(eq=False)
class Not(Formula):
    part: Formula

    def __post_init__(self) -> None:
        self.negation = self.part


@dataclass(eq=False)
class AllOf(Formula):
    parts: tuple[Formula, ...]


@dataclass(eq=False)
class AnyOf(Formula):
    parts: tuple[Formula, ...]


@dataclass(eq=False)
class OneOf(Formula):
    parts: tuple[Formula, ...]
    place: Place


@dataclass(eq=False)
class Kinds(Formula):
    kinds: frozenset[str]


@dataclass(eq=False)
class Atom(Formula):
    """A limit on one kind of value. Values of other kinds satisfy it."""

    kind: str
    holds: "Shape"
    fails: tuple["Shape", ...]  # the ways to break it


@dataclass(eq=False)
class Keyword(Formula):
    """The formula of a keyword, which is read when it is first needed."""

    place: Place
    read: Callable[[Place], Formula]

    @cached_property
    def part(self) -> Formula:
        return self.read(self.place)


TRUE = AllOf(())
FALSE = TRUE.negation


@dataclass(frozen=True)
class Match:
    """A pattern or a format that a string has, or has not."""

    source: str
    is_format: bool
    holds: bool
    place: Place | None = field(compare=False)


@dataclass(frozen=True)
class Blamed:
    """A limit that may turn out to be unenforceable, with the keyword that asked for it."""

    value: Any
    place: Place = field(compare=False)


@dataclass(frozen=True)
class Count:
    """How many items, from the index ``start`` on, satisfy a formula."""

    item: Formula
    start: int
    least: int
    most: int | None
    place: Place = field(compare=False)


@dataclass(frozen=True)
class KeyRule:
    """Each key that satisfies ``keys`` has a value that satisfies ``value``."""

    keys: Formula
    value: Formula
    place: Place | None = field(compare=False)


class Bound(NamedTuple):
    value: Fraction
    exclusive: bool


class Scalar(NamedTuple):
    """The shape of a string, a number, a boolean or null."""

    values: tuple[Any, ...] | None = None  # the only ones allowed
    excluded: tuple[Any, ...] = ()
    least: int = 0  # characters
    most: int | None = None
    matches: tuple[Match, ...] = ()
    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None  # It is a multiple of this,
    off_steps: tuple[Blamed, ...] = ()  # and of none of these.


class Array(NamedTuple):
    prefix: tuple[Formula, ...] = ()
    rest: Formula = TRUE
    least: int = 0
    most: int | None = None
    counts: tuple[Count, ...] = ()
    unique: tuple[Blamed, ...] = ()  # True if items must differ, and False if two must be equal
    rivals: tuple[Blamed, ...] = ()  # the other branches of a oneOf, which must fail

    def item(self, index: int) -> Formula:
        return self.prefix[index] if index < len(self.prefix) else self.rest


class Object(NamedTuple):
    values: tuple[tuple[str, Formula], ...] = ()  # The rules apply to these keys too.
    named: tuple[str, ...] = ()  # the keys in "properties", in the order that they are written
    required: tuple[str, ...] = ()
    rules: tuple[KeyRule, ...] = ()
    broken: tuple[KeyRule, ...] = ()  # Some key must break each of these.
    least: int = 0
    most: int | None = None
    sized_by: tuple[Blamed, ...] = ()  # the keywords behind least and most
    is_open: bool = False  # whether the schema speaks of keys that it does not name
    rivals: tuple[Blamed, ...] = ()


Shape = Scalar | Array | Object

ANY_OF_KIND: dict[str, Shape] = {
    "object": Object(),
    "array": Array(),
    "string": Scalar(),
    "number": Scalar(),
    "boolean": Scalar(values=(True, False)),
    "null": Scalar(values=(None,)),
}


def exact(number: float) -> Fraction:
    """A number as it was written: 0.1 is a tenth."""
    return Fraction(number if isinstance(number, int) else repr(number))


def one_of_values(kind: str, values: tuple[Any, ...]) -> Atom:
    return Atom(kind, Scalar(values=values), (Scalar(excluded=values),))
