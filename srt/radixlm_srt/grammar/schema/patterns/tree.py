"""A regex as a tree, and how to write one that has no look-around in llguidance's syntax."""

from collections.abc import Iterable
from dataclasses import dataclass

LAST_CHARACTER = 0x10FFFF
SURROGATES = (0xD800, 0xDFFF)

Ranges = tuple[tuple[int, int], ...]  # of code points: sorted, apart, and with both ends included


@dataclass(frozen=True)
class Chars:
    ranges: Ranges

    def __contains__(self, code: int) -> bool:
        return any(first <= code <= last for first, last in self.ranges)


@dataclass(frozen=True)
class UnicodeClass:
    r"""A class that uses \p. Only llguidance knows its members."""

    source: str


@dataclass(frozen=True)
class Sequence:
    parts: tuple["Regex", ...]


@dataclass(frozen=True)
class Choice:
    parts: tuple["Regex", ...]


@dataclass(frozen=True)
class Repeat:
    part: "Regex"
    least: int
    most: int | None


@dataclass(frozen=True)
class Ahead:
    part: "Regex"
    holds: bool


@dataclass(frozen=True)
class Behind:
    """A look-behind of one character."""

    part: Chars
    holds: bool


Regex = Chars | UnicodeClass | Sequence | Choice | Repeat | Ahead | Behind


def chars(ranges: Iterable[tuple[int, int]]) -> Chars:
    """The union of ranges that may overlap."""
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        else:
            merged.append((first, last))
    return Chars(tuple(merged))


def other_chars(members: Chars) -> Chars:
    firsts = [0, *(last + 1 for _, last in members.ranges)]
    lasts = [*(first - 1 for first, _ in members.ranges), LAST_CHARACTER]
    return Chars(tuple(gap for gap in zip(firsts, lasts, strict=True) if gap[0] <= gap[1]))


ANY = Chars(((0, LAST_CHARACTER),))
START = Behind(ANY, holds=False)
END = Ahead(ANY, holds=False)


def whole_text(text: str) -> Regex:
    return Sequence((*(chars([(ord(char), ord(char))]) for char in text), END))


def searched(regex: Regex) -> Regex:
    """What matches at the start of a text if ``regex`` matches anywhere in it."""
    if isinstance(regex, Sequence) and regex.parts[:1] == (START,):
        return regex
    return Sequence((Repeat(ANY, 0, None), regex))


class LookAroundError(ValueError):
    """A regex cannot be written as it is."""


def write(regex: Regex) -> str:
    match regex:
        case Chars():
            return write_chars(regex)
        case UnicodeClass(source):
            return source
        case Sequence(parts):
            return "".join(map(write, parts))
        case Choice(parts):
            return "(" + "|".join(map(write, parts)) + ")"
        case Repeat(part, least, most):
            return f"({write(part)}){{{least},{'' if most is None else most}}}"
    if regex in (START, END):
        return "^" if regex == START else "$"
    raise LookAroundError


def write_chars(members: Chars) -> str:
    # No text holds a surrogate, and llguidance refuses a class that names one.
    inside = other_chars(chars([*other_chars(members).ranges, SURROGATES])).ranges
    outside = other_chars(chars([*members.ranges, SURROGATES])).ranges
    if not outside:
        return r"[\s\S]"
    if not inside:
        return r"[^\s\S]"
    if len(inside) == 1 and inside[0][0] == inside[0][1]:
        return _write_char(inside[0][0])
    if LAST_CHARACTER in members:
        return f"[^{_write_ranges(outside)}]"
    return f"[{_write_ranges(inside)}]"


def _write_ranges(ranges: Ranges) -> str:
    return "".join(
        _write_char(first) if first == last else f"{_write_char(first)}-{_write_char(last)}"
        for first, last in ranges
    )


def _write_char(code: int) -> str:
    char = chr(code)
    return char if code > 0x7F or char.isalnum() else f"\\x{code:02x}"
