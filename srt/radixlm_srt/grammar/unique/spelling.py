"""Splits JSON text into lexemes, and spells each value in one way, so equal values look alike."""

import json
import re

QUOTE = b'"'
# A string, a mark of punctuation, or a number or a literal. Only the last may be unfinished.
LEXEME = re.compile(
    rb"""\s*( "(?:[^"\\]|\\.)*+"  |  [][{}:,]  |  [^][{}:,"\s]++(?=.) )""", re.VERBOSE | re.DOTALL
)
# A string's start, up to an escape that is unfinished. The halves of a surrogate pair count as one.
WHOLE_ESCAPES = re.compile(
    r"""(?: [^\\]  |  \\[^u]  |  \\u(?!d[89ab])\w{4}  |  \\u\w{4}\\u\w{4} )*+""",
    re.VERBOSE | re.IGNORECASE,
)


def split(text: bytes) -> tuple[list[str], bytes]:
    """The whole lexemes at the start of a text, each in its one spelling, and the rest."""
    lexemes = []
    at = 0
    while found := LEXEME.match(text, at):
        lexemes.append(_respell(found[1].decode(errors="replace")))
        at = found.end()
    return lexemes, text[at:].lstrip()


def _respell(lexeme: str) -> str:
    if lexeme.startswith('"'):
        return _respell_string(lexeme)
    if lexeme[0] in "-0123456789":
        # Most readers take every number as a double. Adding zero drops the sign of -0.
        return json.dumps(float(lexeme) + 0.0)
    return lexeme


def _respell_string(string: str) -> str:
    return json.dumps(json.loads(string), ensure_ascii=False) if "\\" in string else string


def certain_start(unfinished: bytes) -> str:
    """How the spelling of an unfinished lexeme begins, whatever follows.

    Of a number nothing is certain: an exponent may still move its point.
    """
    if not unfinished.startswith(QUOTE):
        return ""
    text = unfinished.decode(errors="ignore")  # The last character may lack some bytes.
    whole = WHOLE_ESCAPES.match(text)
    assert whole is not None
    return _respell_string(whole[0] + '"').removesuffix('"')


def with_sorted_keys(value: str) -> str:
    """The spelling of a value that is the same whatever the order of its objects' keys."""
    if "{" not in value:
        return value
    return json.dumps(json.loads(value), ensure_ascii=False, sort_keys=True, separators=(",", ":"))
