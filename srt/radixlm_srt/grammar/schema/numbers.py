"""Writes the shape of a number, as the ranges between the values that it must not have."""

from fractions import Fraction

from .drafts import Draft, Drafts
from .formulas import Blamed, Bound, Scalar, exact
from .keywords import has_too_many_digits
from .limits import MAX_ALTERNATIVES, Schema, UnenforceableError
from .scalars import common_multiple, first_multiple, has_room, last_multiple


def number_drafts(shape: Scalar) -> Drafts:
    if shape.step and has_too_many_digits(_plain(shape.step)):
        raise UnenforceableError("asks for a multiple of a number with too many digits")
    holes = set(map(exact, shape.excluded))
    for off_step in shape.off_steps:
        multiples = _multiples(shape, off_step)
        if multiples is None:
            reason = f"must fail here, which needs bounds with at most {MAX_ALTERNATIVES} matches"
            return [UnenforceableError(reason, off_step.place)]
        holes.update(multiples)

    cuts = []
    for hole in sorted(holes):
        point = Bound(hole, exclusive=False)
        if has_room(shape.low, point, None) and has_room(point, shape.high, None):
            cuts.append(Bound(hole, exclusive=True))
    ranges = zip([shape.low, *cuts], [*cuts, shape.high], strict=True)
    return [Draft(_range(*ends, shape.step)) for ends in ranges if has_room(*ends, shape.step)]


def _multiples(shape: Scalar, off_step: Blamed) -> list[Fraction] | None:
    """The multiples of a step that a shape could hold, or None if they are too many."""
    if shape.low is None or shape.high is None:
        return None
    step = common_multiple(off_step.value, shape.step or off_step.value)
    first = first_multiple(shape.low, step)
    count = (last_multiple(shape.high, step) - first) // step + 1
    return None if count > MAX_ALTERNATIVES else [first + step * i for i in range(count)]


def _range(low: Bound | None, high: Bound | None, step: Fraction | None) -> Schema:
    schema: Schema = {"type": "number"}
    if step and step.denominator == 1:
        schema["type"] = "integer"
        low = low and Bound(first_multiple(low, step), exclusive=False)
        high = high and Bound(last_multiple(high, step), exclusive=False)
    if low:
        schema["exclusiveMinimum" if low.exclusive else "minimum"] = _plain(low.value)
    if high:
        schema["exclusiveMaximum" if high.exclusive else "maximum"] = _plain(high.value)
    if step and step != 1:
        schema["multipleOf"] = _plain(step)
    return schema


def _plain(number: Fraction) -> float:
    return int(number) if number.denominator == 1 else float(number)
