"""Schemas for the kinds of number, each admitting only what Pydantic parses."""

import math
from decimal import Context, Decimal
from fractions import Fraction

from ..schema import Schema
from ..schema.bounds import DOUBLE_DIGITS
from .core import BOUNDS, Core, RefusedTypeError, string_matching
from .ranges import number_bound

WHOLE = r"(0|[1-9]\d*)"
UNSIGNED = rf"{WHOLE}(\.\d+)?"
LARGEST = 10**DOUBLE_DIGITS
INFINITY = Decimal("inf")
TINY = 1e-30  # stands for the first float after 0, whose 324 digits would all be in the grammar
# Pydantic wants a multiple to within 1e-9, which larger doubles can miss by their rounding.
LARGEST_ROUNDED_MULTIPLE = 4_000_000


def bound_patterns(node: Core, before: str = "", after: str = "") -> list[str]:
    """Patterns that hold the text of a number to a node's bounds."""
    patterns = []
    for name in BOUNDS:
        if node.get(name) is None:
            continue
        bound = Decimal(str(node[name]))
        if bound.is_finite():
            patterns += number_bound(name, bound, before, after)
    return patterns


def decimal_schema(node: Core) -> Schema:
    """A string, since Pydantic reads a JSON number as a double and would lose digits."""
    if node.get("multiple_of") is not None:
        return _decimal_multiple(node)
    digits = _decimal_digits(node.get("max_digits"), node.get("decimal_places"))
    return string_matching(f"-?({digits})", *bound_patterns(node))


def _decimal_digits(most: int | None, places: int | None) -> str:
    if most is None:
        return UNSIGNED if places is None else WHOLE + _fraction(places)
    if places is None:  # The digits may stand on either side of the point.
        splits = [
            rf"[1-9]\d{{{whole - 1}}}{_fraction(most - whole)}" for whole in range(1, most + 1)
        ]
        return "|".join([f"0{_fraction(most)}", *splits])
    if places >= most:
        return rf"0\.\d{{1,{most}}}"
    return rf"(0|[1-9]\d{{0,{most - places - 1}}}){_fraction(places)}"


def _fraction(places: int) -> str:
    return rf"(\.\d{{1,{places}}})?" if places else ""


def _decimal_multiple(node: Core) -> Schema:
    """A JSON number, for its multipleOf, with no more digits than a double keeps."""
    step = Fraction(str(node["multiple_of"]))
    if node.get("decimal_places") is not None:
        step *= (step * 10 ** node["decimal_places"]).denominator
    places = next(
        (count for count in range(DOUBLE_DIGITS) if (step * 10**count).denominator == 1), None
    )
    if places is None:
        raise RefusedTypeError("a Decimal's multiple_of has too many digits")

    whole = DOUBLE_DIGITS - places
    if node.get("max_digits") is not None:
        whole = min(whole, node["max_digits"] - (node.get("decimal_places") or places))
    most = math.ceil(Fraction(10) ** whole / step) - 1  # in steps, as are the bounds
    least = -most
    for name in BOUNDS:
        if node.get(name) is None:
            continue
        steps = Fraction(str(node[name])) / step
        if name in ("gt", "ge"):
            least = max(least, math.floor(steps) + 1 if name == "gt" else math.ceil(steps))
        else:
            most = min(most, math.ceil(steps) - 1 if name == "lt" else math.floor(steps))
    return {
        "type": "number",
        "multipleOf": float(step),
        "minimum": float(least * step),
        "maximum": float(most * step),
    }


def narrow_float(schema: Schema, finite: bool) -> Schema:
    """Keep a float's text from being rounded onto a bound, to infinity, or off a multiple."""
    if "multipleOf" in schema:
        step = Fraction(str(schema["multipleOf"]))
        is_exact = step == Fraction(schema["multipleOf"])
        largest = LARGEST // step.denominator if is_exact else LARGEST_ROUNDED_MULTIPLE
        schema["minimum"] = max(-largest, schema.get("minimum", -largest))
        schema["maximum"] = min(largest, schema.get("maximum", largest))
        return schema

    if "exclusiveMinimum" in schema:
        above = _beside(schema.pop("exclusiveMinimum"), 1)
        schema["minimum"] = max(above, schema.get("minimum", above))
    if "exclusiveMaximum" in schema:
        below = _beside(schema.pop("exclusiveMaximum"), -1)
        schema["maximum"] = min(below, schema.get("maximum", below))
    if finite:
        schema.setdefault("minimum", -LARGEST)
        schema.setdefault("maximum", LARGEST)
    return schema


def _beside(bound: float, direction: int) -> float:
    """The next number of 15 digits. llguidance may round one of more back onto the bound."""
    if bound == 0:
        return direction * TINY
    return float(Context(prec=DOUBLE_DIGITS).next_toward(Decimal(str(bound)), direction * INFINITY))


def fraction_schema(node: Core) -> Schema:
    """With bounds, a decimal: no pattern can compare a numerator with a denominator."""
    if node.get("multiple_of") is not None:
        raise RefusedTypeError("a Fraction cannot be held to multiple_of")
    bounds = {}
    for name in BOUNDS:
        if node.get(name) is not None:
            inward = math.ceil if name in ("gt", "ge") else math.floor
            bounds[name] = f"{inward(Fraction(node[name]) * LARGEST)}e-{DOUBLE_DIGITS}"
    if bounds:
        return string_matching(f"-?{UNSIGNED}", *bound_patterns(bounds))
    return string_matching(rf"-?{WHOLE}(\.\d+|/[1-9]\d*)?")


def complex_schema(node: Core) -> Schema:
    return string_matching(f"-?{UNSIGNED}(j|[+-]{UNSIGNED}j)?")


def key_schema(node: Core) -> Schema:
    """An int or a float as the key of an object, with few enough digits to be read exactly."""
    if node.get("multiple_of") is not None:
        raise RefusedTypeError("a dict's keys cannot be held to multiple_of")
    if node["type"] == "int":
        return string_matching(r"0|-?[1-9]\d*", *bound_patterns(node))
    digits = _decimal_digits(DOUBLE_DIGITS, places=None)
    return string_matching(f"-?({digits})", *bound_patterns(node))
