"""Writes each kind of constraint as a named part of an llguidance grammar."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from ..common.errors import RequestError
from .ending import completes
from .schema import tighten

Part = dict[str, Any]
MAX_GRAMMAR_LENGTH = 100_000  # GBNF is converted in Python, outside the compiler's time limit.
MAX_RULES = 2000  # Compiling takes stack for each link of a chain.
MAX_WHITESPACE_PATTERN = 100
# All that a whitespace pattern can choose from. An unbounded one lets a model write spaces for ever.
SPACES = ("", " ", "  ", "\t", *("\n" + indent * n for indent in (" ", "\t") for n in range(9)))


def make_part(field: str, value: Any, whitespace_pattern: str | None) -> Part:
    if field == "json_schema":
        return json_part(value, whitespace_pattern, field)
    if field == "regex":
        return {"lark_grammar": _regex_grammar(value, field)}
    if field == "choices":
        # One terminal: as several, the lexer could not back out of a longer choice's start.
        return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(literal, value))}
    if len(value) > MAX_GRAMMAR_LENGTH or len(re.findall(r"(?m)^[^\n:\"/]*:", value)) > MAX_RULES:
        raise RequestError(f"grammar has more than {MAX_GRAMMAR_LENGTH} characters or {MAX_RULES} rules", field)
    try:
        return {"lark_grammar": gbnf_to_lark(value) if re.search(r"(?m)^[ \t]*[\w-]+[ \t]*::=", value) else value}
    except Exception as error:  # The converter raises plain exceptions.
        raise RequestError(f"grammar is not valid GBNF: {error}", field) from error


def _regex_grammar(pattern: str, field: str) -> str:
    """The converter would drop a last backslash, and let a comment run on past its line."""
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise RequestError(f"{field} ends in a lone backslash", field)
    if "\n" in pattern and re.search(r"\(\?[imsuUR]*x", pattern):
        raise RequestError(f"{field} cannot have both the flag x and line breaks: write it on one line", field)
    return f"start: /{regex_to_lark(pattern)}/" if pattern else 'start: ""'


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_part(schema: Any, whitespace_pattern: str | None, field: str) -> Part:
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        schema = json.loads(json.dumps(dict(schema) if isinstance(schema, Mapping) else schema, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{field} is not valid JSON: {error}", field) from error
    if schema is not True and not isinstance(schema, dict):
        raise RequestError(f"{field} must be a JSON Schema object", field)
    try:
        has_free_keys = schema is not True and tighten(schema)
    except (ValueError, OverflowError, RecursionError) as error:
        raise RequestError(f"{field} cannot be enforced: {error}", field) from error
    space = "" if whitespace_pattern is None else _spaces(whitespace_pattern)
    # These replace any options in the schema, some of which would loosen it.
    options = {
        "item_separator": f",{space or ' '}",
        "key_separator": f":{space or ' '}",
        "whitespace_flexible": False,
        "json_allow_general_unicode_escapes": True,
    }
    if has_free_keys:  # As "\u0061", such a key would escape the schema of the property "a".
        options |= {"json_allow_general_unicode_escapes": False, "json_allowed_escapes": 'nrbtf\\"'}
    return {"json_schema": ({} if schema is True else schema) | {"x-guidance": options}}


@lru_cache(64)
def _spaces(pattern: str) -> str:
    """Not matched by `re`, which can backtrack for minutes while it holds the GIL."""
    if len(pattern) > MAX_WHITESPACE_PATTERN:
        raise RequestError(f"whitespace_pattern is over {MAX_WHITESPACE_PATTERN} characters", "whitespace_pattern")
    matcher = LLMatcher(LLTokenizer("byte"), _regex_grammar(pattern, "whitespace_pattern"), log_level=0)
    if matcher.is_error():
        raise RequestError(f"whitespace_pattern is not a valid regex: {matcher.get_error()}", "whitespace_pattern")
    allowed = [space for space in dict.fromkeys(SPACES) if completes(matcher, list(space.encode()))]
    if not allowed:
        raise RequestError("whitespace_pattern matches no short run of whitespace", "whitespace_pattern")
    return "(" + "|".join(json.dumps(space)[1:-1] for space in allowed) + ")"
