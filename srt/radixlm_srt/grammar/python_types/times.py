"""Schemas for dates, times and durations, each admitting only what Pydantic parses."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from pydantic import TypeAdapter

from ..schema import Schema
from ..schema.formats import MINUTE, WHOLE_DATE
from .core import BOUNDS, Core, RefusedTypeError, string_matching
from .numbers import bound_patterns
from .ranges import not_above, not_below

DAY = timedelta(days=1)
HOUR = timedelta(hours=1)
MICROSECOND = timedelta(microseconds=1)
FRACTION = r"(\.\d{1,6})?"
CLOCK = rf"{MINUTE}:[0-5]\d{FRACTION}"

# Few enough digits that the sum cannot overflow.
YEARS = r"\d{1,5}Y"
MONTHS = r"\d{1,5}M"
DAYS = r"\d{1,7}D"
HOURS = r"\d{1,5}H"
MINUTES = r"\d{1,7}M"
SECONDS = rf"\d{{1,9}}{FRACTION}S"
CALENDAR_SPAN = f"({YEARS}({MONTHS})?({DAYS})?|{MONTHS}({DAYS})?|{DAYS})"
CLOCK_SPAN = f"T({HOURS}({MINUTES})?({SECONDS})?|{MINUTES}({SECONDS})?|{SECONDS})"
DURATION = rf"-?P({CALENDAR_SPAN}({CLOCK_SPAN})?|{CLOCK_SPAN}|\d{{1,6}}W)"


def date_schema(node: Core) -> Schema:
    bounds = _bounds(node, date)
    if "now_op" in node:
        bounds.append(("lt" if node["now_op"] == "past" else "gt", date.today()))
    if not bounds:
        return {"type": "string", "format": "date"}
    patterns = [_order(name, _inclusive(name, bound, DAY).isoformat()) for name, bound in bounds]
    return string_matching(WHOLE_DATE, *patterns)


def datetime_schema(node: Core) -> Schema:
    """With bounds it is written in UTC or with no zone, so that the order is the text's."""
    bounds = _bounds(node, datetime)
    is_naive = _is_naive(node, bounds)
    if "now_op" in node:
        # Whole hours let requests share a grammar, and leave time to write the reply.
        hour = datetime.now(None if is_naive else UTC).replace(minute=0, second=0, microsecond=0)
        bounds.append(("lt", hour) if node["now_op"] == "past" else ("ge", hour + 2 * HOUR))
    if not bounds and not is_naive:
        return {"type": "string", "format": "date-time"}

    zone = "" if is_naive else "Z"
    patterns = [_order(name, _moment(name, bound, is_naive)) + zone for name, bound in bounds]
    return string_matching(f"{WHOLE_DATE}T{CLOCK}{zone}", *patterns)


def time_schema(node: Core) -> Schema:
    bounds = _bounds(node, time)
    if not bounds and not _is_naive(node, bounds):
        return {"type": "string", "format": "time"}
    if node.get("tz_constraint") == "aware" or any(bound.tzinfo for _, bound in bounds):
        raise RefusedTypeError("a time cannot be held to both bounds and a zone")

    patterns = []
    for name, bound in bounds:
        moment = _moment(name, datetime.combine(date(2000, 1, 1), bound), is_naive=True)
        patterns.append(_order(name, moment.partition("T")[2]))
    return string_matching(CLOCK, *patterns)


def timedelta_schema(node: Core) -> Schema:
    """With bounds it is written in seconds alone, so that the order is that of one number."""
    bounds = _bounds(node, timedelta)
    if not bounds:
        return string_matching(DURATION)
    seconds = {name: Decimal(bound // MICROSECOND).scaleb(-6) for name, bound in bounds}
    patterns = bound_patterns(seconds, before="PT", after="S")
    return string_matching(rf"-?PT(0|[1-9]\d{{0,8}}){FRACTION}S", *patterns)


def _bounds(node: Core, kind: type) -> list[tuple[str, Any]]:
    """A node's bounds by name. Pydantic lets them be given as text too."""
    given = [name for name in BOUNDS if node.get(name) is not None]
    return [(name, TypeAdapter(kind).validate_python(node[name])) for name in given]


def _is_naive(node: Core, bounds: list[tuple[str, Any]]) -> bool:
    zone = node.get("tz_constraint")
    if isinstance(zone, int):
        raise RefusedTypeError("a time cannot be held to one offset from UTC")
    if zone:
        return bool(zone == "naive")
    return bool(bounds) and not any(bound.tzinfo for _, bound in bounds)


def _inclusive(name: str, bound: Any, step: timedelta) -> Any:
    return bound + {"gt": step, "lt": -step}.get(name, timedelta())


def _moment(name: str, bound: datetime, is_naive: bool) -> str:
    """The text of the first or last moment that a bound allows."""
    if bound.tzinfo and not is_naive:
        bound = bound.astimezone(UTC)
    moment: datetime = _inclusive(name, bound, MICROSECOND).replace(tzinfo=None)
    return moment.isoformat(timespec="microseconds").rstrip("0").rstrip(".")


def _order(name: str, bound: str) -> str:
    return not_below(bound) if name in ("gt", "ge") else not_above(bound)
