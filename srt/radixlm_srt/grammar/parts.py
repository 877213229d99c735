"""Writes each kind of constraint as a named part of an llguidance grammar."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from ..errors import RequestError

Part = dict[str, Any]
MAX_GBNF_LENGTH = 100_000  # It is converted in Python, outside the compiler's time limit.
# All that a whitespace pattern can choose from. An unbounded one lets a model write spaces for ever.
SPACES = ("", " ", "  ", "\t", *("\n" + indent * n for indent in (" ", "\t") for n in range(9)))

YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
FOURS = "(0[48]|[2468][048]|[13579][26])"
DATE = rf"({YEAR}-((0[13-9]|1\d)-\d\d|02-([01]\d|2[0-8]))|(\d\d{FOURS}|{FOURS}00)-02-29)"
TIME = r"\d\d:\d\d:[0-5]"
REAL_DATES = {"date": f"^{DATE}", "date-time": f"^{DATE}.{TIME}", "time": f"^{TIME}"}


def make_part(field: str, value: Any, whitespace_pattern: str | None) -> Part:
    if field == "json_schema":
        return json_part(value, whitespace_pattern, field)
    if field == "regex":
        return {"lark_grammar": f"start: /{regex_to_lark(value)}/" if value else 'start: ""'}
    if field == "choices":
        # One terminal: as several, the lexer could not back out of a longer choice's start.
        return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(literal, value))}
    if len(value) > MAX_GBNF_LENGTH:
        raise RequestError(f"grammar is longer than {MAX_GBNF_LENGTH} characters", field)
    try:
        return {"lark_grammar": any_to_lark(value)}
    except Exception as error:  # The converter raises plain exceptions.
        raise RequestError(f"grammar is not valid GBNF: {error}", field) from error


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_part(schema: Any, whitespace_pattern: str | None, field: str) -> Part:
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        schema = json.loads(json.dumps(dict(schema) if isinstance(schema, Mapping) else schema, allow_nan=False))
        _keep_dates_real(schema)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{field} is not valid JSON: {error}", field) from error
    if schema is not True and not isinstance(schema, dict):
        raise RequestError(f"{field} must be a JSON Schema object", field)
    space = "" if whitespace_pattern is None else _spaces(whitespace_pattern)
    # These replace any options in the schema, some of which would loosen it.
    options = {
        "item_separator": f",{space or ' '}",
        "key_separator": f":{space or ' '}",
        "whitespace_flexible": False,
        "json_allow_general_unicode_escapes": True,
    }
    return {"json_schema": ({} if schema is True else schema) | {"x-guidance": options}}


def _keep_dates_real(node: Any) -> None:
    """llguidance's formats let through the year 0, any 29 February and leap seconds, which parsers refuse."""
    if isinstance(node, list):
        for child in node:
            _keep_dates_real(child)
    elif isinstance(node, dict):
        if isinstance(name := node.get("format"), str) and name in REAL_DATES:
            node.setdefault("pattern", REAL_DATES[name])
        _keep_dates_real([child for key, child in node.items() if key not in ("const", "enum")])


def _spaces(pattern: str) -> str:
    try:
        allowed = [space for space in dict.fromkeys(SPACES) if re.fullmatch(pattern, space)]
    except (re.error, OverflowError) as error:
        raise RequestError(f"whitespace_pattern is not a valid regex: {error}", "whitespace_pattern") from error
    if not allowed:
        raise RequestError("whitespace_pattern matches no short run of whitespace", "whitespace_pattern")
    return "(" + "|".join(json.dumps(space)[1:-1] for space in allowed) + ")"
