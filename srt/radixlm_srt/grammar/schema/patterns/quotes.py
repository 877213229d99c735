r"""Keeps llguidance from letting a quote or a backslash into a class that has neither.

It adds both to any class that holds every control character, or all but the line feed, so
`[^"]` would match `\"`. Alternatives of one character are merged into a class first. So one
obscure control character is taken out of all that could make up such a class.
"""

import re

from ..limits import Budget, UnenforceableError
from .parser import parse
from .tree import Chars

SPARE = r"\x0e"  # "shift out", which no text needs
SPARE_CODE = 0x0E

# In Rust's syntax, where classes nest and a "]" at the start of one is a member.
TOKEN = re.compile(
    r"(?P<open>\[\^?\]?)|(?P<close>\])"
    r"|\\[pPxuU]\{\w*[=:]?\w*\}|\\[pP]\w|\\(x|u00|U000000)0[eE]|\x0e|(?P<other>\\.)"
)
SET_OPERATOR = re.compile(r"&&|--|~~|\[\^[-\]]|.\[")


def with_exact_quotes(pattern: str) -> str:
    """A pattern that llguidance reads rightly. It may match fewer texts that hold SPARE."""
    pieces = []
    copied = 0  # how much of the pattern the pieces stand for
    start = 0  # of the class or the escape under way
    depth = 0
    for token in TOKEN.finditer(pattern):
        if not depth and (token["other"] or token["close"]):
            continue
        if not depth:
            start = token.start()
        if token["open"]:
            depth += 1
        elif token["close"]:
            depth -= 1
        if not depth:
            pieces += [pattern[copied:start], _mended(pattern[start : token.end()])]
            copied = token.end()
    return "".join(pieces) + pattern[copied:]


def _mended(atom: str) -> str:
    """A class or an escape, without SPARE unless it is known to be harmless."""
    is_simple = not SET_OPERATOR.search(re.sub(r"\\.", "_", atom))
    if is_simple and _is_harmless(atom):
        return atom
    if is_simple and atom.startswith("[^"):
        return f"[^{SPARE}{atom[2:]}"  # in the syntax that the search for an ending reads
    return f"[{atom}--{SPARE}]"


def _is_harmless(atom: str) -> bool:
    try:
        members = parse(atom, Budget())
    except UnenforceableError:
        return False
    if not isinstance(members, Chars):
        return False
    return SPARE_CODE not in members or (ord('"') in members and ord("\\") in members)
