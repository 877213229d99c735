"""Mends llguidance's enforcement of a number's bounds, which errs both ways."""

import math
from decimal import Decimal
from fractions import Fraction

from .keywords import BOUNDS, LARGEST_BOUND
from .limits import Schema

EXACT_INTEGERS = 2**53  # A double holds every integer below this.
DOUBLE_DIGITS = 15  # of a decimal, that survive in a double


def mend_bounds(nodes: list[Schema]) -> None:
    """Change the bounds of all the subschemas of a schema in place."""
    bounds = [node[key] for node in nodes for key in _bound_keys(node)]
    split_units = {math.trunc(bound) for bound in bounds if bound % 1}
    for node in nodes:
        for key in _bound_keys(node):
            _move_inward(node, key, split_units)
        _allow_shortened_bounds(node)


def _bound_keys(node: Schema) -> list[str]:
    return [key for key in BOUNDS if type(node.get(key)) in (int, float)]


def _is_exclusive(node: Schema, key: str) -> bool:
    return key.startswith("exclusive") or node.get(f"exclusive{key.title()}") is True


def _move_inward(node: Schema, key: str, split_units: set[int]) -> None:
    """``split_units`` are the whole parts of the schema's bounds that have a fraction."""
    bound = node[key]
    inward = BOUNDS[key]
    if inward * bound > LARGEST_BOUND:
        return  # It is where nothing leads, or llguidance refuses it.
    if inward * bound < -LARGEST_BOUND:
        node[key] = -inward * LARGEST_BOUND
    elif abs(bound) >= EXACT_INTEGERS:
        # llguidance rounds it to the nearest double, to which adding 1 does nothing.
        if _is_exclusive(node, key) or inward * float(bound) < inward * bound:
            node[key] = int(math.nextafter(bound, inward * math.inf))
    elif _is_exclusive(node, key) and bound == 0 and (step := _step(node)) and step < 1:
        node[key] = float(inward * step / 2)  # Beyond 0 itself, it bars 0.50.
    elif _is_exclusive(node, key) and bound in split_units:
        # Between 0 and 0.5, or any bounds with one whole part, it would let the integer through.
        whole_digits = len(str(abs(int(bound))))
        node[key] = bound + inward * 10.0 ** min(whole_digits - DOUBLE_DIGITS, 0)


def _allow_shortened_bounds(node: Schema) -> None:
    """List the numbers that a bound begins with. Under a maximum of 0.99, llguidance bars 0.9."""
    types = node.get("type", "number")
    others = node.get("allOf", [])
    may_have_fraction = "number" in (types if isinstance(types, list) else [types])
    if not may_have_fraction or not isinstance(others, list):
        return
    shortened: set[float] = set()
    for key in _bound_keys(node):
        whole, _, fraction = f"{Decimal(str(node[key])):f}".partition(".")
        # It may want a multiple of 0.25 written as 1.50, which it holds to be over 1.5.
        longest = len(fraction) if _step(node) else len(fraction) - 1
        shortened |= {float(f"{whole}.{fraction[:count]}") for count in range(1, longest + 1)}
    missed = sorted(value for value in shortened if value % 1 and _admits(node, value))
    if missed:
        within = {key: node.pop(key) for key in (*BOUNDS, "multipleOf") if key in node}
        node["allOf"] = [*others, {"anyOf": [within, {"enum": missed}]}]


def _step(node: Schema) -> Fraction | None:
    step = node.get("multipleOf")
    return Fraction(str(step)) if type(step) in (int, float) else None


def _admits(node: Schema, value: float) -> bool:
    for key in _bound_keys(node):
        room = BOUNDS[key] * (value - node[key])
        if room < 0 or (room == 0 and _is_exclusive(node, key)):
            return False
    step = _step(node)
    return not step or Fraction(str(value)) % step == 0
