"""Intersects the shapes of strings, numbers, booleans and null."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, TypeVar

from .formats import CORRECTIONS, NATIVE_FORMATS, STRING_FORMATS
from .formulas import Bound, Match, Scalar, exact
from .limits import UnenforceableError
from .patterns.native import Patterns

T = TypeVar("T")


def united(first: tuple[T, ...], second: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys((*first, *second))) if second else first


def smaller(first: int | None, second: int | None) -> int | None:
    return second if first is None else first if second is None else min(first, second)


def common_multiple(first: Fraction, second: Fraction) -> Fraction:
    numerator = math.lcm(first.numerator, second.numerator)
    return Fraction(numerator, math.gcd(first.denominator, second.denominator))


def has_room(low: Bound | None, high: Bound | None, step: Fraction | None) -> bool:
    """Whether a number lies between the bounds, and is a multiple of the step if there is one."""
    if low is None or high is None:
        return True
    if step:
        return first_multiple(low, step) <= last_multiple(high, step)
    return low.value < high.value or (low == high and not low.exclusive)


def first_multiple(low: Bound, step: Fraction) -> Fraction:
    return step * (low.value // step + 1 if low.exclusive else math.ceil(low.value / step))


def last_multiple(high: Bound, step: Fraction) -> Fraction:
    return -first_multiple(Bound(-high.value, high.exclusive), step)


def merge_scalars(first: Scalar, second: Scalar, patterns: Patterns) -> Scalar | None:
    """The shape of the values that have both, or None if it is known that there are none."""
    lows = [bound for bound in (first.low, second.low) if bound]
    highs = [bound for bound in (first.high, second.high) if bound]
    step = first.step or second.step
    if first.step and second.step:
        step = common_multiple(first.step, second.step)
    shape = Scalar(
        values=_common_values(first.values, second.values),
        excluded=united(first.excluded, second.excluded),
        least=max(first.least, second.least),
        most=smaller(first.most, second.most),
        matches=united(first.matches, second.matches),
        low=max(lows, default=None),
        high=min(highs, key=lambda bound: (bound.value, not bound.exclusive), default=None),
        step=step,
        off_steps=united(first.off_steps, second.off_steps),
    )
    if shape.values is not None:
        return _sifted(shape, patterns)
    if shape.most is not None and shape.least > shape.most:
        return None
    if not has_room(shape.low, shape.high, step):
        return None
    if step and any(step % off.value == 0 for off in shape.off_steps):
        return None
    return _without_idle_matches(shape, patterns) if len(shape.matches) > 1 else shape


def _common_values(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    allowed = set(second)
    return tuple(value for value in first if value in allowed)


def _sifted(shape: Scalar, patterns: Patterns) -> Scalar | None:
    """Keep the values that meet the other limits. Only a format can leave a doubt."""
    excluded = set(shape.excluded)
    values = []
    doubts: dict[Match, None] = {}
    for value in shape.values or ():
        if value in excluded or not _is_within(value, shape):
            continue
        verdicts = {match: verdict(match, value, patterns) for match in shape.matches}
        if False not in verdicts.values():
            values.append(value)
            doubts.update({match: None for match, found in verdicts.items() if found is None})
    return Scalar(values=tuple(values), matches=tuple(doubts)) if values else None


def _is_within(value: Any, shape: Scalar) -> bool:
    if isinstance(value, str):
        return shape.least <= len(value) and (shape.most is None or len(value) <= shape.most)
    if not (shape.low or shape.high or shape.step or shape.off_steps):
        return True
    point = Bound(exact(value), exclusive=False)
    if any(point.value % off.value == 0 for off in shape.off_steps):
        return False
    return has_room(shape.low, point, None) and (
        has_room(point, shape.high, None) and has_room(point, point, shape.step)
    )


def verdict(match: Match, text: str, patterns: Patterns) -> bool | None:
    """Whether a text satisfies a match, or None if it falls between a format's two patterns."""
    try:
        if not patterns.matches(wide_pattern(match), text):
            return not match.holds
        if match.is_format and not _has_format(match.source, text, patterns):
            return None
    except UnenforceableError as error:
        raise error.at(match.place) from None
    return match.holds


def _has_format(name: str, text: str, patterns: Patterns) -> bool:
    if name in NATIVE_FORMATS:
        return patterns.admits({"format": name, "pattern": CORRECTIONS.get(name, "")}, text)
    return patterns.matches(STRING_FORMATS[name].narrow, text)


def wide_pattern(match: Match) -> str:
    return STRING_FORMATS[match.source].wide if match.is_format else match.source


def safe_pattern(match: Match) -> str:
    """The pattern to hold a text to, or to keep it from, so that it satisfies a match."""
    if match.is_format and match.holds:
        return STRING_FORMATS[match.source].narrow
    return wide_pattern(match)


def _without_idle_matches(shape: Scalar, patterns: Patterns) -> Scalar | None:
    """Leave out a negated pattern that could not match anyway: its complement may be costly."""
    kept = []
    for match in shape.matches:
        others = [other for other in shape.matches if other.holds and other != match]
        if any(
            other.source == match.source and other.is_format == match.is_format for other in others
        ):
            return None
        if not any(patterns.apart(wide_pattern(match), wide_pattern(other)) for other in others):
            kept.append(match)
        elif match.holds:
            return None
    return shape._replace(matches=tuple(kept))
