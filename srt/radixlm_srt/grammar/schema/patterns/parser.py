"""Parses a pattern as ECMA-262 reads it, which is the dialect of JSON Schema."""

import re

from ..limits import Budget, UnenforceableError
from .folding import folded
from .tree import (
    END,
    LAST_CHARACTER,
    START,
    Ahead,
    Behind,
    Chars,
    Choice,
    Regex,
    Repeat,
    Sequence,
    UnicodeClass,
    chars,
    other_chars,
    write_chars,
)


def _listed(text: str) -> Chars:
    return chars((ord(char), ord(char)) for char in text)


DIGIT = chars([(0x30, 0x39)])
WORD = chars([(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)])
LINE_BREAK = _listed("\n\r\u2028\u2029")
BLANK = _listed("\t\v\f \xa0\u1680\u202f\u205f\u3000\ufeff")
SPACE = chars([*LINE_BREAK.ranges, *BLANK.ranges, (0x2000, 0x200A)])
CLASSES = {"d": DIGIT, "w": WORD, "s": SPACE}
CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b", "0": "\0"}

QUANTIFIER = re.compile(r"(?:([*+?])|\{(\d{1,9})(,(\d{0,9}))?\})\??")
SHORT_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
GROUP = re.compile(r"\((\?(?:[:=!]|<[=!]|P?<\w+>))?")
CODE_POINT = re.compile(r"[xu]\{([0-9a-fA-F]{1,6})\}|x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})")
PROPERTY = re.compile(r"[pP](\{[\w=]+\}|[A-Z])")
# These mean one thing to ECMA-262 and another to llguidance, which has enforced them its way.
CLASS_OPERATOR = re.compile(r"&&|\[:\^?[a-z]+:\]")


def _boundary(holds: bool) -> Regex:
    after_word = Sequence((Behind(WORD, True), Ahead(WORD, not holds)))
    after_other = Sequence((Behind(WORD, False), Ahead(WORD, holds)))
    return Choice((after_word, after_other))


ASSERTIONS: dict[str, Regex] = {
    "^": START,
    "$": END,
    r"\A": START,
    r"\z": END,
    r"\Z": END,
    r"\b": _boundary(True),
    r"\B": _boundary(False),
}


def parse(pattern: str, budget: Budget) -> Regex:
    parser = _Parser(pattern, budget)
    regex = parser.choice()
    if parser.position < len(pattern):
        raise UnenforceableError("has an unopened group")
    return regex


class _Parser:
    def __init__(self, pattern: str, budget: Budget) -> None:
        self._pattern = pattern
        self._budget = budget
        self.position = 0

    def choice(self) -> Regex:
        options = [self._sequence()]
        while self._take("|"):
            options.append(self._sequence())
        return options[0] if len(options) == 1 else Choice(tuple(options))

    def _sequence(self) -> Regex:
        parts: list[Regex] = []
        while self._peek() not in ("", "|", ")"):
            part = self._repeated(self._atom())
            parts += part.parts if isinstance(part, Sequence) else [part]
        parts = folded(parts)
        return parts[0] if len(parts) == 1 else Sequence(tuple(parts))

    def _repeated(self, part: Regex) -> Regex:
        found = self._match(QUANTIFIER)
        if not found:
            return part
        sign, least, comma, most = found.groups()
        if sign:
            return Repeat(part, *SHORT_QUANTIFIERS[sign])
        if not comma:
            return Repeat(part, int(least), int(least))
        if most and int(most) < int(least):
            raise UnenforceableError("has a repetition whose bounds are out of order")
        return Repeat(part, int(least), int(most) if most else None)

    def _atom(self) -> Regex:
        for source, assertion in ASSERTIONS.items():
            if self._take(source):
                return assertion
        if self._match(QUANTIFIER):
            raise UnenforceableError("has a repetition of nothing")
        group = self._match(GROUP)
        if group:
            return self._group(group[1])
        if self._take("["):
            return self._class()
        if self._take("."):
            return other_chars(LINE_BREAK)
        return self._character()

    def _group(self, kind: str | None) -> Regex:
        if self._peek() == "?":
            raise UnenforceableError("has flags, or a kind of group that cannot be rewritten")
        inner = self.choice()
        if not self._take(")"):
            raise UnenforceableError("has an unclosed group")
        if kind in ("?=", "?!"):
            return Ahead(inner, holds=kind == "?=")
        if kind in ("?<=", "?<!"):
            if not isinstance(inner, Chars):
                raise UnenforceableError("has a look-behind that is not of one character")
            return Behind(inner, holds=kind == "?<=")
        return inner

    def _class(self) -> Regex:
        negated = self._take("^")
        ranges: list[tuple[int, int]] = []
        properties = ""
        while not self._take("]"):
            if not self._peek():
                raise UnenforceableError("has an unclosed character class")
            if self._match(CLASS_OPERATOR):
                raise UnenforceableError("has a character class that dialects read differently")
            member = self._member()
            if isinstance(member, UnicodeClass):
                properties += member.source
            else:
                ranges += member.ranges
        members = chars(ranges)
        if properties:
            opening = "[^" if negated else "["
            return UnicodeClass(f"{opening}{properties}{write_chars(members)}]")
        return other_chars(members) if negated else members

    def _member(self) -> Chars | UnicodeClass:
        """One character, class or range in a class. A dash beside a class is only a dash."""
        member = self._character()
        first = _only_code(member)
        before_dash = self.position
        if first is not None and self._take("-") and self._peek() not in ("", "]"):
            last = _only_code(self._character())
            if last is not None and last < first:
                raise UnenforceableError("has a range that is out of order")
            if last is not None:
                return chars([(first, last)])
        self.position = before_dash
        return member

    def _character(self) -> Chars | UnicodeClass:
        self._budget.spend()
        if not self._take("\\"):
            return _listed(self._next())
        found = self._match(PROPERTY)
        if found:
            return UnicodeClass("\\" + found[0])
        found = self._match(CODE_POINT)
        if found:
            code = int(found[1] or found[2] or found[3], 16)
            if code > LAST_CHARACTER or 0xD800 <= code <= 0xDFFF:
                raise UnenforceableError(f"names \\{found[0]}, which is not a character")
            return chars([(code, code)])
        letter = self._next()
        if letter.lower() in CLASSES:
            members = CLASSES[letter.lower()]
            return members if letter.islower() else other_chars(members)
        if letter in CONTROLS:
            return _listed(CONTROLS[letter])
        if not letter or (letter.isascii() and letter.isalnum()):
            raise UnenforceableError(f"has a back-reference or an unknown escape: \\{letter}")
        return _listed(letter)

    def _peek(self) -> str:
        return self._pattern[self.position : self.position + 1]

    def _next(self) -> str:
        char = self._peek()
        self.position += 1
        return char

    def _take(self, text: str) -> bool:
        found = self._pattern.startswith(text, self.position)
        if found:
            self.position += len(text)
        return found

    def _match(self, token: re.Pattern[str]) -> re.Match[str] | None:
        found = token.match(self._pattern, self.position)
        if found:
            self.position = found.end()
        return found


def _only_code(member: Chars | UnicodeClass) -> int | None:
    if isinstance(member, Chars) and len(member.ranges) == 1:
        first, last = member.ranges[0]
        return first if first == last else None
    return None
